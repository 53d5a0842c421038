"""How a host starts the KL520's DDR, NPU and flash controller.

The steps are those that the vendor's firmware was seen to make in a CPU emulator. Reset values are
not known, so a masked write must stay one. `stub_npu` says how the names here are used.
"""

from kneron_mdl.core.register_steps import delay, modify, phase, wait, write, writes

CHIP = "KL520"
DDR = 0x60000000
DDR_BYTES = 64 << 20

_CLOCKS = 0xC2380000
_DDRC = 0xC3200000
_FLASH = 0xA0000000

DDR_FIRST = write(_CLOCKS + 0x020, 0x1000)  # the clock sources
DDR_RUNNING = None
DDR_START = phase(
    delay(10),
    modify(_CLOCKS + 0x080, 0x10008000, 0x10008000),
    delay(10),
    writes(_DDRC,
        0x100, 0x000206C3, 0x104, 0x0000FF00, 0x108, 0x000000FF, 0x004, 0x00000000,
        0x008, 0x00041C70, 0x00C, 0x00000018, 0x010, 0x60007272, 0x014, 0x170D0F0B,
        0x018, 0x21611323, 0x01C, 0x00002041, 0x020, 0x00000F02, 0x024, 0x77777777,
        0x130, 0x77777777, 0x028, 0x00000001, 0x030, 0x90000000, 0x034, 0x03030303,
        0x038, 0x03030303, 0x03C, 0x00030011, 0x048, 0x00005502, 0x070, 0x00000000,
        0x078, 0x77777777, 0x0A0, 0x03080303, 0x0A8, 0x0000D000, 0x0AC, 0x00000100,
        0x10C, 0x00000000, 0x110, 0x00000000, 0x114, 0x00000000, 0x11C, 0x00000000,
        0x138, 0x00000005,
    ),
    delay(50),
    writes(_DDRC,
        0x000, 0x080B9D03, 0x004, 0x00000001,
    ),
    wait(_DDRC + 0x004, 0x100, 0x100),
    modify(_CLOCKS + 0x080, 0x20000000, 0x20000000),
    delay(30),
    modify(_CLOCKS + 0x080, 0x20000000, 0x0),
    delay(500),
)  # fmt: skip

FLASH_START = phase(
    *(modify(_CLOCKS + pad, 0x1C0, 0x1C0) for pad in range(0x100, 0x118, 4)),
    modify(_FLASH + 0x10, 0x100, 0x100),  # abort what is under way
    wait(_FLASH + 0x10, 0x100, 0),
    modify(_FLASH + 0x10, 0x113, 3),  # 25 MHz, mode 0
    modify(_FLASH + 0x10, 0x100100, 0),  # no memory mapping
)

NPU = 0x30FF0000
INTERRUPTS = NPU + 0x150
VERSION = None  # its value is not known
NPU_RESET = phase(modify(_CLOCKS + 0x4C, 4, 0), modify(_CLOCKS + 0x4C, 4, 4))
NPU_ENABLE = write(NPU + 0x14C, 0xFFF)
BASES = ((0x05C, "weights"), (0x050, "input"), (0x06C, "work"))
BEFORE_RUN = writes(NPU, 0x148, 0, 0x144, 0)  # no key, and no decryption

DONE_BITS = 0x80
ERROR_BITS = 0xF00  # bus, configuration, weights, command
HARMLESS = ()
END = STOP = 0x81
TABLE_MODES = ()
