/* Put before each source, this gives the x86 kernels intrinsics in plain C, from SIMDe. */
#define KM_SIMDE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#ifndef _mm256_dpbusd_avx_epi32 /* the same instructions in another encoding */
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#endif

/* What SIMDe 0.7.4 lacks or misnames, from its own 256-bit operations. */
#define LOW(a) simde_mm512_castsi512_si256(a)
#define HIGH(a) simde_mm512_extracti64x4_epi64(a, 1)
#define JOINED(low, high) simde_mm512_inserti64x4(simde_mm512_castsi256_si512(low), high, 1)
#define BY_HALVES(operation, a, b) JOINED(operation(LOW(a), LOW(b)), operation(HIGH(a), HIGH(b)))

#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#ifndef _mm512_cvtepi8_epi32
#define _mm512_cvtepi8_epi32(a) \
    JOINED(_mm256_cvtepi8_epi32(a), _mm256_cvtepi8_epi32(_mm_srli_si128(a, 8)))
#endif
#ifndef _mm512_cvtepi16_epi32
#define _mm512_cvtepi16_epi32(a)                                \
    JOINED(_mm256_cvtepi16_epi32(_mm256_castsi256_si128(a)), \
           _mm256_cvtepi16_epi32(_mm256_extracti128_si256(a, 1)))
#endif
#ifndef _mm512_srav_epi32
#define _mm512_srav_epi32(a, n) BY_HALVES(_mm256_srav_epi32, a, n)
#endif
#ifndef _mm512_cmplt_epi32_mask
#define _mm512_cmplt_epi32_mask(a, b) _mm512_cmpgt_epi32_mask(b, a)
#endif
#ifndef _mm512_cvtepi32_epi16 /* the kernels have limited these values before */
#define _mm512_cvtepi32_epi16 _mm512_cvtsepi32_epi16
#endif
#ifndef _mm512_cvtps_epi32
#define _mm512_cvtps_epi32(a)                                            \
    JOINED(_mm256_cvtps_epi32(_mm256_castsi256_ps(LOW(_mm512_castps_si512(a)))), \
           _mm256_cvtps_epi32(_mm256_castsi256_ps(HIGH(_mm512_castps_si512(a)))))
#endif
