/* The vector layer on AVX-512BW. portable.c says what each operation means. */
#ifndef KM_SIMDE /* a test build, which brings intrinsics in plain C */
#include <immintrin.h>
#endif

#include "compiler.h"

#define LANES 16
#define TILE_PIXELS 7

typedef __m512i vec;

INLINE __m128i load_128(const char *p) { return _mm_loadu_si128((const __m128i *)p); }
INLINE void store_128(char *p, __m128i a) { _mm_storeu_si128((__m128i *)p, a); }
INLINE vec splat_128(const char *p) { return _mm512_broadcast_i32x4(load_128(p)); }

INLINE vec splat(int32_t x) { return _mm512_set1_epi32(x); }
INLINE vec load(const void *p) { return _mm512_loadu_si512(p); }
INLINE vec load_bytes(const char *p) { return _mm512_cvtepi8_epi32(load_128(p)); }
INLINE vec load_words(const char *p)
{
    return _mm512_cvtepi16_epi32(_mm256_loadu_si256((const __m256i *)p));
}
INLINE vec add(vec a, vec b) { return _mm512_add_epi32(a, b); }
INLINE vec multiply(vec a, vec b) { return _mm512_mullo_epi32(a, b); }
INLINE vec shift_left(vec a, vec n) { return _mm512_sllv_epi32(a, n); }
INLINE vec shift_right(vec a, vec n) { return _mm512_srav_epi32(a, n); }
INLINE vec smaller(vec a, vec b) { return _mm512_min_epi32(a, b); }
INLINE vec larger(vec a, vec b) { return _mm512_max_epi32(a, b); }
INLINE vec replace_negative(vec a, vec b)
{
    return _mm512_mask_mov_epi32(a, _mm512_cmplt_epi32_mask(a, splat(0)), b);
}

INLINE vec both(vec a, vec b) { return _mm512_and_si512(a, b); }
INLINE vec either(vec a, vec b, vec c) { return _mm512_ternarylogic_epi32(a, b, c, 0xFE); }
INLINE vec add_bits_above(vec a, vec b, vec mask)
{
    return _mm512_ternarylogic_epi32(a, b, mask, 0xF4);
}
INLINE int is_zero(vec a) { return !_mm512_test_epi32_mask(a, a); }

INLINE vec flip_signs(vec a) { return _mm512_xor_si512(a, _mm512_set1_epi8(-128)); }
INLINE vec add_halves(vec a, vec b) { return _mm512_add_epi16(a, b); }
INLINE vec multiply_bytes(vec x, vec w) { return _mm512_maddubs_epi16(x, w); }
INLINE vec multiply_words(vec x, vec w) { return _mm512_madd_epi16(x, w); }
#define DOT_BYTES _mm512_dpbusd_epi32
#define DOT_WORDS _mm512_dpwssd_epi32
#define ENCODING ""
#define REGISTER "v"

#include "x86.h"

INLINE vec pair_words(vec a, vec b)
{
    return _mm512_mask_blend_epi16(0xAAAAAAAA, a, _mm512_slli_epi32(b, 16));
}

INLINE vec interleave(const char *a, const char *b, const char *c)
{
    const vec channels = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    const vec spread = multiply(channels, splat(0x01010101));
    vec r = _mm512_shuffle_epi8(splat_128(a), spread);
    r = _mm512_mask_shuffle_epi8(r, 0x2222222222222222, splat_128(b), spread);
    return _mm512_mask_shuffle_epi8(r, 0x4444444444444444, splat_128(c), spread);
}

INLINE void store_words(char *p, vec a)
{
    _mm256_storeu_si256((__m256i *)p, _mm512_cvtepi32_epi16(a));
}

INLINE vec pack(vec a, vec b, vec c, vec d)
{
    return _mm512_packs_epi16(_mm512_packs_epi32(a, b), _mm512_packs_epi32(c, d));
}

INLINE void store_bytes(char *p, ptrdiff_t pitch, const vec pixels[4], vec low, vec high)
{
    const vec order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    vec r = pack(pixels[0], pixels[1], pixels[2], pixels[3]);
    r = _mm512_max_epi8(r, pack(low, low, low, low));
    r = _mm512_min_epi8(r, pack(high, high, high, high));
    r = _mm512_permutexvar_epi32(order, r);
    store_128(p, _mm512_castsi512_si128(r));
    store_128(p + pitch, _mm512_extracti32x4_epi32(r, 1));
    store_128(p + 2 * pitch, _mm512_extracti32x4_epi32(r, 2));
    store_128(p + 3 * pitch, _mm512_extracti32x4_epi32(r, 3));
}

#define SPANS_VECTORS /* these make whole vectors of bytes; see finish.h and depthwise.h */

INLINE vec as_bytes(vec a, vec b, vec c, vec d)
{
    const vec order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    return _mm512_permutexvar_epi32(order, pack(a, b, c, d));
}

INLINE vec limit_bytes(vec a, vec low, vec high)
{
    return _mm512_min_epi8(_mm512_max_epi8(a, low), high);
}

INLINE void store_apart(char *first, char *second, vec a)
{
    _mm256_storeu_si256((__m256i *)first, _mm512_castsi512_si256(a));
    _mm256_storeu_si256((__m256i *)second, _mm512_extracti64x4_epi64(a, 1));
}

/* `interleave` for four vectors of channels. */
INLINE void interleave_four(const char *a, const char *b, const char *c, vec four[4])
{
    const vec order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    const vec x = _mm512_permutexvar_epi32(order, load(a));
    const vec y = _mm512_permutexvar_epi32(order, load(b));
    const vec z = _mm512_permutexvar_epi32(order, load(c));
    const vec low = _mm512_unpacklo_epi8(x, y), high = _mm512_unpackhi_epi8(x, y);
    const vec low_z = _mm512_unpacklo_epi8(z, z), high_z = _mm512_unpackhi_epi8(z, z);
    four[0] = _mm512_unpacklo_epi16(low, low_z);
    four[1] = _mm512_unpackhi_epi16(low, low_z);
    four[2] = _mm512_unpacklo_epi16(high, high_z);
    four[3] = _mm512_unpackhi_epi16(high, high_z);
}

#define ROUNDS_FLOATS
INLINE vec round_floats(const float *x, float factor)
{
    return _mm512_cvtps_epi32(_mm512_mul_ps(_mm512_loadu_ps(x), _mm512_set1_ps(factor)));
}
INLINE int has_lowest(vec a) { return _mm512_cmpeq_epi32_mask(a, splat(INT32_MIN)) != 0; }

#include "kernels.h"
