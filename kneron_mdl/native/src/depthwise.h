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

#ifdef SPANS_VECTORS
/* Four vectors of channels share the loads of a column, and need fewer shuffles. */
INLINE void four_columns(const window_rows *in, int64_t x, int form, vec four[4])
{
    const int64_t at = x * in->pitch;
    if (LIKELY((uint64_t)x < (uint64_t)in->columns)) {
        PREFETCH(in->ahead + (uintptr_t)at);
        interleave_four(in->row[0] + at, in->row[1] + at, in->row[2] + at, four);
    } else {
        four[0] = four[1] = four[2] = four[3] = splat(0);
    }
    UNROLLED for (int v = 0; v < 4 && form == RAISED_BYTES; v++)
        four[v] = flip_signs(four[v]);
}

#define EACH_OF_FOUR UNROLLED for (int v = 0; v < 4; v++)
#define WITH_TAP(sum, tap) dot_bytes(sum, four[v], load(weights + (7 * v + tap) * VECTOR_BYTES))
#define FROM_START WITH_TAP(load(weights + (7 * v + 6) * VECTOR_BYTES), 0)

/* Each column ends one window, and goes on with or begins the later ones. */
INLINE void sum_row_of_four(const window_rows *in, int64_t x, int64_t count, const char *weights,
                            vec *tile, int stride, int form)
{
    vec four[4], begun[4], nearly[4];
    four_columns(in, x++, form, four);
    EACH_OF_FOUR begun[v] = FROM_START;
    if (stride == 1) {
        four_columns(in, x++, form, four);
        EACH_OF_FOUR nearly[v] = WITH_TAP(begun[v], 1);
        EACH_OF_FOUR begun[v] = FROM_START;
    }
    for (const vec *end = tile + count; tile < end; tile++) {
        if (LANES < 16) /* there are no registers for the weights */
            weights = opaque(weights);
        if (stride == 2) {
            four_columns(in, x++, form, four);
            EACH_OF_FOUR nearly[v] = WITH_TAP(begun[v], 1);
        }
        four_columns(in, x++, form, four);
        EACH_OF_FOUR {
            tile[v * TILE_SIZE] = WITH_TAP(nearly[v], 2);
            if (stride == 1)
                nearly[v] = WITH_TAP(begun[v], 1);
            begun[v] = FROM_START;
        }
    }
}
#endif

INLINE void sum_rows(const km_step *step, char *const *memory, const km_task *task, int64_t vector,
                     vec *tile, int stride, int form, int width)
{
    const char *source = first_byte(&step->source, memory) + vector * LANES;
    const char *zero_row = memory[step->table];
    const int64_t columns = step->result.columns;
    window_rows in = {{0}, step->source.pixel_pitch, step->source.columns, 0};
    vec w[7]; /* the taps, and what each sum starts from */
    const char *weights = memory[step->weights] + vector * 7 * VECTOR_BYTES;
    UNROLLED for (int i = 0; i < 7; i++)
        w[i] = load(weights + i * VECTOR_BYTES);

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
#ifdef SPANS_VECTORS
        if (width == 4)
            sum_row_of_four(&in, x * stride - step->left, count, weights, tile, stride, form);
#endif
        if (width == 1)
            sum_row(&in, x * stride - step->left, count, w, tile, stride, form);
        tile += count;
        left -= count;
    }
}

#define DEPTHWISE_KERNEL(name, form, width)                                                 \
    KERNEL void name(const km_step *step, char *const *memory, const km_task *task,         \
                     int64_t vector, vec *tile)                                             \
    {                                                                                       \
        if (step->column_stride == 1)                                                       \
            sum_rows(step, memory, task, vector, tile, 1, form, width);                     \
        else                                                                                \
            sum_rows(step, memory, task, vector, tile, 2, form, width);                     \
    }

enum { SIGNED_FORM = !UNSIGNED_BYTES ? BYTES : SATURATING_BYTES ? WORDS : RAISED_BYTES };

DEPTHWISE_KERNEL(depthwise_bytes, BYTES, 1)
DEPTHWISE_KERNEL(depthwise_signed, SIGNED_FORM, 1)
#ifdef SPANS_VECTORS
DEPTHWISE_KERNEL(depthwise_four, BYTES, 4)
DEPTHWISE_KERNEL(depthwise_four_raised, RAISED_BYTES, 4)
#endif

INLINE void depthwise(const km_step *step, char *const *memory, const km_task *task, int64_t vector,
                      vec *tiles, int64_t width)
{
    const int is_signed = UNSIGNED_BYTES && step->form != BYTES;
#ifdef SPANS_VECTORS
    if (width == 4 && !(is_signed && SATURATING_BYTES)) {
        (is_signed ? depthwise_four_raised : depthwise_four)(step, memory, task, vector, tiles);
        return;
    }
#endif
    for (int64_t v = 0; v < width; v++, tiles += TILE_SIZE)
        (is_signed ? depthwise_signed : depthwise_bytes)(step, memory, task, vector + v, tiles);
}
