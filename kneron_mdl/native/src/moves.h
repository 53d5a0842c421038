/* Steps that only move values. Their tasks are whole rows with all channels. */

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
        in.pixel_pitch == 1 && out.channel_pitch == 1 && out.pixel_pitch == in.channels;
    const int64_t stored = out.pixel_pitch / out.element_bytes;
    if (adjacent && out.channels == stored && stored * in.element_bytes == in.pixel_pitch) {
        copy_run(to, from, count * stored, out.element_bytes, in.element_bytes, raise);
    } else if (adjacent) {
        for (int64_t x = 0; x < count; x++)
            copy_run(to + x * out.pixel_pitch, from + x * in.pixel_pitch, in.channels,
                     out.element_bytes, in.element_bytes, raise);
    } else if (picture && in.channels == 3) {
        merge_planes((int8_t *)to, (const int8_t *)from, count, in.channel_pitch, 3);
    } else if (picture && in.channels == 4) {
        merge_planes((int8_t *)to, (const int8_t *)from, count, in.channel_pitch, 4);
    } else {
        for (int64_t c = 0; c < in.channels; c++, to += out.channel_pitch, from += in.channel_pitch)
            for (int64_t x = 0; x < count; x++)
                write_element(to + x * out.pixel_pitch, out.element_bytes,
                              read_element(from + x * in.pixel_pitch, in.element_bytes));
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
