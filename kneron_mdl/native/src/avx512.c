/* The kernels for AVX-512BW. */
#include "plan.h"

#ifdef KM_X86
#define KERNELS km_avx512
#define NAME "avx512"
#define TARGET "avx2,avx512f,avx512bw"
#define SATURATING_BYTES 1
#include "avx512.h"
#endif
