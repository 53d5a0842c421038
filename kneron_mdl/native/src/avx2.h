/* The vector layer on AVX2. portable.c says what each operation means. */
#ifndef KM_SIMDE /* a test build, which brings intrinsics in plain C */
#include <immintrin.h>
#endif

#include "compiler.h"

#define LANES 8
#define TILE_PIXELS (SATURATING_BYTES ? 4 : 6) /* VNNI needs no registers for partial sums */

typedef __m256i vec;

INLINE vec splat_64(const char *p)
{
    int64_t value;
    memcpy(&value, p, sizeof value);
    return _mm256_set1_epi64x(value);
}

INLINE vec splat(int32_t x) { return _mm256_set1_epi32(x); }
INLINE vec load(const void *p) { return _mm256_loadu_si256((const vec *)p); }
INLINE vec load_bytes(const char *p)
{
    return _mm256_cvtepi8_epi32(_mm256_castsi256_si128(splat_64(p)));
}
INLINE vec load_words(const char *p)
{
    return _mm256_cvtepi16_epi32(_mm_loadu_si128((const __m128i *)p));
}
INLINE vec add(vec a, vec b) { return _mm256_add_epi32(a, b); }
INLINE vec multiply(vec a, vec b) { return _mm256_mullo_epi32(a, b); }
INLINE vec shift_left(vec a, vec n) { return _mm256_sllv_epi32(a, n); }
INLINE vec shift_right(vec a, vec n) { return _mm256_srav_epi32(a, n); }
INLINE vec smaller(vec a, vec b) { return _mm256_min_epi32(a, b); }
INLINE vec larger(vec a, vec b) { return _mm256_max_epi32(a, b); }
INLINE vec replace_negative(vec a, vec b)
{
    return _mm256_blendv_epi8(a, b, _mm256_srai_epi32(a, 31));
}

INLINE vec both(vec a, vec b) { return _mm256_and_si256(a, b); }
INLINE vec either(vec a, vec b, vec c) { return _mm256_or_si256(a, _mm256_or_si256(b, c)); }
INLINE vec add_bits_above(vec a, vec b, vec mask)
{
    return _mm256_or_si256(a, _mm256_andnot_si256(mask, b));
}
INLINE int is_zero(vec a) { return _mm256_testz_si256(a, a); }

INLINE vec flip_signs(vec a) { return _mm256_xor_si256(a, _mm256_set1_epi8(-128)); }
INLINE vec add_halves(vec a, vec b) { return _mm256_add_epi16(a, b); }
INLINE vec multiply_bytes(vec x, vec w) { return _mm256_maddubs_epi16(x, w); }
INLINE vec multiply_words(vec x, vec w) { return _mm256_madd_epi16(x, w); }
#define DOT_BYTES _mm256_dpbusd_avx_epi32
#define DOT_WORDS _mm256_dpwssd_avx_epi32
#define ENCODING "%{vex%} "
#define REGISTER "x" /* that encoding reaches only 16, also where -march offers 32 */

#include "x86.h"

INLINE vec pair_words(vec a, vec b)
{
    return _mm256_blend_epi16(a, _mm256_slli_epi32(b, 16), 0xAA);
}

INLINE vec interleave(const char *a, const char *b, const char *c)
{
    /* Each half keeps its own four pairs, and takes four bytes of `c` in place of the others. */
    const vec order = _mm256_setr_epi8(0, 1, 8, 0, 2, 3, 9, 0, 4, 5, 10, 0, 6, 7, 11, 0,
                                       8, 9, 4, 0, 10, 11, 5, 0, 12, 13, 6, 0, 14, 15, 7, 0);
    vec pairs = _mm256_unpacklo_epi8(splat_64(a), splat_64(b));
    return _mm256_shuffle_epi8(_mm256_blend_epi32(pairs, splat_64(c), 0x24), order);
}

INLINE void store_words(char *p, vec a)
{
    __m128i words = _mm_packs_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256(a, 1));
    _mm_storeu_si128((__m128i *)p, words);
}

INLINE vec pack(vec a, vec b, vec c, vec d)
{
    return _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
}

INLINE void store_halves(char *p, ptrdiff_t pitch, __m128i a)
{
    _mm_storel_epi64((__m128i *)p, a);
    _mm_storeh_pi((__m64 *)(p + pitch), _mm_castsi128_ps(a));
}

INLINE void store_bytes(char *p, ptrdiff_t pitch, const vec pixels[4], vec low, vec high)
{
    vec r = pack(pixels[0], pixels[1], pixels[2], pixels[3]);
    r = _mm256_max_epi8(r, pack(low, low, low, low));
    r = _mm256_min_epi8(r, pack(high, high, high, high));
    r = _mm256_permutevar8x32_epi32(r, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    store_halves(p, pitch, _mm256_castsi256_si128(r));
    store_halves(p + 2 * pitch, pitch, _mm256_extracti128_si256(r, 1));
}

#define SPANS_VECTORS /* these make whole vectors of bytes; see finish.h and depthwise.h */

INLINE vec as_bytes(vec a, vec b, vec c, vec d)
{
    const vec order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    return _mm256_permutevar8x32_epi32(pack(a, b, c, d), order);
}

INLINE vec limit_bytes(vec a, vec low, vec high)
{
    return _mm256_min_epi8(_mm256_max_epi8(a, low), high);
}

INLINE void store_apart(char *first, char *second, vec a)
{
    _mm_storeu_si128((__m128i *)first, _mm256_castsi256_si128(a));
    _mm_storeu_si128((__m128i *)second, _mm256_extracti128_si256(a, 1));
}

/* `interleave` for four vectors of channels. */
INLINE void interleave_four(const char *a, const char *b, const char *c, vec four[4])
{
    const vec order = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
    const vec x = _mm256_permutevar8x32_epi32(load(a), order);
    const vec y = _mm256_permutevar8x32_epi32(load(b), order);
    const vec z = _mm256_permutevar8x32_epi32(load(c), order);
    const vec low = _mm256_unpacklo_epi8(x, y), high = _mm256_unpackhi_epi8(x, y);
    const vec low_z = _mm256_unpacklo_epi8(z, z), high_z = _mm256_unpackhi_epi8(z, z);
    four[0] = _mm256_unpacklo_epi16(low, low_z);
    four[1] = _mm256_unpackhi_epi16(low, low_z);
    four[2] = _mm256_unpacklo_epi16(high, high_z);
    four[3] = _mm256_unpackhi_epi16(high, high_z);
}

#define ROUNDS_FLOATS
INLINE vec round_floats(const float *x, float factor)
{
    return _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(x), _mm256_set1_ps(factor)));
}
INLINE int has_lowest(vec a) { return !is_zero(_mm256_cmpeq_epi32(a, splat(INT32_MIN))); }

#include "kernels.h"
