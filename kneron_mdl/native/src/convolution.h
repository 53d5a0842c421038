/* Convolutions and dense layers, on an input that is already padded.
 *
 * The lanes are output channels. Each tap broadcasts four bytes of one pixel: four int8 channels,
 * or two int16 ones.
 *
 * The chips narrow a total after each block of taps: total = sat16(total + rnd(sum, shift)). Here
 * the accumulator itself is the total, held as ((total + 32768) << shift) + half. Rounding then
 * only replaces its low bits, and it has left the int16 range exactly if it has a bit above LIMIT,
 * which is checked for a whole tile at once. */

enum { ROW_START, ROW_HALF, ROW_KEEP, ROW_LIMIT, ROW_LEFT, ROW_RIGHT, FILTER_ROWS };

typedef struct {
    const char *weights, *block_starts;
    const int32_t *tap_offsets, *block_ends, *table;
    const uint8_t *flags;
    int64_t taps, blocks;
    uintptr_t result, result_pitch; /* where the tiles go once they are finished */
} filter;

/* A vector's share of a buffer that a step may not have. */
INLINE const void *optional(char *const *memory, int64_t buffer, int64_t offset)
{
    return buffer ? memory[buffer] + offset : NULL;
}

INLINE filter load_filter(const km_step *step, char *const *memory, int64_t vector)
{
    filter f;
    f.weights = memory[step->weights] + vector * step->taps * VECTOR_BYTES;
    f.tap_offsets = (const int32_t *)memory[step->tap_offsets];
    f.block_ends = (const int32_t *)memory[step->block_ends];
    f.block_starts = optional(memory, step->block_starts, vector * step->blocks * VECTOR_BYTES);
    f.table = optional(memory, step->table, vector * FILTER_ROWS * VECTOR_BYTES);
    f.flags = optional(memory, step->tap_flags, vector * step->taps);
    f.taps = step->taps;
    f.blocks = step->blocks;
    f.result = f.result_pitch = 0;
    return f;
}

INLINE vec filter_row(const filter *f, int row, int v)
{
    return load(f->table + (v * FILTER_ROWS + row) * LANES);
}

INLINE vec block_start(const filter *f, int64_t block, int v)
{
    return load(f->block_starts + (v * f->blocks + block) * VECTOR_BYTES);
}

/* A tile is TILE_PIXELS pixels by `width` vectors, and lives in registers. */
typedef vec tile_sums[TILE_PIXELS][2];
#define EACH_VECTOR UNROLLED for (int v = 0; v < width; v++)
#define EACH_PIXEL UNROLLED for (int p = 0; p < TILE_PIXELS; p++)
#define EACH_SUM EACH_PIXEL EACH_VECTOR

INLINE vec dot(vec sum, vec x, vec w, int words)
{
    return words ? dot_words(sum, x, w) : dot_bytes(sum, x, w);
}

INLINE void add_tap(tile_sums sums, const char *const *pixel, int32_t offset, const vec *w,
                    int words, int width)
{
    EACH_PIXEL {
        const vec x = splat(read_int32(pixel[p] + offset));
        EACH_VECTOR sums[p][v] = dot(sums[p][v], x, w[v], words);
    }
}

#if UNSIGNED_BYTES
/* Two taps share the widening to 32 bits. */
INLINE void add_two_taps(tile_sums sums, const char *const *pixel, const int32_t *offsets,
                         const vec *w, const vec *next, int width)
{
    const int32_t first = offsets[0], second = offsets[1];
    EACH_PIXEL {
        const vec x = splat(read_int32(pixel[p] + first)), y = splat(read_int32(pixel[p] + second));
        EACH_VECTOR {
            const vec products = add_halves(multiply_bytes(x, w[v]), multiply_bytes(y, next[v]));
            sums[p][v] = accumulate(sums[p][v], widen_pairs(products));
        }
    }
}
#endif

