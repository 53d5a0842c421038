/* The kernels for AVX2. */
#include "plan.h"

#ifdef KM_X86
#define KERNELS km_avx2
#define NAME "avx2"
#define TARGET "avx2"
#define SATURATING_BYTES 1
#include "avx2.h"
#endif
