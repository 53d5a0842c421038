/* 3x3 depthwise convolutions of int8 with a column stride of 1 or 2, padding included.
 *
 * A lane holds one channel of a window's column, so a column takes one byte product and is shared
 * by neighbouring windows. Where byte products are unsigned, a signed input is raised by 128 and
 * meets each weight in two halves (six taps), which cannot saturate; the sums start below 0
 * by the excess. */

#define ROWS_AHEAD 2

typedef struct {
    const char *row[3];
    int64_t pitch, columns;
    uintptr_t ahead; /* a row that a later task needs */
} window_rows;

INLINE vec raised(vec column, int halves)
{
#if UNSIGNED_BYTES
    if (halves)
        return flip_signs(column);
#endif
    (void)halves;
    return column;
}

INLINE vec inner_column(const window_rows *in, int64_t x, int halves)
{
    const int64_t at = x * in->pitch;
    return raised(interleave(in->row[0] + at, in->row[1] + at, in->row[2] + at), halves);
}

INLINE vec any_column(const window_rows *in, int64_t x, int halves)
{
    return (uint64_t)x < (uint64_t)in->columns ? inner_column(in, x, halves)
                                               : raised(splat(0), halves);
}

INLINE vec add_column(vec sum, vec column, vec w)
{
#if UNSIGNED_BYTES
    return add(sum, widen_pairs(multiply_bytes(column, w)));
#else
    return dot_bytes(sum, column, w);
#endif
}

INLINE vec window_sum(vec a, vec b, vec c, const vec *w, int halves)
{
    vec sum = w[6];
    UNROLLED for (int i = 0; i <= 3 * halves; i += 3)
        sum = add_column(add_column(add_column(sum, a, w[i]), b, w[i + 1]), c, w[i + 2]);
    return sum;
}

/* `count` windows side by side, the first of which starts at column `x`. */
INLINE void sum_row(const window_rows *in, int64_t x, int64_t count, const vec *w, vec *tile,
                    int stride, int halves)
{
    const vec *end = tile + count;
    vec a = any_column(in, x, halves), b = stride == 1 ? any_column(in, x + 1, halves) : a;
    while (tile < end) {
        /* Two windows at a time away from the edges. */
        for (; x >= -1 && x + stride + 2 < in->columns && tile + 1 < end; x += 2 * stride) {
            PREFETCH(in->ahead + (uintptr_t)(x * in->pitch));
            if (stride == 2)
                b = inner_column(in, x + 1, halves);
            const vec c = inner_column(in, x + 2, halves), d = inner_column(in, x + 3, halves);
            *tile++ = window_sum(a, b, c, w, halves);
            a = stride == 2 ? inner_column(in, x + 4, halves) : c;
            *tile++ = stride == 2 ? window_sum(c, d, a, w, halves) : window_sum(b, c, d, w, halves);
            b = d;
        }
        if (tile == end)
            break;
        if (stride == 2)
            b = any_column(in, x + 1, halves);
        const vec c = any_column(in, x + 2, halves);
        *tile++ = window_sum(a, b, c, w, halves);
        a = stride == 2 ? c : b;
        b = c;
        x += stride;
    }
}

INLINE void sum_rows(const km_step *step, char *const *memory, const km_task *task, int64_t vector,
                     vec *tile, int stride, int halves)
{
    const char *source = first_byte(&step->source, memory) + vector * LANES;
    const char *zero_row = memory[step->table];
    const int64_t columns = step->result.columns;
    window_rows in = {{0}, step->source.pixel_pitch, step->source.columns, 0};
    vec w[7]; /* the taps, and what each sum starts from */
    w[6] = load(memory[step->block_starts] + vector * VECTOR_BYTES);
    UNROLLED for (int i = 0; i < 3 + 3 * halves; i++)
        w[i] = load(memory[step->weights] + (vector * step->taps + i) * VECTOR_BYTES);

    int64_t y = task->row, x = task->first - y * columns;
    for (int64_t left = task->count; left; y++, x = 0) {
        const int64_t count = MIN(left, columns - x);
        UNROLLED for (int i = 0; i < 3; i++) {
            const int64_t row = y * step->row_stride - step->top + i;
            const int inside = (uint64_t)row < (uint64_t)step->source.rows;
            in.row[i] = inside ? source + row * step->source.row_pitch : zero_row;
        }
        /* The vectors that share a cache line fetch different rows and columns. */
        const int64_t later = (y + ROWS_AHEAD) * step->row_stride - step->top + 2;
        const int64_t ahead = (later - vector % stride) * step->source.row_pitch;
        in.ahead = (uintptr_t)source + (uintptr_t)(ahead + (vector & 2) * in.pitch);
        sum_row(&in, x * stride - step->left, count, w, tile, stride, halves);
        tile += count;
        left -= count;
    }
}

KERNEL void depthwise(const km_step *step, char *const *memory, const km_task *task, int64_t vector,
                      vec *tile)
{
    if (UNSIGNED_BYTES && step->taps == 6) {
        if (step->column_stride == 1)
            sum_rows(step, memory, task, vector, tile, 1, 1);
        else
            sum_rows(step, memory, task, vector, tile, 2, 1);
    } else if (step->column_stride == 1) {
        sum_rows(step, memory, task, vector, tile, 1, 0);
    } else {
        sum_rows(step, memory, task, vector, tile, 2, 0);
    }
}
