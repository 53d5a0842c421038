"""The models of a NEF, a KNE or a flashed image, found without loading their weights."""

from kneron_mdl.core import flatbuffer, nef_schema
from kneron_mdl.core.chips import KL730, find_chip
from kneron_mdl.core.describe import describe
from kneron_mdl.core.errors import FormatError, InputError
from kneron_mdl.core.records import FW_RECORD, read_field, read_number, record_size
from kneron_mdl.core.storage import Window, part, view

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from kneron_mdl.core.description import Description

_MAX_MODELS = 256
# Segment numbers, as in `mdl_parser`, which is too large to import for them.
_COMMANDS, _SETUP = 4, 6
_RECORD_BYTES = record_size(FW_RECORD)


class Container:
    """Models by position. Sources are bytes, seekable files, block devices or `storage` parts.

    Give a NEF or a KNE, or the contents of all_models.bin together with `fw_info`.
    """

    target_id = 0  # 0 if only the models' own descriptions tell
    encryption_mode = 0
    labels: "Any" = ()
    nef: "Any" = None

    def __init__(self, source: "Any", fw_info: "Any" = None) -> None:
        self.image = view(source)
        self.fw_info = None if fw_info is None else view(fw_info)
        if fw_info is None:
            try:
                self._unwrap()
            except FormatError as error:
                raise FormatError("this is no NEF or KNE, or is cut short: " + str(error))
        if self.fw_info is None:
            from kneron_mdl.core.describe_kne import models

            self.target_id = KL730.target_id  # the only KNE that `models` accepts
            self.count = len(models(self.image)[0])
        else:
            self.count = read_number(self.fw_info, 0)
        if not 0 < self.count <= _MAX_MODELS:
            raise FormatError("the file lists %d models; is it erased or damaged?" % self.count)

    def _unwrap(self) -> None:
        root = flatbuffer.root(self.image, nef_schema.TABLES)
        header, payload = root.get("header"), root.get("model_bin")
        if header is None:
            raise FormatError("it has no header")
        if payload is None:  # a KNE lacks this slot
            return
        stored = header.get("schema_version")
        parts = ("major_num", "minor_num", "revision_num")
        version = [stored.get(name) if stored else 0 for name in parts]
        self.target_id = nef_schema.target_id(header.get("target"), *version)
        self.encryption_mode = header.get("encryption_mode")
        self.labels = root.get("model_info") or ()
        fw_info, image = payload.get("fw_info"), payload.get("all_models")
        if image is None or not (fw_info or find_chip(self.target_id).uses_kne):
            raise FormatError("it has no models")
        self.nef = self.image
        self.image = part(self.nef, image.start, len(image))
        if fw_info:
            self.fw_info = part(self.nef, fw_info.start, len(fw_info))

    def __len__(self) -> int:
        return self.count

    def record(self, position: int) -> "Any":
        """A model's record of fw_info.bin; None in a KNE."""
        if not 0 <= position < self.count:
            raise InputError("there is no model at position %d of %d" % (position, self.count))
        if self.fw_info is None:
            return None
        return part(self.fw_info, 4 + _RECORD_BYTES * position, _RECORD_BYTES)

    def model_id(self, position: int) -> int:
        record = self.record(position)
        if record is None:
            session: "Any" = self.open(position)
            return session.header.get("id")
        return read_field(record, 0, FW_RECORD, "model_id")

    def find(self, model_id: int) -> int:
        """The position of the model with this id."""
        for position in range(self.count):
            if self.model_id(position) == model_id:
                return position
        raise InputError("the file has no model with the id " + repr(model_id))

    def name(self, position: int) -> str:
        """The NEF's label for a model, or ""."""
        model_id = self.model_id(position)
        for index in range(min(len(self.labels), _MAX_MODELS)):
            if (self.labels[index].get("id") - model_id) & 0xFFFFFFFF == 0:
                return self.labels[index].get("name") or ""
        return ""

    def segment(self, position: int, seg: int) -> "Any":
        """The stored bytes of `MDL_SEG_CMD`, `MDL_SEG_WT` or `MDL_SEG_SETUP`, unread."""
        record = self.record(position)
        if record is None or not _COMMANDS <= seg <= _SETUP:
            raise InputError("segment %r is not stored as one piece of this file" % (seg,))
        origin = read_field(self.record(0), 0, FW_RECORD, "cmd_addr")
        address, size = read_number(record, 8 * seg), read_number(record, 8 * seg + 4)
        return part(self.image, address - origin, size)

    def open(self, position: int = 0) -> "Description":
        """A session for the `mdl_parse_` functions."""
        record = self.record(position)
        setup = self.image if record is None else self.segment(position, _SETUP)
        session = describe(setup, record, position, self.target_id)
        if record is None and not hasattr(session, "model"):
            raise FormatError("the file's models are not in a KNE, as they should be")
        if self.encryption_mode and session.encryption <= 0:
            # A NEF numbers the two modes the other way round.
            session.encryption = 3 - self.encryption_mode if self.encryption_mode in (1, 2) else -1
        return session

    def verify(self) -> bool:
        """Stream the CRC of a NEF, or of a loose image. False if it has none to check.

        Raises FormatError if it is wrong. A NEF must be given at its exact length.
        """
        from kneron_mdl.core import checksums

        if self.nef is not None:
            data = part(self.nef, 0, len(self.nef) - 4)
            stored = read_number(self.nef, len(data))
        elif self.fw_info is not None and len(self.fw_info) >= 16 + _RECORD_BYTES * self.count:
            totals = 4 + _RECORD_BYTES * self.count
            data = part(self.image, 0, read_number(self.fw_info, totals + 4))
            stored = read_number(self.fw_info, totals + 8)
        else:
            return False
        if isinstance(data, Window):
            found = checksums.crc32_stream(data.file, data.start, len(data))
        else:
            found = checksums.crc32(data)
        if found != stored:
            if self.nef is None and any(self.open(at).encryption for at in range(self.count)):
                return False  # fw_info.bin keeps the CRC from before encryption
            raise FormatError("the CRC is %#x, but the file says %#x" % (found, stored))
        return True
