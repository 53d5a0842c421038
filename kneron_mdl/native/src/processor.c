/* Which instruction sets this processor and its operating system can run. */
#include "plan.h"

extern const km_kernels km_avx512vnni, km_avx512, km_avxvnni, km_avx2, km_neon, km_portable;

#ifdef KM_X86
#ifdef _MSC_VER
#include <intrin.h>
static void identify(unsigned leaf, unsigned part, unsigned r[4])
{
    __cpuidex((int *)r, (int)leaf, (int)part);
}
static unsigned saved_registers(void) { return (unsigned)_xgetbv(0); }
#else
#include <cpuid.h>
static void identify(unsigned leaf, unsigned part, unsigned r[4])
{
    __cpuid_count(leaf, part, r[0], r[1], r[2], r[3]);
}
static unsigned saved_registers(void)
{
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}
#endif

enum { XSAVE_AND_AVX = 3 << 27, YMM_STATE = 0x06, ZMM_STATE = 0xE6 };
enum { AVX2 = 1 << 5, AVX512F = 1 << 16, AVX512BW = 1 << 30 };
enum { AVX512_VNNI = 1 << 11, AVX_VNNI = 1 << 4 };

static int supports(unsigned state, unsigned features)
{
    unsigned r[4];
    identify(0, 0, r);
    if (r[0] < 7)
        return 0;
    identify(1, 0, r);
    if ((r[2] & XSAVE_AND_AVX) != XSAVE_AND_AVX || (saved_registers() & state) != state)
        return 0;
    identify(7, 0, r);
    return (r[1] & features) == features;
}

#ifdef KM_VNNI
/* For a processor that has AVX2. */
static int has_vnni(int wide)
{
    unsigned r[4];
    identify(7, 0, r);
    if (wide || r[0] < 1)
        return wide && r[2] & AVX512_VNNI;
    identify(7, 1, r);
    return (r[0] & AVX_VNNI) != 0;
}
#endif
#endif

KM_EXPORT int km_interface(void) { return KM_INTERFACE; }

KM_EXPORT const km_kernels *km_instruction_set(int index)
{
    const km_kernels *usable[5];
    int count = 0;
#ifdef KM_X86
    const int wide = supports(ZMM_STATE, AVX2 | AVX512F | AVX512BW);
    const int narrow = supports(YMM_STATE, AVX2);
#ifdef KM_VNNI
    if (wide && has_vnni(1))
        usable[count++] = &km_avx512vnni;
#endif
    if (wide)
        usable[count++] = &km_avx512;
#ifdef KM_VNNI
    if (narrow && has_vnni(0))
        usable[count++] = &km_avxvnni;
#endif
    if (narrow)
        usable[count++] = &km_avx2;
#endif
#ifdef KM_NEON
    usable[count++] = &km_neon;
#endif
    usable[count++] = &km_portable;
    return index >= 0 && index < count ? usable[index] : NULL;
}
