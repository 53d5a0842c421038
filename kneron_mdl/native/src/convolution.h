/* Convolutions, on an input that is already padded.
 *
 * The lanes are output channels. weights.c has turned each unit of one or two vectors into a
 * program of taps, in which nothing can saturate, so the loops here test nothing.
 *
 * The chips narrow a total after each block of taps: total = sat(total + rnd(sum, shift)). Here the
 * accumulator itself is the total, held as (total - lowest) << shift. A block's start adds the half
 * for rounding, which then only clears the low bits. The total has left its range exactly if it has
 * a bit above LIMIT, which is checked for a whole tile at once. The finish narrows the last block. */

enum { ROW_KEEP, ROW_LIMIT, ROW_LEFT, FILTER_ROWS };

typedef struct {
    const int32_t *program;
    const char *weights;
    const int32_t *table;
    int64_t width, weight_bytes, separate;
} filter;

INLINE filter load_filter(const km_step *step, char *const *memory, int64_t vector)
{
    const km_unit *unit = (const km_unit *)memory[step->units] + vector;
    filter f;
    f.program = (const int32_t *)memory[step->program] + unit->program;
    f.weights = memory[step->weights] + unit->weights;
    f.table = (const int32_t *)memory[step->table] + vector * FILTER_ROWS * LANES;
    f.width = unit->width;
    f.weight_bytes = unit->weight_bytes;
    f.separate = step->separate;
    return f;
}

INLINE vec filter_row(const int32_t *table, int row, int v)
{
    return load(table + (v * FILTER_ROWS + row) * LANES);
}

/* A tile is TILE_PIXELS pixels by `width` vectors, and lives in registers. */
typedef vec tile_sums[TILE_PIXELS][2];
#define EACH_VECTOR UNROLLED for (int v = 0; v < width; v++)
#define EACH_PIXEL UNROLLED for (int p = 0; p < TILE_PIXELS; p++)
#define EACH_SUM EACH_PIXEL EACH_VECTOR

#define OF_BYTES(form) ((form) == BYTES || (form) == OWN_BYTES)
#define IS_OWN(form) ((form) == DIAGONALS || (form) == OWN_BYTES)

INLINE vec tap_input(const char *p, int v, int form)
{
    if (form == OWN_BYTES)
        return load(p + v * VECTOR_BYTES);
    return form == DIAGONALS ? load_bytes(p + v * LANES) : splat(read_int32(p));
}

INLINE vec dot(vec sum, vec x, vec w, int form)
{
    return OF_BYTES(form) ? dot_bytes(sum, x, w) : dot_words(sum, x, w);
}

INLINE vec dot_twice(vec sum, vec x, vec w, vec y, const char *next, int form)
{
#if SATURATING_BYTES
    if (OF_BYTES(form)) /* two taps share the widening to 32 bits */
        return accumulate(sum,
                          widen_pairs(add_halves(multiply_bytes(x, w), multiply_stored(y, next))));
#endif
    return dot(dot(sum, x, w, form), y, load(next), form);
}

INLINE void add_taps(tile_sums sums, const char *const *pixel, const int32_t *offsets,
                     const char *weights, int count, int form, int width)
{
    const ptrdiff_t first = offsets[0], second = offsets[count - 1];
    vec w[2];
    EACH_VECTOR w[v] = load(weights + v * VECTOR_BYTES);
    EACH_PIXEL {
        vec x = tap_input(pixel[p] + first, 0, form), y = tap_input(pixel[p] + second, 0, form);
        EACH_VECTOR {
            if (IS_OWN(form)) {
                x = tap_input(pixel[p] + first, v, form);
                y = tap_input(pixel[p] + second, v, form);
            }
            const char *next = weights + (width + v) * VECTOR_BYTES;
            sums[p][v] = count == 2 ? dot_twice(sums[p][v], x, w[v], y, next, form)
                                    : dot(sums[p][v], x, w[v], form);
        }
    }
}

INLINE void add_four_taps(tile_sums sums, const char *const *pixel, const int32_t *offsets,
                          const char *weights, int form, int width)
{
#if SATURATING_BYTES
    vec first[2];
    EACH_VECTOR first[v] = load(weights + v * VECTOR_BYTES);
    EACH_PIXEL {
        vec halves[2];
        UNROLLED for (int n = 0; n < 4; n++) {
            vec x = tap_input(pixel[p] + offsets[n], 0, form);
            EACH_VECTOR {
                if (IS_OWN(form))
                    x = tap_input(pixel[p] + offsets[n], v, form);
                const char *w = weights + (n * width + v) * VECTOR_BYTES;
                halves[v] = n ? accumulate_halves(halves[v], multiply_stored(x, w))
                              : multiply_bytes(x, first[v]);
            }
        }
        EACH_VECTOR sums[p][v] = accumulate(sums[p][v], widen_pairs(halves[v]));
    }
#else
    (void)sums, (void)pixel, (void)offsets, (void)weights, (void)form, (void)width;
#endif
}

