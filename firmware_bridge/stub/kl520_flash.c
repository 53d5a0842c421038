/* The KL520's SPI NOR flash, once the host has set up the controller and its pads.
 *
 * On purpose there is no chip erase, and no write to a status register: those have lock bits that
 * cannot be undone. */

#include "stub.h"

#define CONTROLLER 0xA0000000
#define ADDRESS REG(CONTROLLER + 0x00)
#define SHAPE REG(CONTROLLER + 0x04)
#define DATA_BYTES REG(CONTROLLER + 0x08)
#define COMMAND REG(CONTROLLER + 0x0C)
#define FIFO_STATUS (CONTROLLER + 0x18)
#define COMPLETE (CONTROLLER + 0x24)
#define FIFO_DEPTHS REG(CONTROLLER + 0x54)
#define FIFO REG(CONTROLLER + 0x100)
enum { SEND_EMPTY = 1, RECEIVE_READY = 2 };

/* Shapes: one byte of opcode, then dummy clocks and bytes of address. */
#define BARE 0x01000000
#define ADDRESSED 0x01000003
#define FAST_READ 0x01080003
#define ID_READ 0x01020000

/* Command words: the opcode, then 2 if nothing is read, or 4 to repeat until the chip is idle. */
#define READ_ID 0x9F000000
#define WRITE_ENABLE 0x06000002
#define UNTIL_IDLE 0x05000004
#define ENTER_LONG_ADDRESSES 0xB7000002
#define LEAVE_LONG_ADDRESSES 0xE9000002

#define PAGE_BYTES 256
#define SHORT_ADDRESS_END (16u << 20)

struct operation {
    uint32_t shape, command, long_command;
    bool changes_flash;
};

static const struct operation reading = {FAST_READ, 0x0B000000, 0x0C000000, false};
static const struct operation erasing = {ADDRESSED, 0x20000002, 0x21000002, true};
static const struct operation programming = {ADDRESSED, 0x02000002, 0x12000002, true};

static bool transfer(uint32_t address, uint32_t shape, uint32_t command, uint32_t *data,
                     uint32_t size)
{
    bool sending = command & 2;
    uint32_t ready = sending ? SEND_EMPTY : RECEIVE_READY;
    ADDRESS = address;
    SHAPE = shape;
    DATA_BYTES = size;
    COMMAND = command;
    for (uint32_t left = (size + 3) / 4; left;) {
        uint32_t depth = FIFO_DEPTHS >> (sending ? 0 : 8) & 0xFF;
        if (!depth || !wait_for(FIFO_STATUS, ready, ready))
            return false;
        for (; depth && left; depth--, left--, data++) {
            if (sending)
                FIFO = *data;
            else
                *data = FIFO;
        }
    }
    if (!wait_for(COMPLETE, 1, 1))
        return false;
    REG(COMPLETE) = 1;
    return true;
}

static bool order(uint32_t command)
{
    return transfer(0, BARE, command, 0, 0);
}

static bool operate(const struct operation *operation, uint32_t address, uint32_t *data,
                    uint32_t size)
{
    bool high = address >= SHORT_ADDRESS_END || address + size > SHORT_ADDRESS_END;
    uint32_t command = high ? operation->long_command : operation->command;
    if (operation->changes_flash && !order(WRITE_ENABLE))
        return false;
    if (high && !order(ENTER_LONG_ADDRESSES))
        return false;
    bool done = transfer(address, operation->shape + high, command, data, size) && order(UNTIL_IDLE);
    /* Even after a failure: the ROM cannot boot from a flash that expects long addresses. */
    return (!high || order(LEAVE_LONG_ADDRESSES)) && done;
}

bool flash_id(uint32_t *id)
{
    return transfer(0, ID_READ, READ_ID, id, 3);
}

bool flash_read(uint32_t address, uint32_t *into, uint32_t size)
{
    return !size || operate(&reading, address, into, size);
}

bool flash_erase(uint32_t address)
{
    return operate(&erasing, address - address % UNIT_BYTES, 0, 0);
}

bool flash_program(uint32_t address, const uint32_t *data, uint32_t size)
{
    while (size) {
        uint32_t count = MIN(size, PAGE_BYTES - address % PAGE_BYTES);
        if (!operate(&programming, address, (uint32_t *)data, count))
            return false;
        address += count;
        data += count / 4;
        size -= count;
    }
    return true;
}
