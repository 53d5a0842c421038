"""A MicroPython block device as a read-only file."""

from kneron_mdl.core.errors import DeviceError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_BLOCK_COUNT = 4  # operations of `ioctl`
_BLOCK_SIZE = 5


class BlockFile:
    """Reads whole blocks, which every device allows, and keeps the last one."""

    def __init__(self, device: "Any") -> None:
        self.device = device
        self.block = bytearray(device.ioctl(_BLOCK_SIZE, 0) or 512)
        self.size: int = device.ioctl(_BLOCK_COUNT, 0) * len(self.block)
        self.held = -1
        self.position = 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readinto(self, buffer: "Any") -> int:
        wanted = max(min(len(buffer), self.size - self.position), 0)
        done = 0
        while done < wanted:
            number, at = divmod(self.position, len(self.block))
            self._fetch(number)
            count = min(wanted - done, len(self.block) - at)
            buffer[done : done + count] = memoryview(self.block)[at : at + count]
            done += count
            self.position += count
        return done

    def _fetch(self, number: int) -> None:
        if number == self.held:
            return
        self.held = -1
        status = self.device.readblocks(number, self.block)
        # Drivers report success as None, 0 or True, and failure as False or an error number.
        if status is False or (status and status is not True):
            raise DeviceError("block %d could not be read (status %r)" % (number, status))
        self.held = number
