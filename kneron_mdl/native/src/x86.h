/* The part of the vector layer that AVX2 and AVX-512 share.
 *
 * `multiply_bytes` takes `x` as unsigned, adds the products in pairs and saturates to int16. It is
 * exact for an `x` below 128; for more, weights.c has to prove it. */

INLINE vec widen_pairs(vec pairs) { return multiply_words(pairs, splat(0x10001)); }

INLINE vec accumulate(vec sum, vec more)
{
#if defined(__GNUC__) && !defined(__clang__)
    /* With the intrinsic, GCC copies every accumulator of a loop to another register and back. */
    __asm__("vpaddd %1, %0, %0" : "+v"(sum) : "v"(more));
    return sum;
#else
    return add(sum, more);
#endif
}

INLINE vec dot_words(vec sum, vec x, vec w) { return accumulate(sum, multiply_words(x, w)); }

INLINE vec dot_bytes(vec sum, vec x, vec w)
{
    return accumulate(sum, widen_pairs(multiply_bytes(x, w)));
}