/* Adds a tap's products, and those of the next tap if that is quicker. Returns the next to do. */
INLINE int64_t add_taps(tile_sums sums, const filter *f, const char *const *pixel, int64_t tap,
                        const char **weights, int words, int width)
{
    const char *own = *weights;
    vec w[2];
    EACH_VECTOR w[v] = load(own + v * f->taps * VECTOR_BYTES);
#if UNSIGNED_BYTES
    if (!words) {
        const int flags = f->flags[tap] >> 2 * (width - 1);
        vec other[2];
        if (LIKELY(flags & TAP_PAIRS)) {
            own += VECTOR_BYTES;
            EACH_VECTOR other[v] = load(own + v * f->taps * VECTOR_BYTES);
            add_two_taps(sums, pixel, f->tap_offsets + tap, w, other, width);
            *weights = own + VECTOR_BYTES;
            return tap + 2;
        }
        if (!(flags & TAP_FITS)) {
            /* With every other weight 0, no pair of products can saturate. */
            EACH_VECTOR other[v] = both(w[v], splat(0x00FF00FF));
            EACH_VECTOR w[v] = both(w[v], splat(~0x00FF00FF));
            add_tap(sums, pixel, f->tap_offsets[tap], other, 0, width);
        }
    }
#endif
    add_tap(sums, pixel, f->tap_offsets[tap], w, words, width);
    *weights = own + VECTOR_BYTES;
    return tap + 1;
}

INLINE void narrow(tile_sums sums, filter own, int width)
{
    const filter *f = &own;
    own.table = (const int32_t *)opaque((const char *)own.table);
    vec outside = splat(0);
    EACH_VECTOR {
        vec bits = sums[0][v];
        UNROLLED for (int p = 1; p < TILE_PIXELS; p += 2)
            bits = either(bits, sums[p][v], sums[MIN(p + 1, TILE_PIXELS - 1)][v]);
        outside = add_bits_above(outside, bits, filter_row(f, ROW_LIMIT, v));
    }
    if (!LIKELY(is_zero(outside))) {
        EACH_SUM sums[p][v] = limit(sums[p][v], splat(0), filter_row(f, ROW_LIMIT, v));
    }
    EACH_VECTOR {
        const vec keep = filter_row(f, ROW_KEEP, v), half = filter_row(f, ROW_HALF, v);
        EACH_PIXEL sums[p][v] = replace_bits(sums[p][v], keep, half);
    }
}

enum { ONE_BLOCK, BLOCKS, SEPARATE_BLOCKS };

/* SEPARATE_BLOCKS sums each block apart from the total, to give it a start or shift it left.
 * `ahead` moves through the weights that come next, so that they are in the cache in time. */
INLINE void sum_tile(const filter *f, const char *const *windows, int64_t group_offset, vec *tiles,
                     uintptr_t ahead, int64_t pace, int words, int width, int mode)
{
    const char *pixel[TILE_PIXELS];
    tile_sums sums;
    EACH_PIXEL pixel[p] = opaque(windows[p] + group_offset);
    if (mode == ONE_BLOCK) {
        EACH_SUM sums[p][v] = block_start(f, 0, v);
    } else {
        EACH_SUM sums[p][v] = filter_row(f, ROW_START, v);
    }
    const char *weights = f->weights;
    int64_t tap = 0;
    for (int64_t block = 0; block < (mode == ONE_BLOCK ? 1 : f->blocks); block++) {
        if (mode == SEPARATE_BLOCKS) {
            EACH_SUM tiles[v * TILE_SIZE + p] = sums[p][v];
            EACH_SUM sums[p][v] = block_start(f, block, v);
        }
        const int64_t end = f->block_ends[block];
        do {
            PREFETCH(ahead += pace);
            tap = add_taps(sums, f, pixel, tap, &weights, words, width);
        } while (tap < end);
        if (mode == SEPARATE_BLOCKS) {
            EACH_SUM sums[p][v] = shift_left(sums[p][v], filter_row(f, ROW_LEFT, v));
            EACH_SUM sums[p][v] = add(sums[p][v], tiles[v * TILE_SIZE + p]);
        }
        if (mode != ONE_BLOCK)
            narrow(sums, *f, width);
    }
    if (mode != ONE_BLOCK) {
        EACH_SUM sums[p][v] = subtract(sums[p][v], filter_row(f, ROW_START, v));
        EACH_SUM sums[p][v] = shift_right(sums[p][v], filter_row(f, ROW_RIGHT, v));
    }
    EACH_SUM tiles[v * TILE_SIZE + p] = sums[p][v];
}

INLINE void sum_tiles(const filter f, const char *const *windows, int64_t count,
                      int64_t group_offset, vec *tiles, int words, int width, int mode)
{
    const int bytes_a_tap = width * VECTOR_BYTES;
    const int share = (int)((unsigned)bytes_a_tap * TILE_PIXELS / (unsigned)count) + 1;
    const int pace = MIN(UNSIGNED_BYTES && !words ? 2 * share : share, 64);
    uintptr_t ahead = (uintptr_t)f.weights + (uintptr_t)(f.taps * bytes_a_tap);
    uintptr_t result = f.result;
    for (int64_t i = 0; i < count; i += TILE_PIXELS, ahead += (uintptr_t)(f.taps * share)) {
        EACH_PIXEL {
            PREFETCH_TO_WRITE((const void *)result);
            result += f.result_pitch;
        }
        sum_tile(&f, windows + i, group_offset, tiles + i, ahead, pace, words, width, mode);
    }
}

