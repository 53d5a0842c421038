"""A board's flash through its firmware. Only the KL520's KDP2 reads and writes any address."""

import time
from contextlib import suppress
from functools import cached_property

from firmware_bridge.board import Board, BoardInfo, Mismatch, StoredModels
from firmware_bridge.flash_contents import IMAGE_NAMES, FlashContents, Region
from firmware_bridge.model_image import FlashReport, first_difference, saying_what_is_left
from firmware_bridge.usb.kdp2_client import Kdp2Client
from firmware_bridge.usb.kdp_channel import connect_kdp
from firmware_bridge.usb.link import UsbLink
from kneron_mdl._support.files import PathLike
from kneron_mdl._support.progress import Progress
from kneron_mdl.core import kdp2
from kneron_mdl.core.errors import DeviceError, InputError, UnsupportedError
from kneron_mdl.core.flash_maps import FlashMap
from kneron_mdl.parser.fw_info import build_fw_info, parse_fw_info
from kneron_mdl.parser.reader import Source

_RESTART_S = 3.3  # the firmware waits a second, and the new one then confirms its boot record
_MIXED = "the board may hold the new SCPU firmware with the old NCPU's; run the command again"
_USB_BOOT = "the board may wait for firmware from USB until this has been run to its end"


class UsbBoard(Board):
    """`firmware` is the folder from which a device that runs none is started."""

    def __init__(
        self, link: UsbLink, flash_map: FlashMap, firmware: PathLike | None, progress: Progress
    ) -> None:
        super().__init__(link.device.name, flash_map, progress)
        self.link = link
        self._firmware = firmware

    @cached_property
    def client(self) -> Kdp2Client:
        """The client of KDP2 firmware, which is loaded first if the device runs none."""
        if self.link.device.firmware == "kdp":
            raise UnsupportedError(
                "first-generation firmware cannot do that; use the UART (--port)"
            )
        client = Kdp2Client(self.link, self._firmware)
        client.connect()
        return client

    def info(self) -> BoardInfo:
        device = self.link.device
        facts = (self.name, self.chip, device.description)
        if device.firmware == "kdp":
            client = connect_kdp(self.link)
            flashed, loaded = (
                StoredModels(tuple(ids), None, client.model_crc(in_ddr))
                if (ids := client.model_ids(in_ddr))
                else None
                for in_ddr in (False, True)
            )
            return BoardInfo(*facts, flashed, loaded, None, client.kn_number(), None, ("version",))
        if device.firmware != "kdp2" and self._firmware is None:
            return BoardInfo(*facts, kn_number=device.kn_number, unknown=("flashed", "version"))
        system, loaded = self.client.system_info(), StoredModels.of(self.client.loaded_info())
        version = f"{'.'.join(map(str, system.version))}, build {system.build}"
        if self.link.family.has_flash_commands or self.client.can_reboot or loaded is None:
            flashed = StoredModels.of(self.flashed_record())
            return BoardInfo(*facts, flashed, loaded, version, system.kn_number)
        return BoardInfo(*facts, None, loaded, version, system.kn_number, unknown=("flashed",))

    def flashed_record(self) -> bytes | None:
        if self.link.family.has_flash_commands:
            return super().flashed_record()
        self.client.drop_model()
        return self.client.loaded_info() if self.client.load_flashed_model() else None

    def read_model_parts(self) -> tuple[bytes, bytes] | None:
        if self.link.family.has_flash_commands:
            return super().read_model_parts()
        if (fw_info := self.flashed_record()) is None:
            return None
        info = parse_fw_info(memoryview(fw_info))
        models = self.client.read_memory(
            info.image_address, info.total_size, "read", self._progress
        )
        # The firmware leaves out the last checksums, which follow from the rest.
        whole = build_fw_info(info.entries, models)
        return whole if whole.startswith(fw_info) else fw_info, models

    def verify(self, expected: Source | FlashContents) -> list[Mismatch]:
        if self.link.family.has_flash_commands or isinstance(expected, FlashContents):
            return super().verify(expected)
        image, record = self._image_of(expected), self.flashed_record() or b""
        if not image.is_listed(record):
            return [Mismatch("fw_info.bin", first_difference(record, image.fw_info) or 0)]
        offset = image.first_wrong_in_memory(self.client.read_memory, self._progress)
        return [] if offset is None else [Mismatch("all_models.bin", offset)]

    def _read(self, address: int, size: int) -> bytes:
        if not self.link.family.has_flash_commands:
            raise UnsupportedError(
                f"a {self.chip}'s firmware gives out only the model; use the UART for the rest"
            )
        return self.client.read_flash(address, size)

    def _check_fits(self, contents: FlashContents) -> None:
        if self.link.family.has_flash_commands or contents.flash_map.chip != self.chip:
            super()._check_fits(contents)  # otherwise the firmware chooses the addresses

    def _write(self, contents: FlashContents) -> FlashReport:
        images = [contents.region(name) for name in IMAGE_NAMES]
        if any(image is None or image.for_booting for image in images):
            raise InputError(
                "that would replace what the board needs for USB; use the UART (--port)"
            )
        start = time.monotonic()
        regions = [region for region in contents.regions if not region.for_booting]
        if contents.guard:
            written = self._write_behind_loader(contents, contents.guard, regions)
        else:
            with saying_what_is_left(lambda: _MIXED):
                written = self._write_other_slots(regions)
        return FlashReport(written, len(regions) - written, 0, time.monotonic() - start)

    def _write_behind_loader(
        self, contents: FlashContents, guard: Region, regions: list[Region]
    ) -> int:
        self._require_loader(contents, can_write_it=False)
        if all(self._first_difference(region) is None for region in regions):
            return 0
        with saying_what_is_left(lambda: _USB_BOOT):
            for region in (guard, *regions):
                self.client.write_flash_at(region.address, region.data)
                if self._first_difference(region) is not None:
                    raise DeviceError(f"verify failed: the flash does not hold {region.name}")
        with suppress(DeviceError):  # it restarts instead of answering
            self.link.control(kdp2.REBOOT)
        self.link.reconnect()
        return len(regions)

    def _write_other_slots(self, regions: list[Region]) -> int:
        """The firmware checks each image, and writes and reads back the slot that is not in use."""
        for module, region in enumerate(regions, 1):
            self._progress("write", module - 1, len(regions))
            client = Kdp2Client(self.link, self._firmware)
            if self.link.device.firmware == "kdp":  # it takes the same command
                self.link.drain()
            else:
                client.connect()
            client.update_firmware(module, region.data)
            self.link.reconnect(_RESTART_S)
        self._progress("write", len(regions), len(regions))
        return len(regions)
