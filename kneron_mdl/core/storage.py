"""Files and block devices that can be sliced like bytes, so that a model can stay in flash."""

from kneron_mdl.core.errors import DeviceError, FormatError, InputError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Window:
    """A range of a seekable file. Slicing it reads just those bytes."""

    def __init__(self, file: "Any", start: int, size: int) -> None:
        self.file = file
        self.start = start
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, span: slice) -> bytearray:
        start = span.start or 0
        stop = self.size if span.stop is None else min(span.stop, self.size)
        if start < 0 or stop < 0:
            raise IndexError(span)
        data = bytearray(max(stop - start, 0))
        try:
            self.file.seek(self.start + start)
            count = self.file.readinto(data) if data else 0
        except (OSError, ValueError) as error:  # the latter for a closed file
            raise DeviceError("cannot read the model: " + str(error))
        if count != len(data):
            raise FormatError("the file ends before offset %d" % (self.start + stop))
        return data


def view(source: "Any") -> "Any":
    """Bytes, a seekable file or a block device, as something with a length and slices."""
    if isinstance(source, Window):
        return source
    if hasattr(source, "readblocks"):
        from kneron_mdl.core.block_file import BlockFile

        source = BlockFile(source)
    if hasattr(source, "readinto"):
        return Window(source, 0, source.seek(0, 2))
    try:
        if not isinstance(source, str):  # MicroPython would take a path for the file's bytes
            return memoryview(source)
    except TypeError:
        pass
    raise InputError("expected bytes, an open file or a block device, not %r" % type(source))


def part(data: "Any", start: int, size: int) -> "Any":
    """A range of a `view`, without reading or copying it."""
    if start < 0 or size < 0 or start + size > len(data):
        raise FormatError(
            "bytes %d to %d lie outside the %d that there are; is the file cut short?"
            % (start, start + size, len(data))
        )
    if isinstance(data, Window):
        return Window(data.file, data.start + start, size)
    return data[start : start + size]
