/* The part of the vector layer that AVX2 and AVX-512 share. Byte products take `x` as unsigned.
 *
 * `multiply_bytes` adds the products in pairs and saturates to int16. It is exact for an `x` below
 * 128; for more, weights.c has to prove it. VNNI adds all four products in 32 bits. */

#define UNSIGNED_BYTES 1

/* GCC needs these spelled out: it copies every accumulator of a loop to another register and back,
 * and keeps weights in registers at the price of accumulators. */
#if defined(__GNUC__) && !defined(__clang__) && !defined(KM_SIMDE)
#define SPELLED_OUT 1
#else
#define SPELLED_OUT 0
#endif

#define HAS_ACCUMULATE
INLINE vec accumulate(vec sum, vec more)
{
#if SPELLED_OUT
    __asm__("vpaddd %1, %0, %0" : "+v"(sum) : "v"(more));
    return sum;
#else
    return add(sum, more);
#endif
}

#if SATURATING_BYTES
INLINE vec widen_pairs(vec pairs) { return multiply_words(pairs, splat(0x10001)); }

/* In the order given, which needs fewer registers than a tree. */
INLINE vec accumulate_halves(vec sum, vec more)
{
#if SPELLED_OUT
    __asm__ volatile("vpaddw %1, %0, %0" : "+v"(sum) : "v"(more));
    return sum;
#else
    return add_halves(sum, more);
#endif
}

INLINE vec multiply_stored(vec x, const char *w)
{
#if SPELLED_OUT && LANES == 8
    vec products;
    __asm__("vpmaddubsw %2, %1, %0" : "=v"(products) : "v"(x), "m"(*(const vec *)w));
    return products;
#else
    return multiply_bytes(x, load(w));
#endif
}

INLINE vec dot_words(vec sum, vec x, vec w) { return accumulate(sum, multiply_words(x, w)); }

INLINE vec dot_bytes(vec sum, vec x, vec w)
{
    return accumulate(sum, widen_pairs(multiply_bytes(x, w)));
}
#elif SPELLED_OUT
INLINE vec dot_words(vec sum, vec x, vec w)
{
    __asm__(ENCODING "vpdpwssd %2, %1, %0" : "+" REGISTER(sum) : REGISTER(x), REGISTER(w));
    return sum;
}

INLINE vec dot_bytes(vec sum, vec x, vec w)
{
    __asm__(ENCODING "vpdpbusd %2, %1, %0" : "+" REGISTER(sum) : REGISTER(x), REGISTER(w));
    return sum;
}
#else
INLINE vec dot_words(vec sum, vec x, vec w) { return DOT_WORDS(sum, x, w); }
INLINE vec dot_bytes(vec sum, vec x, vec w) { return DOT_BYTES(sum, x, w); }
#endif