INLINE void narrow(tile_sums sums, const int32_t *table, int width)
{
    table = (const int32_t *)opaque((const char *)table);
    vec outside = splat(0);
    EACH_VECTOR {
        vec bits = sums[0][v];
        UNROLLED for (int p = 1; p < TILE_PIXELS; p += 2)
            bits = either(bits, sums[p][v], sums[MIN(p + 1, TILE_PIXELS - 1)][v]);
        outside = add_bits_above(outside, bits, filter_row(table, ROW_LIMIT, v));
    }
    if (RARELY(!is_zero(outside))) {
        EACH_SUM sums[p][v] = limit(sums[p][v], splat(0), filter_row(table, ROW_LIMIT, v));
    }
    EACH_SUM sums[p][v] = both(sums[p][v], filter_row(table, ROW_KEEP, v));
}

/* Where a finish is only a shift and a limit, a tile goes from its registers to the result. */
typedef struct {
    vec shift[2], low, high;
    char *result; /* NULL for any other finish */
    int64_t pitch;
} shortcut;

INLINE void store_sums(tile_sums sums, const shortcut *s, char *to, int width)
{
#ifdef SPANS_VECTORS
    const int64_t pitch = s->pitch;
    EACH_SUM sums[p][v] = shift_right(sums[p][v], s->shift[v]);
    UNROLLED for (int p = 0; p < TILE_PIXELS && width == 2; p += 2, to += 2 * pitch) {
        const int next = MIN(p + 1, TILE_PIXELS - 1);
        const vec bytes = as_bytes(sums[p][0], sums[p][1], sums[next][0], sums[next][1]);
        store_apart(to, to + (next - p) * pitch, limit_bytes(bytes, s->low, s->high));
    }
#else
    (void)sums, (void)s, (void)to, (void)width;
#endif
}

INLINE void find_shortcut(const km_step *step, char *const *memory, const km_task *task,
                          int64_t vector, int64_t width, shortcut *s)
{
    s->result = NULL;
#ifdef SPANS_VECTORS
    const km_op *op = (const km_op *)memory[step->ops];
    if (step->op_count > 1 || op->terms > SHIFTS || step->result.element_bytes > 1 || width < 2 ||
        task->count < TILE_PIXELS)
        return;
    const joint_stage j = load_joint_stage(op, memory, vector, 2);
    *s = (shortcut){{j.each[0].shift, j.each[1].shift}, j.low, j.high,
                    tile_address(&step->result, memory, task->first, vector),
                    step->result.pixel_pitch};
#else
    (void)step, (void)memory, (void)task, (void)vector, (void)width;
#endif
}

/* With `separate`, each block is summed apart from the total, to shift it left.
 * `ahead` moves through the weights that come next, so that they are in the cache in time. */
INLINE void sum_tile(const filter *f, const char *const *windows, vec *tiles, const shortcut *s,
                     int64_t first, uintptr_t ahead, int64_t pace, int form, int width)
{
    const int64_t separate = f->separate;
    const int32_t *program = f->program;
    const char *pixel[TILE_PIXELS], *weights = opaque(f->weights);
    tile_sums sums;
    EACH_PIXEL pixel[p] = opaque(windows[p]);
    EACH_SUM sums[p][v] = load(weights + v * VECTOR_BYTES);
    if (RARELY(separate)) {
        EACH_SUM tiles[v * TILE_SIZE + p] = splat(0);
    }
    for (;;) {
        const int32_t *fours_end = program + program[FOURS_END];
        const int32_t *pairs_end = program + program[PAIRS_END];
        const int32_t *end = program + program[BLOCK_END];
        weights += width * VECTOR_BYTES;
        for (program += BLOCK_HEAD; SATURATING_BYTES && OF_BYTES(form) && program < fours_end;) {
            PREFETCH(ahead);
            add_four_taps(sums, pixel, program, weights, form, width);
            ahead = (uintptr_t)opaque((const char *)(ahead + 2 * pace));
            weights = opaque(weights + 4 * width * VECTOR_BYTES);
            program = (const int32_t *)opaque((const char *)(program + 4));
        }
        for (; program < pairs_end; program += 2) {
            PREFETCH(ahead);
            if (SATURATING_BYTES || LANES != 8) {
                add_taps(sums, pixel, program, weights, 2, form, width);
            } else { /* with too few registers for the weights of two */
                add_taps(sums, pixel, program, weights, 1, form, width);
                add_taps(sums, pixel, program + 1, weights + width * VECTOR_BYTES, 1, form, width);
            }
            ahead = (uintptr_t)opaque((const char *)(ahead + pace));
            weights = opaque(weights + 2 * width * VECTOR_BYTES);
        }
        for (program = pairs_end; program < end; program++) {
            add_taps(sums, pixel, program, weights, 1, form, width);
            weights = opaque(weights + width * VECTOR_BYTES);
        }
        program = end;
        if (RARELY(separate)) {
            tiles = (vec *)opaque((const char *)tiles);
            const int32_t *table = (const int32_t *)opaque((const char *)f->table);
            EACH_SUM sums[p][v] = shift_left(sums[p][v], filter_row(table, ROW_LEFT, v));
            EACH_SUM sums[p][v] = add(sums[p][v], tiles[v * TILE_SIZE + p]);
        }
        if (!*program)
            break;
        narrow(sums, f->table, width);
        if (RARELY(separate)) {
            EACH_SUM tiles[v * TILE_SIZE + p] = sums[p][v];
            EACH_SUM sums[p][v] = load(weights + v * VECTOR_BYTES);
        } else {
            EACH_SUM sums[p][v] = accumulate(sums[p][v], load(weights + v * VECTOR_BYTES));
        }
    }
    s = (const shortcut *)opaque((const char *)s);
    if (width == 2 && s->result) {
        store_sums(sums, s, s->result + first * s->pitch, width);
    } else {
        EACH_SUM tiles[v * TILE_SIZE + p] = sums[p][v];
    }
}

