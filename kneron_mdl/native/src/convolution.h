/* Convolutions and dense layers, on an input that is already padded.
 *
 * The lanes are output channels. Each tap broadcasts four bytes of one pixel: four int8 channels,
 * or two int16 ones. The running total is narrowed after each block of taps, as on the chips. */

/* Rows of a convolution's table. */
enum { ROW_HALF, ROW_LEFT, ROW_RIGHT, ROW_SCALE };

/* What the weights have been proved to allow in a block, on x86 only. */
enum {
    FLAG_SCALED = 1, /* sums scaled by 2^(16 - shift) fit a lane, in every block of the vector */
    FLAG_PAIRED = 2  /* the int16 products of two taps can be added without saturating */
};

typedef struct {
    const char *weights;
    const int32_t *tap_offsets, *block_ends, *table;
    const uint8_t *flags;
    int64_t blocks, row, vector_pitch;
} filter;

INLINE filter load_filter(const km_step *step, char *const *memory, int64_t vector)
{
    filter f;
    f.vector_pitch = step->taps * VECTOR_BYTES;
    f.weights = memory[step->weights] + vector * f.vector_pitch;
    f.tap_offsets = (const int32_t *)memory[step->tap_offsets];
    f.block_ends = (const int32_t *)memory[step->block_ends];
    f.table = (const int32_t *)memory[step->table] + vector * LANES;
    f.flags = (const uint8_t *)memory[step->block_flags] + vector * step->blocks;
    f.blocks = step->blocks;
    f.row = padded_channels(step);
    return f;
}

#define EACH_SUM                                   \
    UNROLLED for (int p = 0; p < TILE_PIXELS; p++) \
        UNROLLED for (int v = 0; v < width; v++)

INLINE vec filter_row(const filter *f, int row, int v)
{
    return load(f->table + row * f->row + v * LANES);
}

enum { ONE_BLOCK, NARROWED, SCALED };

/* TILE_PIXELS pixels by `width` vectors.
 *
 * SCALED needs one instruction a block: the rounded sum arrives in the upper half of its lane,
 * where a saturating 16-bit addition is exactly the chip's. */
INLINE void sum_pixels(const filter *f, const char *const *windows, int64_t group_offset,
                       vec *tiles, int words, int width, int mode)
{
    const char *pixel[TILE_PIXELS], *weights = f->weights;
    const int32_t *tap = f->tap_offsets;
    const int64_t pitch = f->vector_pitch;
    vec sums[TILE_PIXELS][2], scale[2], w[2];
    UNROLLED for (int p = 0; p < TILE_PIXELS; p++)
        pixel[p] = windows[p] + group_offset;
    UNROLLED for (int v = 0; v < width; v++)
        scale[v] = mode == SCALED ? filter_row(f, ROW_SCALE, v) : splat(0x10001);
    if (mode != ONE_BLOCK) {
        EACH_SUM tiles[v * TILE_SIZE + p] = splat(0);
    }

    for (int64_t block = 0; block < (mode == ONE_BLOCK ? 1 : f->blocks); block++) {
        const int32_t *end = f->tap_offsets + f->block_ends[block];
        EACH_SUM sums[p][v] = mode == NARROWED ? filter_row(f, ROW_HALF, v)
                                               : splat(mode == SCALED ? 0x8000 : 0);
        do {
            UNROLLED for (int v = 0; v < width; v++)
                w[v] = load(weights + v * pitch);
            EACH_SUM {
                vec x = splat(read_int32(pixel[p] + *tap));
                sums[p][v] = words ? dot_words(sums[p][v], x, w[v])
                                   : dot_bytes(sums[p][v], x, w[v], scale[v]);
            }
            weights += VECTOR_BYTES;
        } while (++tap < end);

        EACH_SUM {
            vec *total = &tiles[v * TILE_SIZE + p];
            if (mode == ONE_BLOCK) {
                *total = sums[p][v];
            } else if (mode == NARROWED) {
                vec sum = shift_left(sums[p][v], filter_row(f, ROW_LEFT, v));
                sum = shift_right(sum, filter_row(f, ROW_RIGHT, v));
                *total = limit(add(*total, sum), splat(INT16_MIN), splat(INT16_MAX));
            }
#if UNSIGNED_BYTES
            if (mode == SCALED)
                *total = add_halves(*total, sums[p][v]);
#endif
        }
    }
    if (mode == SCALED) {
        EACH_SUM tiles[v * TILE_SIZE + p] = shift_right(tiles[v * TILE_SIZE + p], splat(16));
    }
}