typedef void tile_kernel(const filter *, const char *const *, int64_t, int64_t, vec *);

#define TILE_KERNEL(name, words, width, mode)                                                  \
    KERNEL void name(const filter *f, const char *const *windows, int64_t count, int64_t group, \
                     vec *tiles)                                                               \
    {                                                                                          \
        sum_tiles(*f, windows, count, group, tiles, words, width, mode);                       \
    }
#define TILE_KERNELS(name, mode)            \
    TILE_KERNEL(name##_bytes_1, 0, 1, mode) \
    TILE_KERNEL(name##_bytes_2, 0, 2, mode) \
    TILE_KERNEL(name##_words_1, 1, 1, mode) \
    TILE_KERNEL(name##_words_2, 1, 2, mode) \
    static tile_kernel *const name[2][2] = {{name##_bytes_1, name##_bytes_2}, \
                                            {name##_words_1, name##_words_2}};

TILE_KERNELS(one_block, ONE_BLOCK)
TILE_KERNELS(blocks, BLOCKS)
TILE_KERNELS(separate_blocks, SEPARATE_BLOCKS)

/* The first byte of each pixel's window. The last is repeated, to fill the last tile. */
INLINE void find_windows(const km_step *step, char *const *memory, const km_task *task,
                         const char **windows)
{
    const char *source = first_byte(&step->source, memory);
    const int64_t down = step->row_stride * step->source.row_pitch;
    const int64_t across = step->column_stride * step->source.pixel_pitch;
    const int64_t columns = step->result.columns, count = task->count;
    int64_t y = task->row, x = task->first - y * columns;
    for (int64_t i = 0; i < count; y++, x = 0)
        for (; x < columns && i < count; x++)
            windows[i++] = source + y * down + x * across;
    EACH_PIXEL windows[count + p] = windows[count - 1];
}

KERNEL void convolve(const km_step *step, char *const *memory, const km_task *task)
{
    vec tiles[2 * TILE_SIZE];
    const char *windows[TILE_SIZE];
    tile_kernel *const(*kernels)[2] = step->block_starts ? separate_blocks : blocks;
    if (step->blocks == 1)
        kernels = one_block;
    find_windows(step, memory, task, windows);
    for (int64_t vector = task->vector; vector < task->vectors;) {
        const int64_t group = (uint32_t)vector / (uint32_t)step->group_vectors;
        const int64_t end = MIN((group + 1) * step->group_vectors, task->vectors);
        const int width = (int)MIN(end - vector, 2);
        filter f = load_filter(step, memory, vector);
        f.result = (uintptr_t)tile_address(&step->result, memory, task->first, vector + width - 1);
        f.result_pitch = (uintptr_t)step->result.pixel_pitch;
        tile_kernel *kernel = kernels[step->source.element_bytes - 1][width - 1];
        kernel(&f, windows, task->count, group * step->group_pitch, tiles);
        for (int v = 0; v < width; v++)
            finish(step, memory, task, vector++, tiles + v * TILE_SIZE);
    }
}

/* A dense layer's result has one pixel for each part, which is the sum of one block. Fetching the
 * weights takes longer than any arithmetic on them, so byte products always take the safe way. */
KERNEL void dense(const km_step *step, char *const *memory, const km_task *task, int64_t vector,
                  vec *tile)
{
    const filter f = load_filter(step, memory, vector);
    const char *source = first_byte(&step->source, memory);
    const int words = step->source.element_bytes == 2;
    int64_t tap = task->first ? f.block_ends[task->first - 1] : 0;
    for (int64_t part = task->first; part < task->first + task->count; part++) {
        vec sum = f.block_starts ? block_start(&f, part, 0) : splat(0);
        for (const int64_t end = f.block_ends[part]; tap < end; tap++) {
            const vec x = splat(read_int32(source + f.tap_offsets[tap]));
            vec w = load(f.weights + tap * VECTOR_BYTES);
            PREFETCH((uintptr_t)f.weights + (uintptr_t)tap * VECTOR_BYTES + 4096);
            if (UNSIGNED_BYTES && !words) {
                sum = dot_bytes(sum, x, both(w, splat(0x00FF00FF)));
                w = both(w, splat(~0x00FF00FF));
            }
            sum = dot(sum, x, w, words);
        }
        *tile++ = sum;
    }
}
