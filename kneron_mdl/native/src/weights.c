/* What the weights prove about the x86 byte product, which adds pairs in 16 bits and saturates. */
#include "plan.h"

#define MAX_PAIRS 32 /* in a vector */

typedef struct {
    int16_t positive[MAX_PAIRS], negative[MAX_PAIRS];
} pair_sizes;

static void measure(const int16_t *pairs, int count, pair_sizes *__restrict sizes)
{
    for (int i = 0; i < count; i++) {
        const int16_t a = (int8_t)pairs[i], b = (int16_t)(pairs[i] >> 8);
        sizes->positive[i] = (int16_t)((a > 0 ? a : 0) + (b > 0 ? b : 0));
        sizes->negative[i] = (int16_t)(sizes->positive[i] - a - b);
    }
}

static int within(const pair_sizes *a, const pair_sizes *b, int count, int16_t limit)
{
    int16_t room = 0;
    for (int i = 0; i < count; i++)
        room |= (int16_t)(limit - a->positive[i] - b->positive[i]) |
                (int16_t)(limit - a->negative[i] - b->negative[i]);
    return room >= 0;
}

/* The flags of `taps` vectors of weights, for inputs from 0 to `largest_input`. The caller takes
 * TAP_PAIRS off the last tap of each block. */
KM_EXPORT void km_flag_taps(const int16_t *weights, int64_t taps, int lanes, int largest_input,
                            uint8_t *flags)
{
    const int16_t limit = (int16_t)(INT16_MAX / (largest_input > 32 ? largest_input : 32));
    const int count = 2 * lanes;
    pair_sizes sizes[2], nothing;
    memset(&nothing, 0, sizeof nothing);
    sizes[0] = sizes[1] = nothing;
    for (int64_t tap = taps - 1; tap >= 0; tap--) {
        pair_sizes *own = &sizes[tap & 1], *next = &sizes[~tap & 1];
        measure(weights + tap * count, count, own);
        if (within(own, next, count, limit))
            flags[tap] = TAP_FITS | TAP_PAIRS;
        else
            flags[tap] = within(own, &nothing, count, limit) ? TAP_FITS : 0;
    }
}
