/* The program that a KL520's or KL720's boot ROM loads over the UART, so that a host can start
 * the DDR, run the NPU and write the KL520's flash. kneron_mdl/core/programmer.py has the
 * commands. Anything outside the chip's windows is refused, so no eFuse is within reach.
 *
 * It has run only in a CPU emulator. `python -m firmware_bridge.stub` builds it. */

#include "stub.h"
#include CHIP_HEADER

#define VERSION 1
#define MAGIC 0x4C444D4B /* "KMDL" */
#define MAX_DATA_BYTES 4096
#define HEADER_BYTES 16
#define REQUEST_MARK 0xA583
#define REPLY_MARK 0xA553

#define BYTE_WAIT_US 500000 /* inside a frame */
#define SILENCE_US 50000    /* after a bad frame */
#define UART_POLL_US 2      /* a byte takes 10, and the ROM may have left the FIFO off */

enum {
    MEMORY_READ = 0x0001, MEMORY_WRITE = 0x0002, NO_OP = 0x0005, INFO = 0x1000,
    ERASE_UNIT = 0x1002, FLASH_READ = 0x1003, FLASH_WRITE = 0x1004,
    IDENTIFY = 0x2000, STEPS = 0x2001, CHECKSUM = 0x2002, NOTE = 0x2003,
    FLASH_ID = 0x2004, FLASH_CHECKSUMS = 0x2005, FLASH_TO_MEMORY = 0x2006,
};
enum { DATA = 1, ACK = 4, BAD_FRAME = 7, REFUSED = 8 };

#define UART_DATA REG(UART + 0x00)
#define UART_STATUS (UART + 0x14)
enum { BYTE_WAITS = 0x01, ROOM_TO_SEND = 0x20, ALL_SENT = 0x40 };

#define SYSTICK_CONTROL REG(0xE000E010)
#define NVIC_ENABLE(irq) REG(0xE000E100 + (irq) / 32 * 4)
#define NVIC_DISABLE(irq) REG(0xE000E180 + (irq) / 32 * 4)
#define NVIC_CLEAR_PENDING(irq) REG(0xE000E280 + (irq) / 32 * 4)
#define VECTOR_TABLE REG(0xE000ED08)
#define IRQ_LIMIT 128

/* A request, and then its reply. */
static union {
    uint8_t bytes[HEADER_BYTES + MAX_DATA_BYTES];
    struct {
        uint16_t mark, crc;
        uint32_t code, address, length;
        uint32_t data[MAX_DATA_BYTES / 4];
    };
} frame;

static uint32_t note; /* the host's own, for the next host */
static volatile bool woken;

/* Start-up */

void reset(void);
static void start(void);

static void halt(void)
{
    for (;;) {
    }
}

static void on_system_interrupt(void)
{
    clear_system_interrupt();
    woken = true;
}

extern char stack_top[];

/* Three entries that a Cortex-M4 leaves unused describe the image. The host may change the last. */
enum { MAGIC_ENTRY = 8, CHIP_ENTRY, DIVISOR_ENTRY };

__attribute__((used, section(".vectors"))) static const uintptr_t vectors[17 + SYSTEM_IRQ] = {
    [0] = (uintptr_t)stack_top,
    [1] = (uintptr_t)reset,
    [2 ... 6] = (uintptr_t)halt, /* the faults */
    [MAGIC_ENTRY] = MAGIC,
    [CHIP_ENTRY] = CHIP,
    [DIVISOR_ENTRY] = 2, /* 30 MHz / 16 / 2 is near enough to 921600 baud */
    [16 + SYSTEM_IRQ] = (uintptr_t)on_system_interrupt,
};

/* The ROM may jump here on its own stack. */
__attribute__((naked)) void reset(void)
{
    __asm__("cpsid i; ldr r0, =stack_top; mov sp, r0; b %c0; .ltorg" : : "i"(start));
}

/* A change of the CPU's clock takes effect during a sleep, which the system controller ends. */
static void sleep_until_switched(void)
{
    woken = false;
    NVIC_CLEAR_PENDING(SYSTEM_IRQ) = 1u << SYSTEM_IRQ % 32;
    NVIC_ENABLE(SYSTEM_IRQ) = 1u << SYSTEM_IRQ % 32;
    while (!woken) /* masked until after WFI, so that the interrupt cannot come just before it */
        __asm__ volatile("dsb; wfi; cpsie i; isb; cpsid i" : : : "memory");
    NVIC_DISABLE(SYSTEM_IRQ) = 1u << SYSTEM_IRQ % 32;
}

/* Steps */

void delay(uint32_t microseconds)
{
    /* A turn takes three cycles or more. */
    uint32_t turns = microseconds * ((CPU_MHZ + 2) / 3) + 1;
    __asm__ volatile("1: subs %0, #1; bne 1b" : "+r"(turns) : : "cc");
}