typedef void tile_kernel(const filter *, const char *const *, int64_t, int64_t, vec *);

#define TILE_KERNEL(name, words, width, mode)                                           \
    KERNEL void name(const filter *shared, const char *const *windows, int64_t count,   \
                     int64_t group_offset, vec *tiles)                                  \
    {                                                                                   \
        const filter f = *shared;                                                       \
        for (int64_t i = 0; i < count; i += TILE_PIXELS)                                \
            sum_pixels(&f, windows + i, group_offset, tiles + i, words, width, mode);   \
    }
#define TILE_KERNELS(name, words, mode)        \
    TILE_KERNEL(name##_1, words, 1, mode)      \
    TILE_KERNEL(name##_2, words, 2, mode)      \
    static tile_kernel *const name[] = {name##_1, name##_2};

TILE_KERNELS(sum_bytes, 0, ONE_BLOCK)
TILE_KERNELS(sum_words, 1, ONE_BLOCK)
TILE_KERNELS(narrow_bytes, 0, NARROWED)
TILE_KERNELS(narrow_words, 1, NARROWED)
#if UNSIGNED_BYTES
TILE_KERNELS(scale_bytes, 0, SCALED)
#endif

INLINE tile_kernel *choose_kernel(const km_step *step, const filter *f, int width)
{
    const int words = step->source.element_bytes == 2;
    if (f->blocks == 1)
        return (words ? sum_words : sum_bytes)[width - 1];
#if UNSIGNED_BYTES
    if (f->flags[0] & f->flags[(width - 1) * f->blocks] & FLAG_SCALED)
        return scale_bytes[width - 1];
#endif
    return (words ? narrow_words : narrow_bytes)[width - 1];
}

/* The first byte of each pixel's window. The last is repeated, to fill the last TILE_PIXELS. */
INLINE void find_windows(const km_step *step, char *const *memory, const km_task *task,
                         const char **windows)
{
    const char *source = first_byte(&step->source, memory);
    const int64_t down = step->row_stride * step->source.row_pitch;
    const int64_t across = step->column_stride * step->source.pixel_pitch;
    const int64_t columns = step->result.columns, count = task->count;
    int64_t y = task->first / columns, x = task->first % columns;
    for (int64_t i = 0; i < count; y++, x = 0)
        for (; x < columns && i < count; x++)
            windows[i++] = source + y * down + x * across;
    for (int p = 0; p < TILE_PIXELS; p++)
        windows[count + p] = windows[count - 1];
}

KERNEL void convolve(const km_step *step, char *const *memory, const km_task *task)
{
    vec tiles[2 * TILE_SIZE];
    const char *windows[TILE_SIZE];
    find_windows(step, memory, task, windows);
    for (int64_t vector = task->vector; vector < task->vectors;) {
        const int64_t group = vector / step->group_vectors;
        const int64_t end = MIN((group + 1) * step->group_vectors, task->vectors);
        const int width = (int)MIN(end - vector, 2);
        const filter f = load_filter(step, memory, vector);
        choose_kernel(step, &f, width)(&f, windows, task->count, group * step->group_pitch, tiles);
        for (int v = 0; v < width; v++)
            finish(step, memory, task, vector++, tiles + v * TILE_SIZE);
    }
}

/* A dense layer's result has one pixel for each part, which is the sum of one block. */
KERNEL void dense(const km_step *step, char *const *memory, const km_task *task, int64_t vector,
                  vec *tile)
{
    const filter f = load_filter(step, memory, vector);
    const char *source = first_byte(&step->source, memory);
    const int words = step->source.element_bytes == 2;
    int64_t tap = task->first ? f.block_ends[task->first - 1] : 0;
    for (int64_t i = 0; i < task->count; i++) {
        vec sum = splat(0);
        for (const int64_t end = f.block_ends[task->first + i]; tap < end; tap++) {
            vec x = splat(read_int32(source + f.tap_offsets[tap]));
            vec w = load(f.weights + tap * VECTOR_BYTES);
            sum = words ? dot_words(sum, x, w) : dot_bytes(sum, x, w, splat(0x10001));
        }
        tile[i] = sum;
    }
}
