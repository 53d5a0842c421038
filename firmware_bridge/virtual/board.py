"""A KL520 or KL720 as a state machine: which program runs after which."""

from firmware_bridge.virtual.boot_rom import Menu, banner
from firmware_bridge.virtual.firmware import Firmware, KdpFunction
from firmware_bridge.virtual.kdp2_service import Kdp2Function
from firmware_bridge.virtual.machine import Machine, Program
from firmware_bridge.virtual.text_firmware import TextFirmware
from firmware_bridge.virtual.usb_function import UsbFunction
from firmware_bridge.virtual.usb_loaders import DfuRom, FlashLoader, RamLoader
from kneron_mdl.core.line import ROM_BAUD


class VirtualBoard(Machine):
    """A board with its flash in `flash_file`, or in memory. `log` hears of the host's mistakes."""

    usb: UsbFunction | None = None

    def run(self, program: Program, usb: UsbFunction | None = None) -> None:
        self.usb = usb
        super().run(program)

    def boot(self, source: str, by_strap: bool = False) -> None:
        text = b"Boot from Block 0: Done.\r\nSPL Boot Start\r\n" if source == "flash" else b""
        if by_strap:
            labels = {kind: label for label, kind in self.family.menu}
            text = banner(labels[self.flash.layout.kind] if source == "flash" else "USB") + text
            self._boot_text = text
        self.send(text, ROM_BAUD)
        if source == "flash":
            self._start_firmware(from_flash=True)
        elif self.family.boots_by_dfu:
            self.run(Program(self), DfuRom(self, self._start_ram_loader))
        else:
            # Its NCPU image comes later, through the SCPU's firmware.
            self.run(Program(self), FlashLoader(self, lambda: self._start_kdp2(has_ncpu=False)))

    def jump(self, address: int) -> None:
        """Start what was put in RAM. Any image there stands for the firmware."""
        if any(self.memory.read(address, 8)):
            self._start_firmware(from_flash=False)
        else:
            self.complain(f"there is no program at {address:#x}")
            self.run(Program(self))

    def _power_on(self) -> None:
        source = "flash" if self.options.faults.wrong_strap else self.strap
        if source == "uart":
            self.run(Menu(self))
        else:
            self.boot(source, by_strap=True)

    def _start_ram_loader(self) -> None:
        self.run(Program(self), RamLoader(self, self._start_kdp2))

    def _start_firmware(self, from_flash: bool) -> None:
        if self.options.firmware == "uart-out":
            self.run(TextFirmware(self))
        elif self.options.firmware == "kdp":
            self.run(Firmware(self), KdpFunction(self))
        else:
            self._start_kdp2(from_flash)

    def _start_kdp2(self, from_flash: bool = False, has_ncpu: bool = True) -> None:
        self.run(Firmware(self), Kdp2Function(self, from_flash, has_ncpu))
