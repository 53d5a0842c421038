/* Kernels in plain C: those that need 64 bits, and quantisation, which compilers vectorise. */

INLINE int64_t round_shift(int64_t x, int64_t shift)
{
    if (shift <= 0)
        return (int64_t)((uint64_t)x << -shift);
    return (x + ((int64_t)1 << (shift - 1))) >> shift;
}

/* The sum of an int16 tensor's pixels. The int64 table holds shift, factor, shift. */
KERNEL void global_total(const km_step *step, char *const *memory, int64_t vector, vec *tile)
{
    const km_tensor *in = &step->source;
    const char *source = tile_address(in, memory, 0, vector);
    const int64_t *table = (const int64_t *)memory[step->table] + vector * 3 * LANES;
    const int64_t pixels = in->rows * in->columns;
    int64_t totals[LANES] = {0};
    int32_t lanes[LANES];
    for (int64_t first = 0; first < pixels; first += 65536) {
        vec sum = splat(0);
        for (int64_t i = first; i < MIN(first + 65536, pixels); i++)
            sum = add(sum, load_words(source + i * in->pixel_pitch));
        memcpy(lanes, &sum, sizeof lanes);
        for (int lane = 0; lane < LANES; lane++)
            totals[lane] += lanes[lane];
    }
    for (int lane = 0; lane < LANES; lane++) {
        const uint64_t total = (uint64_t)round_shift(totals[lane], table[lane]);
        const int64_t product = (int64_t)(total * (uint64_t)table[LANES + lane]);
        const int64_t scaled = round_shift(product, table[2 * LANES + lane]);
        lanes[lane] = (int32_t)limit_wide(scaled, INT16_MIN, INT16_MAX);
    }
    tile[0] = load(lanes);
}

INLINE int64_t wide_block(const filter *f, const char *window, int lane)
{
    int64_t sum = 0;
    for (int64_t i = BLOCK_HEAD; i < f->program[BLOCK_END]; i++) {
        const int16_t *x = (const int16_t *)(window + f->program[i]);
        const int16_t *w = (const int16_t *)tap_weights(f, i) + 2 * lane;
        sum += x[0] * w[0] + x[1] * w[1];
    }
    return sum;
}

/* The narrowed total of a convolution or dense layer whose block sums may not fit into 32 bits.
 * Its table holds the shift and the highest total. */
KERNEL void wide_sums(const km_step *step, char *const *memory, const km_task *task, int64_t vector,
                      vec *tile)
{
    const int is_dense = step->kind == STEP_WIDE_DENSE;
    const char *windows[TILE_SIZE];
    find_windows(step, memory, task, windows);
    filter f = load_filter(step, memory, vector);
    for (int64_t part = 0; is_dense && part < task->first; part++)
        skip_block(&f);
    for (int64_t i = 0; i < task->count; i++) {
        int32_t totals[LANES] = {0};
        if (!is_dense)
            f = load_filter(step, memory, vector);
        do {
            for (int lane = 0; lane < LANES; lane++) {
                const int64_t sum = wide_block(&f, windows[i], lane);
                const int64_t total = totals[lane] + round_shift(sum, f.table[lane]);
                const int64_t highest = f.table[LANES + lane];
                totals[lane] = (int32_t)limit_wide(total, ~highest, highest);
            }
            skip_block(&f);
        } while (!is_dense && *f.program);
        tile[i] = load(totals);
    }
}

INLINE int32_t rounded(float v, int ties_away)
{
    v = v > -128.0f ? v : -128.0f;
    v = v < 127.0f ? v : 127.0f;
    /* The largest float below a half: a whole half would also carry that value up. */
    if (ties_away)
        return (int32_t)(v + (v < 0 ? -0.49999997f : 0.49999997f));
    /* At 1.5 * 2^23 a float's last bit is worth 1, so the addition rounds. */
    v += 12582912.0f;
    return read_int32(&v);
}

INLINE int quantize_run(const float *__restrict x, int8_t *__restrict q, int64_t count,
                        float factor, int ties_away)
{
    int32_t not_a_number = 0;
    for (int64_t i = 0; i < count; i++) {
        const float v = x[i] * factor;
        not_a_number |= v != v;
        q[i] = (int8_t)rounded(v, ties_away);
    }
    return not_a_number;
}

/* Returns whether a product was NaN. */
KERNEL int quantize(const float *x, int8_t *q, int64_t count, float factor, int ties_away)
{
    if (ties_away)
        return quantize_run(x, q, count, factor, 1);
    int64_t done = 0;
#ifdef ROUNDS_FLOATS
    for (; done + 4 * LANES <= count; done += 4 * LANES) {
        vec four[4];
        UNROLLED for (int n = 0; n < 4; n++)
            four[n] = round_floats(x + done + n * LANES, factor);
        UNROLLED for (int line = 0; line < 4 * VECTOR_BYTES; line += 64)
            PREFETCH((uintptr_t)(x + done) + 4096 + line);
        /* NaN and whatever is beyond int32 have become INT32_MIN. */
        const vec least = smaller(smaller(four[0], four[1]), smaller(four[2], four[3]));
        if (LIKELY(!has_lowest(least)))
            store_bytes((char *)q + done, LANES, four, splat(INT8_MIN), splat(INT8_MAX));
        else if (quantize_run(x + done, q + done, 4 * LANES, factor, 0))
            return 1;
    }
#endif
    return quantize_run(x + done, q + done, count - done, factor, 0);
}
