/* Steps that only move values. The tasks of copies, pools and resampling are whole rows. */

INLINE int32_t read_element(const char *p, int64_t bytes)
{
    return bytes == 1 ? *(const int8_t *)p : *(const int16_t *)p;
}

INLINE void write_element(char *p, int64_t bytes, int32_t value)
{
    if (bytes == 1)
        *(int8_t *)p = (int8_t)value;
    else
        *(int16_t *)p = (int16_t)value;
}

INLINE void copy_run(char *__restrict to, const char *__restrict from, int64_t count,
                     int64_t to_bytes, int64_t from_bytes, int raise)
{
    if (raise) {
        for (int64_t i = 0; i < count; i++)
            ((uint8_t *)to)[i] = (uint8_t)(from[i] + raise);
    } else if (to_bytes == from_bytes) {
        memcpy(to, from, (size_t)(count * to_bytes));
    } else {
        for (int64_t i = 0; i < count; i++)
            ((int16_t *)to)[i] = ((const int8_t *)from)[i];
    }
}

/* With a constant `channels`, compilers turn this into shuffles. */
INLINE void merge_planes(int8_t *__restrict to, const int8_t *__restrict from, int64_t count,
                         int64_t plane, int channels)
{
    for (int64_t x = 0; x < count; x++)
        UNROLLED for (int c = 0; c < channels; c++)
            to[x * channels + c] = from[c * plane + x];
}

INLINE void copy_pixels(char *to, const char *from, int64_t count, const km_tensor out,
                        const km_tensor in, int raise)
{
    const int adjacent =
        in.channel_pitch == in.element_bytes && out.channel_pitch == out.element_bytes;
    const int picture =
        !raise && in.pixel_pitch == 1 && out.channel_pitch == 1 && out.pixel_pitch == in.channels;
    const int64_t stored = out.pixel_pitch / out.element_bytes;
    if (adjacent && out.channels == stored && stored * in.element_bytes == in.pixel_pitch) {
        copy_run(to, from, count * stored, out.element_bytes, in.element_bytes, raise);
    } else if (adjacent && in.channels >= 16) {
        /* Sixteen channels at a time; the last piece overlaps the one before. */
        for (int64_t x = 0; x < count; x++, to += out.pixel_pitch, from += in.pixel_pitch)
            for (int64_t next = 0; next < in.channels; next += 16) {
                const int64_t c = MIN(next, in.channels - 16);
                if (out.element_bytes == 1)
                    copy_run(to + c, from + c, 16, 1, 1, raise);
                else if (in.element_bytes == 1)
                    copy_run(to + 2 * c, from + c, 16, 2, 1, 0);
                else
                    copy_run(to + 2 * c, from + 2 * c, 16, 2, 2, 0);
            }
    } else if (adjacent && in.channels >= 8 && out.element_bytes == 1) {
        for (int64_t x = 0; x < count; x++, to += out.pixel_pitch, from += in.pixel_pitch) {
            copy_run(to, from, 8, 1, 1, raise);
            copy_run(to + in.channels - 8, from + in.channels - 8, 8, 1, 1, raise);
        }
    } else if (adjacent && in.channels > 4) {
        for (int64_t x = 0; x < count; x++)
            copy_run(to + x * out.pixel_pitch, from + x * in.pixel_pitch, in.channels,
                     out.element_bytes, in.element_bytes, raise);
    } else if (in.element_bytes == 1 && out.pixel_pitch == 1 && !raise) {
        for (int64_t c = 0; c < in.channels; c++, to += out.channel_pitch, from += in.channel_pitch)
            IN_FOURS for (int64_t x = 0; x < count; x++)
                to[x] = from[x * in.pixel_pitch];
    } else if (picture && in.channels == 3) {
        merge_planes((int8_t *)to, (const int8_t *)from, count, in.channel_pitch, 3);
    } else if (picture && in.channels == 4) {
        merge_planes((int8_t *)to, (const int8_t *)from, count, in.channel_pitch, 4);
    } else {
        for (int64_t c = 0; c < in.channels; c++, to += out.channel_pitch, from += in.channel_pitch)
            for (int64_t x = 0; x < count; x++)
                write_element(to + x * out.pixel_pitch, out.element_bytes,
                              read_element(from + x * in.pixel_pitch, in.element_bytes) + raise);
    }
}

