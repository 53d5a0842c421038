"""What differs between the boards of each chip, as data. `core.flash_maps` has their flash."""

from dataclasses import dataclass
from types import ModuleType

from kneron_mdl.core import kl520_registers, kl720_registers
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.core.kdp2 import END_MARK

VENDOR_ID = 0x3231
# For a ROM that boots by DFU: the types of its control requests, and two requests.
DFU_OUT, DFU_IN = 0x21, 0xA1
DFU_LAST_OUT = 0x20  # not standard, but the only type known to work for the empty last block
DFU_DOWNLOAD, DFU_STATUS = 1, 3


@dataclass(frozen=True)
class Family:
    """The boards of one chip, with the vendor's ROM, stubs and firmware."""

    chip: str
    ddr: tuple[int, int]  # what the firmware gives to models and buffers: first address, end

    # The boot ROM and the stubs
    menu: tuple[tuple[str, str], ...]  # each entry's label, and what it boots from
    stub_address: int
    stub_data_address: int  # of our stub's variables and stack
    registers: ModuleType  # how a host drives the chip without firmware
    stub_is_experimental: bool  # no vendor code reaches the NPU from the stub's CPU
    vendor_chunk_bytes: int  # the most data in a frame to the vendor's flash stub
    has_ram_loader: bool  # the vendor has a stub that acknowledges flash commands but writes RAM

    # USB
    product_id: int
    kdp_product_id: int  # under first-generation firmware
    packet_bytes: int
    boots_by_dfu: bool  # else a loader in flash takes the firmware

    # Firmware
    max_ncpu_bytes: int
    kdp_end_mark: bytes  # follows a KDP transfer that fills its last packet
    isi_application: int  # the one that takes any model
    has_flash_commands: bool  # KDP2 reads and writes flash at any address
    drops_command_lookalikes: bool  # an input that begins like a KDP2 command is lost
    enlarges: bool  # a picture that is smaller than the model's input
    largest_resize: tuple[int, int] | None  # the width and height of an input that it pre-processes
    zeroes_version: bool  # that of the first model, in its copy of fw_info.bin
    logs_on_usb: bool
    powers_down: bool  # on KDP2's request
    after_log_time: str  # what follows the time in a line of the log
    first_camera_key: int  # of the UART-out firmware; the cameras, stop and quit count up from it

    def menu_key(self, source: str) -> bytes:
        """What to type at the ROM's menu to boot from "nor", "nand", "usb" or "xmodem"."""
        return b"%d\r" % (1 + [kind for _, kind in self.menu].index(source))


KL520 = Family(
    chip="KL520",
    ddr=(0x60000000, 0x63FC0000),
    menu=(("SPI", "nor"), ("UART(Xmodem)", "xmodem")),
    stub_address=0x10100000,
    stub_data_address=0x10200000,
    registers=kl520_registers,
    stub_is_experimental=False,
    vendor_chunk_bytes=256,  # its buffer is not known; old versions of the vendor's script send 256
    has_ram_loader=True,
    product_id=0x0100,
    kdp_product_id=0x0100,
    packet_bytes=512,
    boots_by_dfu=False,
    max_ncpu_bytes=64 << 10,
    kdp_end_mark=b"",
    isi_application=3,
    has_flash_commands=True,
    drops_command_lookalikes=True,
    enlarges=False,
    largest_resize=None,
    zeroes_version=True,
    logs_on_usb=False,
    powers_down=True,
    after_log_time=" ",
    first_camera_key=1,
)
KL720 = Family(
    chip="KL720",
    ddr=(0x80220000, 0x87F00000),
    menu=(("SPI-NOR", "nor"), ("SPI-NAND", "nand"), ("USB", "usb"), ("UART(Xmodem)", "xmodem")),
    stub_address=0x1FFE0000,
    stub_data_address=0x1FFE8000,
    registers=kl720_registers,
    stub_is_experimental=True,
    vendor_chunk_bytes=4096,
    has_ram_loader=False,
    product_id=0x0720,
    kdp_product_id=0x0200,
    packet_bytes=1024,
    boots_by_dfu=True,
    max_ncpu_bytes=2 << 20,
    kdp_end_mark=END_MARK,
    isi_application=9,
    has_flash_commands=False,
    drops_command_lookalikes=False,
    enlarges=True,
    largest_resize=(1023, 2047),
    zeroes_version=False,
    logs_on_usb=True,
    powers_down=False,
    after_log_time="",
    first_camera_key=0,
)
FAMILIES = (KL520, KL720)


def find_family(chip: str) -> Family:
    """The description of a chip's boards, if we serve them."""
    for family in FAMILIES:
        if family.chip == chip:
            return family
    served = " and ".join(family.chip for family in FAMILIES)
    raise UnsupportedError(f"only {served} boards are served, not the {chip}")
