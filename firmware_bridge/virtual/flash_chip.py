"""Flash memory in a flat file: erasing sets a whole unit to ones, programming only clears bits."""

import io
import os
from collections.abc import Callable
from typing import BinaryIO

from firmware_bridge.virtual.faults import Injector, PowerCut
from kneron_mdl._support.files import PathLike, atomic_writer
from kneron_mdl.core.errors import InputError
from kneron_mdl.core.flash_maps import FlashMap

_ERASED = b"\xff"
_BLOCK_BYTES = 1 << 20
_ERASE_STEPS = 64  # what an erase counts as in the traffic after which a fault strikes


class FlashChip:
    """One flash. Whatever lies beyond the end of a short file is erased.

    `complain` hears of each use that real flash forbids.
    """

    def __init__(
        self,
        layout: FlashMap,
        path: PathLike | None,
        injector: Injector,
        complain: Callable[[str], None],
    ) -> None:
        self.layout = layout
        self._file: BinaryIO = io.BytesIO() if path is None else _open(path, layout.size_bytes)
        self._injector = injector
        self._complain = complain

    def close(self) -> None:
        self._file.close()

    def read(self, address: int, size: int) -> bytes:
        self._file.seek(address)
        inside = max(min(size, self.layout.size_bytes - address), 0)
        return self._file.read(inside).ljust(size, _ERASED)

    def install(self, fw_info: bytes, all_models: bytes) -> None:
        """Put a model in place as a factory would, out of reach of rules and faults."""
        self._store(self.layout.info_address, fw_info.ljust(self.layout.unit_bytes, _ERASED))
        self._store(self.layout.models_address, all_models)

    def erase(self, address: int) -> None:
        """Erase the unit that holds `address`. A power cut leaves it half erased."""
        unit = self.layout.unit_bytes
        if self._reaches_outside(address, 1):
            return
        _, powerless = self._injector.spend(_ERASE_STEPS)
        self._store(address - address % unit, _ERASED * (unit // 2 if powerless else unit))
        if powerless:
            raise PowerCut

    def erase_all(self) -> None:
        end = min(self._file.seek(0, os.SEEK_END), self.layout.size_bytes)
        for address in range(0, end, _BLOCK_BYTES):
            self._store(address, _ERASED * min(_BLOCK_BYTES, end - address))

    def program(self, address: int, data: bytes) -> None:
        """Clear the bits that are 0 in `data`. A power cut stops this between two pages."""
        if not data or self._reaches_outside(address, len(data)):
            return
        self._check_rules(address, len(data))
        done, powerless = self._injector.spend(len(data))
        if powerless:
            data = data[: done - done % self.layout.page_bytes]
        old = int.from_bytes(self.read(address, len(data)), "little")
        bits = old & int.from_bytes(data, "little")
        self._store(address, self._worn(address, bits.to_bytes(len(data), "little")))
        if powerless:
            raise PowerCut

    def _worn(self, address: int, data: bytes) -> bytes:
        """In a bad block, the lowest bit of every byte stays set."""
        bad, unit = self._injector.faults.bad_block, self.layout.unit_bytes
        if bad is None:
            return data
        start = max(bad - bad % unit - address, 0)
        end = max(bad - bad % unit + unit - address, 0)
        return data[:start] + bytes(byte | 1 for byte in data[start:end]) + data[end:]

    def _check_rules(self, address: int, size: int) -> None:
        layout = self.layout
        if address % layout.page_bytes:
            self._complain(f"the write at {address:#x} does not start on a page")
        if layout.kind == "nand":
            if address // layout.unit_bytes != (address + size - 1) // layout.unit_bytes:
                self._complain(f"the write at {address:#x} crosses into another block")
            # Pages go once each and in rising order, so the rest of the block must be blank.
            size = layout.unit_bytes - address % layout.unit_bytes
        if self.read(address, size) != _ERASED * size:
            self._complain(f"the write at {address:#x} needs an erase first")

    def _reaches_outside(self, address: int, size: int) -> bool:
        outside = address + size > self.layout.end_address
        if outside:
            self._complain(f"{address + size - 1:#x} lies beyond the usable flash")
        return outside

    def _store(self, address: int, data: bytes) -> None:
        end = self._file.seek(0, os.SEEK_END)
        self._file.write(_ERASED * (address - end))
        self._file.seek(address)
        self._file.write(data)


def _open(path: PathLike, size_bytes: int) -> BinaryIO:
    if not os.path.exists(path):
        with atomic_writer(path) as file:
            for address in range(0, size_bytes, _BLOCK_BYTES):
                file.write(_ERASED * min(_BLOCK_BYTES, size_bytes - address))
    if not os.path.isfile(path):
        raise InputError(f"the flash file {path} is not a regular file")
    try:
        return open(path, "r+b", buffering=0)  # unbuffered: others see each write at once
    except OSError as error:
        raise InputError(f"cannot open the flash file {path}: {error.strerror}") from error