/* Transposes, or pads with zeros by `top` and `left`. While padding it can also widen to int16, or
 * raise every byte by `fill`. */
KERNEL void copy(const km_step *step, char *const *memory, const km_task *task)
{
    const km_tensor *in = &step->source, *out = &step->result;
    const int64_t start = limit_wide(step->left, 0, out->columns);
    const int64_t stop = limit_wide(step->left + in->columns, start, out->columns);
    const int64_t last = task->row + task->count / out->columns;
    const int64_t after = out->columns - stop;
    const int raise = (int)step->fill;
    for (int64_t y = task->row; y < last; y++) {
        char *to = first_byte(out, memory) + y * out->row_pitch;
        const int64_t row = y - step->top;
        if (row < 0 || row >= in->rows || start == stop) {
            memset(to, raise, (size_t)(out->columns * out->pixel_pitch));
            continue;
        }
        const char *from = first_byte(in, memory) + row * in->row_pitch;
        copy_pixels(to + start * out->pixel_pitch, from + (start - step->left) * in->pixel_pitch,
                    stop - start, *out, *in, raise);
        if (start)
            memset(to, raise, (size_t)(start * out->pixel_pitch));
        if (after)
            memset(to + stop * out->pixel_pitch, raise, (size_t)(after * out->pixel_pitch));
    }
}

/* The table holds the source of each row, then of each column; -1 stands for `fill`. */
KERNEL void resample(const km_step *step, char *const *memory, const km_task *task)
{
    const km_tensor in = step->source, out = step->result;
    const int32_t *rows = (const int32_t *)memory[step->table], *columns = rows + out.rows;
    const int64_t bytes = in.channels * in.element_bytes;
    char filled[16];
    for (int64_t at = 0; at < 16; at += in.element_bytes)
        write_element(filled + at, in.element_bytes, (int32_t)step->fill);
    for (int64_t y = task->row; y < task->row + task->count / out.columns; y++) {
        const char *row = first_byte(&in, memory) + MAX(rows[y], 0) * in.row_pitch;
        char *to = first_byte(&out, memory) + y * out.row_pitch;
        for (int64_t x = 0; x < out.columns; x++, to += out.pixel_pitch) {
            const int is_filled = rows[y] < 0 || columns[x] < 0;
            for (int64_t at = 0; at < bytes; at += 16)
                memcpy(to + at, is_filled ? filled : row + columns[x] * in.pixel_pitch + at, 16);
        }
    }
}

#define LOOK_UP_CHANNELS 4

/* `program` holds each channel's source channel, and the table its 256 results by unsigned byte.
 * Both are filled up to whole fours. */
KERNEL void look_up(const km_step *step, char *const *memory, const km_task *task)
{
    const km_tensor in = step->source, out = step->result;
    const int32_t *sources = (const int32_t *)memory[step->program];
    const int64_t count = task->count, end = MIN(task->vectors * LANES, out.channels);
    for (int64_t c = task->vector * LANES; c < end; c += LOOK_UP_CHANNELS) {
        const uint8_t *table = (const uint8_t *)memory[step->table] + 256 * c;
        const uint8_t *from = (const uint8_t *)tile_address(&in, memory, task->first, 0);
        uint8_t *to = (uint8_t *)tile_address(&out, memory, task->first, 0) + c;
        UNROLLED for (int line = 0; line < 256 * LOOK_UP_CHANNELS; line += 64)
            PREFETCH_NEAR((uintptr_t)table + 256 * LOOK_UP_CHANNELS + line);
        ptrdiff_t at[LOOK_UP_CHANNELS];
        UNROLLED for (int n = 0; n < LOOK_UP_CHANNELS; n++)
            at[n] = sources[c + n];
        IN_FOURS for (int64_t i = 0; i < count; i++, from += in.pixel_pitch, to += out.pixel_pitch)
            UNROLLED for (int n = 0; n < LOOK_UP_CHANNELS; n++)
                ((volatile uint8_t *)to)[n] = table[256 * n + from[at[n]]]; /* not vectorised */
    }
}

