/* The kernels for AVX-512 with VNNI, as on Xeons since Cascade Lake and on Zen 4. */
#include "plan.h"

#ifdef KM_VNNI
#define KERNELS km_avx512vnni
#define NAME "avx512vnni"
#define TARGET "avx2,avx512f,avx512bw,avx512vnni"
#define SATURATING_BYTES 0
#include "avx512.h"
#endif
