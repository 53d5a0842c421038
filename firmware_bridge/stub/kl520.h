/* The KL520. The steps are those that the vendor's RAM loader was seen to make in an emulator. */

#define CHIP 0x520
#define CPU_MHZ 200
#define SYSTEM_IRQ 40
#define UART 0xC1400000
#define DDR 0x60000000
#define DDR_BYTES (64u << 20)
#define HAS_FLASH
#define FLASH_BYTES (32u << 20)

#define POWER 0xC2300000  /* supplies, and the CPU's clock */
#define CLOCKS 0xC2380000 /* the other clocks, resets and pins */

static const struct window windows[] = {
    {0x30FF0000, 0x30FF0150},           /* the NPU */
    {0xC3200000, 0xC3200138},           /* the DDR controller */
    {0xA0000010, 0xA0000010},           /* the flash controller's mode */
    {CLOCKS + 0x020, CLOCKS + 0x020},   /* clock sources */
    {CLOCKS + 0x04C, CLOCKS + 0x04C},   /* the NPU's reset */
    {CLOCKS + 0x080, CLOCKS + 0x080},   /* the DDR's PHY */
    {CLOCKS + 0x100, CLOCKS + 0x114},   /* the flash's pads */
};

static void clear_system_interrupt(void)
{
    REG(POWER + 0x24) = 0xFFFFFFFF;
}

static const struct step start_up[] = {
    /* The first switch of the CPU's clock */
    PUT(POWER + 0x00, 0x00010000),
    PUT(POWER + 0x04, 0x00030001),
    PUT(POWER + 0x24, 0xFFFFFFFF),
    {MODIFY, POWER + 0x30, 0x000000F1, 0x00000021},
    {MODIFY, POWER + 0x20, 0xF0F000F0, 0x90000040},
    {SLEEP, 0, 0, 0},
    /* Power for the default domain */
    {MODIFY, POWER + 0x08, 0x0100FF00, 0x01000100},
    {WAIT, POWER + 0x48, 0xFF, 0x01},
    {WAIT, CLOCKS + 0xB0, 0xF0, 0x10},
    PAUSE(100),
    SET(CLOCKS + 0x14, 0x1800),
    PAUSE(300),
    SET(CLOCKS + 0x10, 0x1),
    PAUSE(300),
    SET(CLOCKS + 0x14, 0x40),
    /* Power for the NPU and the DDR, and their PLLs */
    {MODIFY, POWER + 0x08, 0x0100FF00, 0x01000700},
    {WAIT, POWER + 0x48, 0xFF, 0x07},
    {WAIT, CLOCKS + 0xB0, 0xF0, 0x70},
    SET(CLOCKS + 0x04, 0x1),
    PAUSE(100),
    SET(CLOCKS + 0x14, 0x2),
    PAUSE(300),
    SET(CLOCKS + 0x0C, 0x1),
    SET(CLOCKS + 0x08, 0x1),
    SET(CLOCKS + 0x3C, 0x1),
    PAUSE(100),
    SET(CLOCKS + 0x14, 0x334),
    PAUSE(100),
    /* The second switch, with one PLL stopped meanwhile */
    CLEAR(CLOCKS + 0x14, 0x40),
    PAUSE(300),
    CLEAR(CLOCKS + 0x10, 0x1),
    PAUSE(300),
    CLEAR(CLOCKS + 0x14, 0x1800),
    PUT(POWER + 0x24, 0xFFFFFFFF),
    SET(POWER + 0x40, 0x1),
    SET(POWER + 0x44, 0x1),
    {MODIFY, POWER + 0x30, 0x000000F0, 0x00000020},
    {MODIFY, POWER + 0x20, 0xF0F000F0, 0x90000040},
    {SLEEP, 0, 0, 0},
    SET(CLOCKS + 0x14, 0x1800),
    PAUSE(300),
    SET(CLOCKS + 0x10, 0x1),
    PAUSE(300),
    SET(CLOCKS + 0x14, 0x40),
    /* The clocks of the second CPU and the NPU, and the NPU's resets */
    SET(CLOCKS + 0x14, 0x400000),
    SET(CLOCKS + 0x18, 0x800000),
    SET(CLOCKS + 0x4C, 0x800002),
    SET(CLOCKS + 0x4C, 0x800004),
    /* The UART's rate, and 8N1 */
    PUT(UART + 0x0C, 0x80),
    PUT(UART + 0x04, 0),
    {DIVISOR, UART, 0, 0},
    PUT(UART + 0x0C, 0x03),
};