/* The table holds `fill` pairs of offsets: one in the result, then one in the source. */
KERNEL void gather(const km_step *step, char *const *memory)
{
    const int32_t *pair = (const int32_t *)memory[step->table], *end = pair + 2 * step->fill;
    const char *from = first_byte(&step->source, memory);
    char *to = first_byte(&step->result, memory);
    for (const int64_t bytes = step->result.element_bytes; pair < end; pair += 2)
        write_element(to + pair[0], bytes, read_element(from + pair[1], bytes));
}

/* Gives each channel of each pixel four bytes: its own, those of the next two pixels, and any. */
KERNEL void spread(const km_step *step, char *const *memory, const km_task *task)
{
    const km_tensor in = step->source, out = step->result;
    const int64_t pitch = in.pixel_pitch, count = task->count;
    const int64_t vectors = task->vectors - task->vector;
    const char *from = tile_address(&in, memory, task->first, task->vector);
    char *to = tile_address(&out, memory, task->first, task->vector);
    for (int64_t i = 0; i < count; i++, from += pitch, to += out.pixel_pitch) {
        int64_t v = 0;
#ifdef SPANS_VECTORS
        for (vec four[4]; v + 4 <= vectors; v += 4) {
            const char *p = from + v * LANES;
            interleave_four(p, p + pitch, p + 2 * pitch, four);
            UNROLLED for (int n = 0; n < 4; n++)
                memcpy(to + (v + n) * VECTOR_BYTES, &four[n], sizeof(vec));
        }
#endif
        for (; v < vectors; v++) {
            const char *p = from + v * LANES;
            const vec three = interleave(p, p + pitch, p + 2 * pitch);
            memcpy(to + v * VECTOR_BYTES, &three, sizeof three);
        }
    }
}

#define POOL_BYTES 16

/* The maximum over `rows` by `columns` pixels and `least`, for POOL_BYTES bytes of channels. */
#define POOL_WINDOW(name, type)                                                                \
    INLINE void name(char *to, const char *from, int64_t rows, int64_t columns,                \
                     const km_tensor *in, int64_t least)                                       \
    {                                                                                          \
        type best[POOL_BYTES / sizeof(type)], next[POOL_BYTES / sizeof(type)];                 \
        for (size_t i = 0; i < POOL_BYTES / sizeof(type); i++)                                 \
            best[i] = (type)least;                                                             \
        for (int64_t y = 0; y < rows; y++)                                                     \
            for (int64_t x = 0; x < columns; x++) {                                            \
                memcpy(next, from + y * in->row_pitch + x * in->pixel_pitch, POOL_BYTES);      \
                ROLLED for (size_t i = 0; i < POOL_BYTES / sizeof(type); i++)                  \
                    best[i] = MAX(best[i], next[i]);                                           \
            }                                                                                  \
        memcpy(to, best, POOL_BYTES);                                                          \
    }

POOL_WINDOW(pool_bytes, int8_t)
POOL_WINDOW(pool_words, int16_t)

KERNEL void max_pool(const km_step *shared, char *const *memory, const km_task *task)
{
    const km_step step = *shared;
    const km_tensor *in = &step.source, *out = &step.result;
    const int64_t lowest = in->element_bytes == 1 ? INT8_MIN : INT16_MIN;
    const int64_t first = task->row, last = first + task->count / out->columns;
    for (int64_t y = first; y < last; y++) {
        const int64_t y0 = y * step.row_stride - step.top, top = limit_wide(y0, 0, in->rows - 1);
        const int64_t rows = MIN(y0 + step.kernel_rows, in->rows) - MAX(y0, 0);
        for (int64_t x = 0; x < out->columns; x++) {
            const int64_t x0 = x * step.column_stride - step.left;
            const int64_t columns = MIN(x0 + step.kernel_columns, in->columns) - MAX(x0, 0);
            const int whole = rows == step.kernel_rows && columns == step.kernel_columns;
            const char *from = first_byte(in, memory) + top * in->row_pitch +
                               limit_wide(x0, 0, in->columns - 1) * in->pixel_pitch;
            char *to = first_byte(out, memory) + y * out->row_pitch + x * out->pixel_pitch;
            for (int64_t at = 0; at < in->channels * in->element_bytes; at += POOL_BYTES) {
                if (in->element_bytes == 1)
                    pool_bytes(to + at, from + at, rows, columns, in, whole ? lowest : step.fill);
                else
                    pool_words(to + at, from + at, rows, columns, in, whole ? lowest : step.fill);
            }
        }
    }
}
