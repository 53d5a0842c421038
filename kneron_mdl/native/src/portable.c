/* The vector layer in plain C, which also defines what each operation means. Every loop has a
 * fixed length and no dependence between lanes, so that compilers can vectorise it. */
#include "plan.h"

#include "compiler.h"

#define KERNELS km_portable
#define NAME "portable"
#define LANES 4
#define TILE_PIXELS 4
#define UNSIGNED_BYTES 0
#define SATURATING_BYTES 0

typedef union {
    int32_t lane[LANES];
    int16_t half[2 * LANES];
} vec;

#define EACH_LANE(expression)              \
    vec r;                                 \
    ROLLED for (int i = 0; i < LANES; i++) \
        r.lane[i] = (expression);          \
    return r

/* Lanes past the last channel hold arbitrary values, so arithmetic has to wrap. */
#define WRAP(x) ((uint32_t)(x))

INLINE vec splat(int32_t x) { EACH_LANE(x); }
INLINE vec load(const void *p) { EACH_LANE(read_int32((const char *)p + 4 * i)); }
INLINE vec load_bytes(const char *p) { EACH_LANE(((const int8_t *)p)[i]); }
INLINE vec load_words(const char *p) { EACH_LANE(((const int16_t *)p)[i]); }
INLINE vec add(vec a, vec b) { EACH_LANE((int32_t)(WRAP(a.lane[i]) + WRAP(b.lane[i]))); }
INLINE vec multiply(vec a, vec b) { EACH_LANE((int32_t)(WRAP(a.lane[i]) * WRAP(b.lane[i]))); }
INLINE vec shift_left(vec a, vec n) { EACH_LANE((int32_t)(WRAP(a.lane[i]) << n.lane[i])); }
INLINE vec shift_right(vec a, vec n) { EACH_LANE(a.lane[i] >> n.lane[i]); }
INLINE vec smaller(vec a, vec b) { EACH_LANE(MIN(a.lane[i], b.lane[i])); }
INLINE vec larger(vec a, vec b) { EACH_LANE(MAX(a.lane[i], b.lane[i])); }
INLINE vec replace_negative(vec a, vec b) { EACH_LANE(a.lane[i] < 0 ? b.lane[i] : a.lane[i]); }

INLINE vec both(vec a, vec b) { EACH_LANE(a.lane[i] & b.lane[i]); }
INLINE vec either(vec a, vec b, vec c) { EACH_LANE(a.lane[i] | b.lane[i] | c.lane[i]); }
INLINE vec add_bits_above(vec a, vec b, vec mask)
{
    EACH_LANE(a.lane[i] | (b.lane[i] & ~mask.lane[i]));
}
INLINE int is_zero(vec a) { return !(a.lane[0] | a.lane[1] | a.lane[2] | a.lane[3]); }

INLINE int32_t low_half(int32_t x) { return (int32_t)(WRAP(x) << 16) >> 16; }
INLINE int16_t low_byte(int16_t x) { return (int16_t)((int16_t)((uint16_t)x << 8) >> 8); }

/* sum + the products of each lane's four int8. */
INLINE vec dot_bytes(vec sum, vec x, vec w)
{
    /* Two products lie in -32512 ... 32768, so their negative is an int16. */
    vec pairs;
    ROLLED for (int i = 0; i < 2 * LANES; i++)
        pairs.half[i] = (int16_t)(low_byte(x.half[i]) * -low_byte(w.half[i]) -
                                  (x.half[i] >> 8) * (w.half[i] >> 8));
    EACH_LANE((int32_t)(WRAP(sum.lane[i]) - WRAP(low_half(pairs.lane[i]) + (pairs.lane[i] >> 16))));
}

/* sum + the products of each lane's two int16. */
INLINE vec dot_words(vec sum, vec x, vec w)
{
    EACH_LANE((int32_t)(WRAP(sum.lane[i]) + WRAP(low_half(x.lane[i]) * low_half(w.lane[i])) +
                        WRAP((x.lane[i] >> 16) * (w.lane[i] >> 16))));
}

/* Each lane gets its channel's byte from three pixels; its fourth byte is arbitrary. */
INLINE vec interleave(const char *a, const char *b, const char *c)
{
    EACH_LANE((uint8_t)a[i] | (uint8_t)b[i] << 8 | (uint8_t)c[i] << 16);
}

/* Each lane's two int16 are those lanes' values. */
INLINE vec pair_words(vec a, vec b)
{
    EACH_LANE((int32_t)((WRAP(a.lane[i]) & 0xFFFF) | WRAP(b.lane[i]) << 16));
}

INLINE void store_words(char *p, vec a)
{
    for (int i = 0; i < LANES; i++)
        ((int16_t *)p)[i] = (int16_t)a.lane[i];
}

/* Four pixels, limited to bounds that lie within int8. */
INLINE void store_bytes(char *p, ptrdiff_t pitch, const vec pixels[4], vec low, vec high)
{
    for (int n = 0; n < 4; n++) {
        vec limited = smaller(larger(pixels[n], low), high);
        int8_t bytes[LANES];
        for (int i = 0; i < LANES; i++)
            bytes[i] = (int8_t)limited.lane[i];
        memcpy(p + n * pitch, bytes, LANES);
    }
}

#include "kernels.h"