INLINE void sum_tiles(const filter f, const char *const *windows, int64_t count, vec *tiles,
                      const shortcut *s, int form, int width)
{
    const uint32_t tile_count = (uint32_t)(count + TILE_PIXELS - 1) / TILE_PIXELS;
    const int64_t pace = MIN(2 * width * VECTOR_BYTES / tile_count + 1, 64);
    const uintptr_t share = (uint32_t)f.weight_bytes / tile_count;
    uintptr_t ahead = (uintptr_t)f.weights + (uintptr_t)f.weight_bytes;
    const int64_t last = MAX(count - TILE_PIXELS, 0); /* that tile may overlap the one before */
    for (int64_t next = 0; next < count; next += TILE_PIXELS, ahead += share) {
        const int64_t i = MIN(next, last);
        sum_tile(&f, windows + i, tiles + i, s, i, ahead, pace, form, width);
    }
}

typedef void tile_kernel(const filter *, const char *const *, int64_t, vec *, const shortcut *);

#define TILE_KERNEL(form, width)                                                               \
    KERNEL void sum_##form##_##width(const filter *f, const char *const *windows, int64_t count, \
                                     vec *tiles, const shortcut *s)                            \
    {                                                                                          \
        sum_tiles(*f, windows, count, tiles, s, form, width);                                  \
    }
#define TILE_KERNELS(form) TILE_KERNEL(form, 1) TILE_KERNEL(form, 2)

TILE_KERNELS(BYTES)
TILE_KERNELS(WORDS)
TILE_KERNELS(DIAGONALS)
TILE_KERNELS(OWN_BYTES)
static tile_kernel *const tile_kernels[4][2] = {
    {sum_BYTES_1, sum_BYTES_2}, {sum_WORDS_1, sum_WORDS_2}, {sum_DIAGONALS_1, sum_DIAGONALS_2},
    {sum_OWN_BYTES_1, sum_OWN_BYTES_2}};

/* The first byte of each pixel's window. The last is repeated, to fill a tile. */
INLINE void find_windows(const km_step *step, char *const *memory, const km_task *task,
                         const char **windows)
{
    const char *source = first_byte(&step->source, memory);
    const int64_t down = step->row_stride * step->source.row_pitch;
    const int64_t across = step->column_stride * step->source.pixel_pitch;
    const int64_t columns = step->result.columns, count = task->count;
    int64_t y = task->row, x = task->first - y * columns;
    for (int64_t i = 0; i < count; y++, x = 0) {
        const char *window = source + y * down + x * across;
        for (const int64_t end = MIN(i + columns - x, count); i < end; window += across)
            windows[i++] = window;
    }
    EACH_PIXEL windows[count + p] = windows[count - 1];
}

/* A unit belongs to the task that has its first vector. */
KERNEL void convolve(const km_step *step, char *const *memory, const km_task *task)
{
    vec tiles[2 * TILE_SIZE];
    const char *windows[TILE_SIZE];
    find_windows(step, memory, task, windows);
    for (int64_t vector = task->vector; vector < task->vectors; vector++) {
        const filter f = load_filter(step, memory, vector);
        if (!f.width)
            continue;
        shortcut s;
        find_shortcut(step, memory, task, vector, f.width, &s);
        tile_kernels[step->form][f.width - 1](&f, windows, task->count, tiles, &s);
        if (!s.result)
            finish(step, memory, task, vector, tiles, f.width);
    }
}
