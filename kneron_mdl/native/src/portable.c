/* The vector layer in plain C, which also defines what each operation means. Every loop has a
 * fixed length and no dependence between lanes, so that compilers can vectorise it. */
#include "plan.h"

#include "compiler.h"

#define KERNELS km_portable
#define NAME "portable"
#define LANES 16
#define TILE_PIXELS 2
#define UNSIGNED_BYTES 0

typedef struct {
    int32_t lane[LANES];
} vec;

#define EACH_LANE(expression)       \
    vec r;                          \
    for (int i = 0; i < LANES; i++) \
        r.lane[i] = (expression);   \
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

/* The signed field of `bits` bits that is `index` fields from the bottom of a lane. */
#define FIELD(x, bits, index) ((int16_t)((int32_t)(WRAP(x) << (32 - (bits) * (index + 1))) >> (32 - (bits))))
#define PRODUCT(bits, index) WRAP(FIELD(x.lane[i], bits, index) * FIELD(w.lane[i], bits, index))

/* sum + the products of each lane's four int8. Only x86 applies `scale`; elsewhere it is 1. */
INLINE vec dot_bytes(vec sum, vec x, vec w, vec scale)
{
    (void)scale;
    EACH_LANE((int32_t)(WRAP(sum.lane[i]) + PRODUCT(8, 0) + PRODUCT(8, 1) + PRODUCT(8, 2) +
                        PRODUCT(8, 3)));
}

/* sum + the products of each lane's two int16. */
INLINE vec dot_words(vec sum, vec x, vec w)
{
    EACH_LANE((int32_t)(WRAP(sum.lane[i]) + PRODUCT(16, 0) + PRODUCT(16, 1)));
}

/* Each lane gets its channel's byte from three pixels; its fourth byte is arbitrary. */
INLINE vec interleave(const char *a, const char *b, const char *c)
{
    EACH_LANE((uint8_t)a[i] | (uint8_t)b[i] << 8 | (uint8_t)c[i] << 16);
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
