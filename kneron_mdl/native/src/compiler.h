/* Spelling that differs between compilers. Define TARGET first, to name an instruction set. */
#if defined(__GNUC__) || defined(__clang__)
#if defined(TARGET) && !defined(KM_SIMDE)
#define TARGETED __attribute__((target(TARGET)))
#else
#define TARGETED
#endif
#define INLINE static inline __attribute__((always_inline)) TARGETED
#define KERNEL static __attribute__((noinline)) TARGETED
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define PREFETCH(address) __builtin_prefetch((const void *)(address), 0, 2)
#define PREFETCH_NEAR(address) __builtin_prefetch((const void *)(address), 0, 3)
#else
#define INLINE static __forceinline
#define KERNEL static __declspec(noinline)
#define LIKELY(condition) (condition)
#define PREFETCH(address) ((void)(address))
#define PREFETCH_NEAR PREFETCH
#endif

#define RARELY(condition) !LIKELY(!(condition))

/* ROLLED keeps GCC from unrolling a short loop before it has had the chance to vectorise it. */
#if defined(KM_ROLLED) /* for builds with sanitisers, which unrolling makes very slow */
#define UNROLLED
#define IN_FOURS
#define ROLLED
#elif defined(__clang__)
#define UNROLLED _Pragma("unroll")
#define IN_FOURS _Pragma("unroll 4")
#define ROLLED
#elif defined(__GNUC__)
#define UNROLLED _Pragma("GCC unroll 16")
#define IN_FOURS _Pragma("GCC unroll 4")
#define ROLLED _Pragma("GCC unroll 1")
#else
#define UNROLLED
#define IN_FOURS
#define ROLLED
#endif

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* Hides where an address comes from, so that GCC neither computes it again at each use nor moves
 * loads from it out of a loop that has no registers to spare. */
INLINE const char *opaque(const char *address)
{
#if defined(__GNUC__) || defined(__clang__)
    __asm__ volatile("" : "+r"(address));
#endif
    return address;
}

INLINE int32_t read_int32(const void *address)
{
    int32_t value;
    memcpy(&value, address, sizeof value);
    return value;
}
