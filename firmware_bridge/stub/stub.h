/* What the parts of the stub share. */

#include <stdbool.h>
#include <stdint.h>

#define REG(address) (*(volatile uint32_t *)(address))
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define WAIT_US 1000000

/* A host may send the kinds up to READ. MODIFY keeps the bits outside the mask. */
enum { WRITE, MODIFY, WAIT, DELAY, READ, SLEEP, DIVISOR };

struct step {
    uint32_t kind, address, mask, value;
};

#define SET(address, bits) {MODIFY, address, bits, bits}
#define CLEAR(address, bits) {MODIFY, address, bits, 0}
#define PUT(address, value) {WRITE, address, 0, value}
#define PAUSE(microseconds) {DELAY, 0, 0, microseconds}

/* Registers from `first` to `last` that a host may use. */
struct window {
    uint32_t first, last;
};

void delay(uint32_t microseconds);                              /* at least this long */
bool wait_for(uint32_t address, uint32_t mask, uint32_t value); /* false after WAIT_US */

/* kl520_flash.c. Each returns false if the controller or the flash does not finish in time. */
#define UNIT_BYTES 4096 /* erased at once */
bool flash_id(uint32_t *id);
bool flash_read(uint32_t address, uint32_t *into, uint32_t size);
bool flash_erase(uint32_t address);
bool flash_program(uint32_t address, const uint32_t *data, uint32_t size);
