/* The kernels for AVX2 with VNNI, as on Intel's client processors since Alder Lake. */
#include "plan.h"

#ifdef KM_VNNI
#define KERNELS km_avxvnni
#define NAME "avxvnni"
#define TARGET "avx2,avxvnni"
#define SATURATING_BYTES 0
#include "avx2.h"
#endif