static bool poll(uint32_t address, uint32_t mask, uint32_t value, uint32_t us, uint32_t pause_us)
{
    for (uint32_t waited = 0; (REG(address) & mask) != value; waited += pause_us) {
        if (waited >= us)
            return false;
        delay(pause_us);
    }
    return true;
}

bool wait_for(uint32_t address, uint32_t mask, uint32_t value)
{
    return poll(address, mask, value, WAIT_US, 20);
}

/* Returns how many steps were completed: fewer than `count` if a wait gave up. */
static uint32_t run_steps(const struct step *steps, uint32_t count)
{
    for (uint32_t done = 0; done < count; done++) {
        const struct step *step = &steps[done];
        switch (step->kind) {
        case WRITE:
            REG(step->address) = step->value;
            break;
        case MODIFY:
            REG(step->address) = (REG(step->address) & ~step->mask) | (step->value & step->mask);
            break;
        case WAIT:
            if (!wait_for(step->address, step->mask, step->value))
                return done;
            break;
        case DELAY:
            delay(step->value);
            break;
        case READ:
            (void)REG(step->address);
            break;
        case SLEEP:
            sleep_until_switched();
            break;
        case DIVISOR:
            REG(step->address) = *(const volatile uintptr_t *)&vectors[DIVISOR_ENTRY];
            break;
        }
    }
    return count;
}

/* What a host may touch */

static bool inside(uint32_t first, uint32_t size, uint32_t address, uint32_t length)
{
    return address >= first && length <= size && address - first <= size - length;
}

static bool in_ddr(uint32_t address, uint32_t length)
{
    return inside(DDR, DDR_BYTES, address, length);
}

static bool in_registers(uint32_t address, uint32_t length)
{
    for (uint32_t i = 0; i < COUNT(windows); i++)
        if (inside(windows[i].first, windows[i].last + 4 - windows[i].first, address, length))
            return address % 4 == 0;
    return false;
}

static bool steps_allowed(const struct step *steps, uint32_t count)
{
    for (const struct step *step = steps; step < steps + count; step++) {
        bool allowed = step->kind == DELAY ? step->value <= WAIT_US : in_registers(step->address, 4);
        if (step->kind > READ || !allowed)
            return false;
    }
    return true;
}

/* Frames */

/* Any reflected CRC: CRC-16/ARC for frames, and zlib's CRC-32 for memory. */
static uint32_t crc_update(uint32_t polynomial, uint32_t crc, const uint8_t *data, uint32_t size)
{
    uint32_t table[16];
    for (uint32_t nibble = 0; nibble < 16; nibble++) {
        table[nibble] = nibble;
        for (int bit = 0; bit < 4; bit++)
            table[nibble] = table[nibble] >> 1 ^ (table[nibble] & 1 ? polynomial : 0);
    }
    while (size--) {
        crc ^= *data++;
        crc = crc >> 4 ^ table[crc & 15];
        crc = crc >> 4 ^ table[crc & 15];
    }
    return crc;
}

static uint32_t crc32(const void *data, uint32_t size)
{
    return ~crc_update(0xEDB88320, ~0u, data, size);
}

static uint32_t frame_crc(uint32_t data_bytes)
{
    return crc_update(0xA001, 0, frame.bytes + 4, HEADER_BYTES - 4 + data_bytes);
}

static bool receive(uint8_t *into, uint32_t size, uint32_t wait_us)
{
    while (size--) {
        if (!poll(UART_STATUS, BYTE_WAITS, BYTE_WAITS, wait_us, UART_POLL_US))
            return false;
        *into++ = UART_DATA;
    }
    return true;
}

static bool receive_frame(void)
{
    while (!receive(frame.bytes, 1, WAIT_US)) {
    }
    if (!receive(frame.bytes + 1, HEADER_BYTES - 1, BYTE_WAIT_US) || frame.mark != REQUEST_MARK)
        return false;
    bool has_data = frame.code == MEMORY_WRITE || frame.code == FLASH_WRITE ||
                    frame.code == STEPS || frame.code == FLASH_TO_MEMORY;
    uint32_t size = has_data ? frame.length : 0;
    return size <= MAX_DATA_BYTES && receive(frame.bytes + HEADER_BYTES, size, BYTE_WAIT_US) &&
           frame.crc == frame_crc(size);
}

static void reply(uint32_t code, uint32_t size)
{
    frame.mark = REPLY_MARK;
    frame.code = code;
    frame.address = 0;
    frame.length = size;
    frame.crc = frame_crc(size);
    for (uint32_t i = 0; i < HEADER_BYTES + size; i++) {
        poll(UART_STATUS, ROOM_TO_SEND, ROOM_TO_SEND, WAIT_US, UART_POLL_US);
        UART_DATA = frame.bytes[i];
    }
}

/* Commands. Each returns how many bytes of data it has left in the frame, or FAILED. */

#define FAILED (-1)

