/* 3x3 depthwise convolutions of int8 with a column stride of 1 or 2, padding included.
 *
 * A lane holds one channel of a window's column, so a column takes one byte product and is shared
 * by neighbouring windows. Where byte products are unsigned, a signed input is raised by 128, and the
 * sums start below 0 by the excess. Where they could then saturate, a column is two products of
 * int16 instead. */

#define ROWS_AHEAD 2

typedef struct {
    const char *row[3];
    int64_t pitch, columns;
    uintptr_t ahead; /* a row that a later task needs */
} window_rows;

typedef struct {
    vec upper, lowest; /* only WORDS needs the second, for the third row */
} column;

INLINE column inner_column(const window_rows *in, int64_t x, int form)
{
    const char *a = in->row[0] + x * in->pitch, *b = in->row[1] + x * in->pitch;
    const char *c = in->row[2] + x * in->pitch;
    column r;
    r.upper = form == WORDS ? pair_words(load_bytes(a), load_bytes(b)) : interleave(a, b, c);
    r.lowest = form == WORDS ? load_bytes(c) : r.upper;
#if UNSIGNED_BYTES
    if (form == RAISED_BYTES)
        r.upper = flip_signs(r.upper);
#endif
    return r;
}

INLINE column any_column(const window_rows *in, int64_t x, int form)
{
    if ((uint64_t)x < (uint64_t)in->columns)
        return inner_column(in, x, form);
    column zeros;
    zeros.upper = zeros.lowest = splat(form == RAISED_BYTES ? (int32_t)0x80808080 : 0);
    return zeros;
}

INLINE vec add_column(vec sum, column x, const vec *w, int form)
{
#if SATURATING_BYTES
    if (form == WORDS)
        return add(sum, add(multiply_words(x.upper, w[0]), multiply_words(x.lowest, w[3])));
    return add(sum, widen_pairs(multiply_bytes(x.upper, w[0])));
#else
    (void)form;
    return dot_bytes(sum, x.upper, w[0]);
#endif
}

INLINE vec window_sum(column a, column b, column c, const vec *w, int form)
{
    return add_column(add_column(add_column(w[6], a, w, form), b, w + 1, form), c, w + 2, form);
}

/* `count` windows side by side, the first of which starts at column `x`. */
INLINE void sum_row(const window_rows *in, int64_t x, int64_t count, const vec *w, vec *tile,
                    int stride, int form)
{
    const vec *end = tile + count;
    column a = any_column(in, x, form), b = stride == 1 ? any_column(in, x + 1, form) : a;
    while (tile < end) {
        /* Two windows at a time away from the edges. */
        for (; x >= -1 && x + stride + 2 < in->columns && tile + 1 < end; x += 2 * stride) {
            PREFETCH(in->ahead + (uintptr_t)(x * in->pitch));
            if (stride == 2)
                b = inner_column(in, x + 1, form);
            const column c = inner_column(in, x + 2, form), d = inner_column(in, x + 3, form);
            *tile++ = window_sum(a, b, c, w, form);
            a = stride == 2 ? inner_column(in, x + 4, form) : c;
            *tile++ = stride == 2 ? window_sum(c, d, a, w, form) : window_sum(b, c, d, w, form);
            b = d;
        }
        if (tile == end)
            break;
        if (stride == 2)
            b = any_column(in, x + 1, form);
        const column c = any_column(in, x + 2, form);
        *tile++ = window_sum(a, b, c, w, form);
        a = stride == 2 ? c : b;
        b = c;
        x += stride;
    }
}

INLINE void sum_rows(const km_step *step, char *const *memory, const km_task *task, int64_t vector,
                     vec *tile, int stride, int form)
{
    const char *source = first_byte(&step->source, memory) + vector * LANES;
    const char *zero_row = memory[step->table];
    const int64_t columns = step->result.columns;
    window_rows in = {{0}, step->source.pixel_pitch, step->source.columns, 0};
    vec w[7]; /* the taps, and what each sum starts from */
    UNROLLED for (int i = 0; i < 7; i++)
        w[i] = load(memory[step->weights] + (vector * 7 + i) * VECTOR_BYTES);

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
        sum_row(&in, x * stride - step->left, count, w, tile, stride, form);
        tile += count;
        left -= count;
    }
}

KERNEL void depthwise(const km_step *step, char *const *memory, const km_task *task, int64_t vector,
                      vec *tile)
{
    enum { SIGNED_FORM = SATURATING_BYTES ? WORDS : RAISED_BYTES };
    if (UNSIGNED_BYTES && step->form == SIGNED_FORM) {
        if (step->column_stride == 1)
            sum_rows(step, memory, task, vector, tile, 1, SIGNED_FORM);
        else
            sum_rows(step, memory, task, vector, tile, 2, SIGNED_FORM);
    } else if (step->column_stride == 1) {
        sum_rows(step, memory, task, vector, tile, 1, BYTES);
    } else {
        sum_rows(step, memory, task, vector, tile, 2, BYTES);
    }
}
