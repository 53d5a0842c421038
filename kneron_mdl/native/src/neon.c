/* The vector layer on 64-bit Arm. portable.c says what each operation means. */
#include "plan.h"

#ifdef KM_NEON
#include <arm_neon.h>

#include "compiler.h"

#define KERNELS km_neon
#define NAME "neon"
#define LANES 4
#define TILE_PIXELS 7
#define UNSIGNED_BYTES 0
#define SATURATING_BYTES 0

typedef int32x4_t vec;

INLINE int8x16_t as_bytes(vec a) { return vreinterpretq_s8_s32(a); }
INLINE uint32x4_t wrapping(vec a) { return vreinterpretq_u32_s32(a); }

INLINE vec splat(int32_t x) { return vdupq_n_s32(x); }
INLINE vec load(const void *p) { return vreinterpretq_s32_s8(vld1q_s8((const int8_t *)p)); }
INLINE int8x16_t four_bytes(const char *p) { return as_bytes(splat(read_int32(p))); }
INLINE vec load_bytes(const char *p)
{
    return vmovl_s16(vget_low_s16(vmovl_s8(vget_low_s8(four_bytes(p)))));
}
INLINE vec load_words(const char *p) { return vmovl_s16(vld1_s16((const int16_t *)p)); }
INLINE vec add(vec a, vec b) { return vreinterpretq_s32_u32(vaddq_u32(wrapping(a), wrapping(b))); }
INLINE vec multiply(vec a, vec b)
{
    return vreinterpretq_s32_u32(vmulq_u32(wrapping(a), wrapping(b)));
}
INLINE vec shift_left(vec a, vec n) { return vshlq_s32(a, n); }
INLINE vec shift_right(vec a, vec n) { return vshlq_s32(a, vnegq_s32(n)); }
INLINE vec smaller(vec a, vec b) { return vminq_s32(a, b); }
INLINE vec larger(vec a, vec b) { return vmaxq_s32(a, b); }
INLINE vec replace_negative(vec a, vec b) { return vbslq_s32(vcltzq_s32(a), b, a); }

INLINE vec both(vec a, vec b) { return vandq_s32(a, b); }
INLINE vec either(vec a, vec b, vec c) { return vorrq_s32(a, vorrq_s32(b, c)); }
INLINE vec add_bits_above(vec a, vec b, vec mask) { return vorrq_s32(a, vbicq_s32(b, mask)); }
INLINE int is_zero(vec a) { return !vmaxvq_u32(wrapping(a)); }

INLINE vec dot_bytes(vec sum, vec x, vec w)
{
#ifdef __ARM_FEATURE_DOTPROD
    return vdotq_s32(sum, as_bytes(x), as_bytes(w));
#else
    int16x8_t low = vmull_s8(vget_low_s8(as_bytes(x)), vget_low_s8(as_bytes(w)));
    int16x8_t high = vmull_high_s8(as_bytes(x), as_bytes(w));
    return add(sum, vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high)));
#endif
}

INLINE vec dot_words(vec sum, vec x, vec w)
{
    int16x8_t a = vreinterpretq_s16_s32(x), b = vreinterpretq_s16_s32(w);
    return add(sum, vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)));
}

INLINE vec interleave(const char *a, const char *b, const char *c)
{
    int8x16_t even = vzip1q_s8(four_bytes(a), four_bytes(c));
    int8x16_t odd = vzip1q_s8(four_bytes(b), four_bytes(b));
    return vreinterpretq_s32_s8(vzip1q_s8(even, odd));
}

INLINE vec pair_words(vec a, vec b) { return vsliq_n_s32(a, b, 16); }

INLINE void store_words(char *p, vec a) { vst1_s16((int16_t *)p, vmovn_s32(a)); }

INLINE int8x16_t pack(vec a, vec b, vec c, vec d)
{
    int16x8_t first = vqmovn_high_s32(vqmovn_s32(a), b), second = vqmovn_high_s32(vqmovn_s32(c), d);
    return vqmovn_high_s16(vqmovn_s16(first), second);
}

INLINE void store_bytes(char *p, ptrdiff_t pitch, const vec pixels[4], vec low, vec high)
{
    int8_t bytes[16];
    int8x16_t r = pack(pixels[0], pixels[1], pixels[2], pixels[3]);
    vst1q_s8(bytes, vminq_s8(vmaxq_s8(r, pack(low, low, low, low)), pack(high, high, high, high)));
    UNROLLED for (int n = 0; n < 4; n++)
        memcpy(p + n * pitch, bytes + 4 * n, 4);
}

#include "kernels.h"
#endif
