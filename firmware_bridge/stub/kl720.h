/* The KL720. The steps are those that the vendor's firmware was seen to make in an emulator. */

#define CHIP 0x720
#define CPU_MHZ 400
#define SYSTEM_IRQ 0
#define UART 0x30400000
#define DDR 0x80000000
#define DDR_BYTES (128u << 20)

#define POWER 0x30000000  /* supplies, and the speed of the bus */
#define CLOCKS 0x30080000 /* PLLs, clocks, resets and pins */

static const struct window windows[] = {
    {0x68200000, 0x68200238},         /* the NPU */
    {0x68300000, 0x683006A4},         /* the DDR controller */
    {0x68302000, 0x68302A10},         /* its PHY */
    {0x68303040, 0x68303040},         /* its reset */
    {CLOCKS + 0x0A0, CLOCKS + 0x0A4}, /* resets */
    {CLOCKS + 0x110, CLOCKS + 0x110}, /* the DDR's pads */
};

static void clear_system_interrupt(void)
{
    REG(POWER + 0x24) = REG(POWER + 0x24);
}

#define GATES (CLOCKS + 0x44)
#define SET_UP_PLL(pll, setting) \
    CLEAR(pll, 1), PUT(pll, setting), {MODIFY, pll + 4, 0x7FFFFFFF, 0x4C0}
#define START_PLL(pll) SET(pll, 1), {WAIT, pll + 4, 0x80000000, 0x80000000}

static const struct step start_up[] = {
    /* The speed of the bus */
    {READ, POWER + 0x00, 0, 0},
    PUT(POWER + 0x00, 0xFFFFFFFF),
    PUT(POWER + 0x24, 0xFFFFFFFF),
    PUT(POWER + 0x20, 0x90300020),
    {SLEEP, 0, 0, 0},
    /* Power for every domain but the camera's, which the smaller package lacks */
    {MODIFY, POWER + 0x08, 0xFF00, 0x3700},
    SET(POWER + 0x08, 0x1000000),
    {WAIT, POWER + 0x48, 0x37, 0x37},
    {WAIT, CLOCKS + 0x1F0, 0x370000, 0x370000},
    /* The DDR's PLL */
    SET_UP_PLL(CLOCKS + 0x08, 0x10A30000),
    START_PLL(CLOCKS + 0x08),
    /* The NPU's */
    CLEAR(GATES, 0x80000),
    CLEAR(GATES, 0x20),
    SET_UP_PLL(CLOCKS + 0x20, 0x07410000),
    CLEAR(CLOCKS + 0x60, 0xF0000),
    CLEAR(CLOCKS + 0x54, 0x8),
    START_PLL(CLOCKS + 0x20),
    SET(GATES, 0x20),
    SET(GATES, 0x80000),
    /* The second CPU's */
    CLEAR(GATES, 0x100000),
    CLEAR(GATES, 0x10),
    SET_UP_PLL(CLOCKS + 0x28, 0x0FA20000),
    CLEAR(CLOCKS + 0x60, 0xF),
    CLEAR(CLOCKS + 0x54, 0x4),
    START_PLL(CLOCKS + 0x28),
    SET(GATES, 0x10),
    SET(GATES, 0x100000),
    /* That for audio */
    CLEAR(GATES, 0x8000000),
    SET_UP_PLL(CLOCKS + 0x30, 0x0C020000),
    {MODIFY, CLOCKS + 0x6C, 0x7F00, 0x7C00},
    START_PLL(CLOCKS + 0x30),
    SET(GATES, 0x8000000),
    /* All clocks on, and all resets released */
    PUT(GATES, 0xFFFFFFFF),
    PUT(CLOCKS + 0x48, 0x1),
    SET(CLOCKS + 0xA0, 0x1F),
    SET(CLOCKS + 0xA0, 0x300),
    PUT(CLOCKS + 0xA4, 0xFFFFFFFF),
    /* The UART's rate, and 8N1 */
    SET(UART + 0x0C, 0x80),
    PUT(UART + 0x04, 0),
    {DIVISOR, UART, 0, 0},
    {MODIFY, UART + 0x0C, 0xFFFFFFBF, 0x03},
};