static int answer_word(uint32_t value)
{
    frame.data[0] = value;
    return 4;
}

#ifdef HAS_FLASH
/* Both work on several units, since an adapter may add milliseconds to every reply. */
#define MAX_UNITS 16

static int erase_units(uint32_t address, uint32_t length)
{
    for (uint32_t done = 0; done < length; done += UNIT_BYTES)
        if (!flash_erase(address + done))
            return FAILED;
    return 0;
}

static int checksum_units(uint32_t address, uint32_t length)
{
    uint32_t crcs[MAX_UNITS], count = 0;
    for (uint32_t done = 0; done < length; done += UNIT_BYTES) {
        uint32_t size = MIN(length - done, UNIT_BYTES);
        if (!flash_read(address + done, frame.data, size))
            return FAILED;
        crcs[count++] = crc32(frame.data, size);
    }
    for (uint32_t i = 0; i < count; i++)
        frame.data[i] = crcs[i];
    return 4 * count;
}

static int serve_flash(uint32_t address, uint32_t length)
{
    uint32_t source = frame.data[0], size = frame.data[1];
    bool in_flash = inside(0, FLASH_BYTES, address, length);
    bool few_units = in_flash && length <= MAX_UNITS * UNIT_BYTES;
    switch (frame.code) {
    case FLASH_ID:
        return flash_id(frame.data) ? answer_word(frame.data[0] & 0xFFFFFF) : FAILED;
    case ERASE_UNIT:
        return few_units ? erase_units(address, length) : FAILED;
    case FLASH_WRITE:
        if (!in_flash || address % 4)
            return FAILED;
        return flash_program(address, frame.data, length) ? 0 : FAILED;
    case FLASH_READ:
        if (!in_flash || length > MAX_DATA_BYTES)
            return FAILED;
        return flash_read(address, frame.data, length) ? (int)length : FAILED;
    case FLASH_CHECKSUMS:
        return few_units ? checksum_units(address, length) : FAILED;
    case FLASH_TO_MEMORY: /* the data is the address in flash, and the size */
        if (length != 8 || (address | size) % 4 || !in_ddr(address, size) ||
            !inside(0, FLASH_BYTES, source, size))
            return FAILED;
        return flash_read(source, (uint32_t *)address, size) ? 0 : FAILED;
    }
    return FAILED;
}
#endif

static int serve(uint32_t address, uint32_t length)
{
    bool whole_words = (address | length) % 4 == 0 && length <= MAX_DATA_BYTES;
    switch (frame.code) {
    case NO_OP:
    case INFO:
        return 0;
    case IDENTIFY:
        frame.data[0] = CHIP;
        frame.data[1] = VERSION;
        frame.data[2] = MAX_DATA_BYTES;
        return 12;
    case NOTE:
        note = address ? address : note;
        return answer_word(note);
    case MEMORY_READ: /* its own first bytes too: a read that is safe before the DDR runs */
        if (!whole_words || !(in_ddr(address, length) || in_registers(address, length) ||
                              inside((uintptr_t)vectors, 64, address, length)))
            return FAILED;
        for (uint32_t i = 0; i < length / 4; i++)
            frame.data[i] = REG(address + 4 * i);
        return length;
    case MEMORY_WRITE:
        if (!whole_words || !in_ddr(address, length))
            return FAILED;
        for (uint32_t i = 0; i < length / 4; i++)
            REG(address + 4 * i) = frame.data[i];
        return 0;
    case CHECKSUM:
        return in_ddr(address, length) ? answer_word(crc32((void *)address, length)) : FAILED;
    case STEPS: {
        const struct step *steps = (const struct step *)frame.data;
        uint32_t count = length / sizeof *steps;
        if (length % sizeof *steps || !steps_allowed(steps, count))
            return FAILED;
        return answer_word(run_steps(steps, count));
    }
    }
#ifdef HAS_FLASH
    return serve_flash(address, length);
#else
    return FAILED;
#endif
}

static void start(void)
{
    SYSTICK_CONTROL = 0;
    for (uint32_t irq = 0; irq < IRQ_LIMIT; irq += 32)
        NVIC_DISABLE(irq) = ~0u;
    VECTOR_TABLE = (uintptr_t)vectors;
    note = 0;
    wait_for(UART_STATUS, ALL_SENT, ALL_SENT); /* the ROM's last ACK */
    if (run_steps(start_up, COUNT(start_up)) < COUNT(start_up))
        halt(); /* a supply or a PLL did not come up; touch nothing more */

    for (;;) {
        if (!receive_frame()) {
            while (receive(frame.bytes, 1, SILENCE_US)) {
            }
            reply(BAD_FRAME, 0);
            continue;
        }
        int size = serve(frame.address, frame.length);
        if (size == FAILED)
            reply(REFUSED, 0);
        else
            reply(size ? DATA : ACK, size);
    }
}
