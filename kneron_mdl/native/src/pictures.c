/* Preparing a model's input: the devices' bilinear resize, and quantisation. */
#include <stdlib.h>

#include "plan.h"

/* pictures.py mirrors this record and checks it. Pitches are in bytes. */
typedef struct {
    const uint8_t *source;
    const int32_t *rows, *columns; /* for each result sample: two source samples and a fraction */
    int8_t *result;
    int64_t row_pitch, pixel_pitch, channel_pitch, is_rgb565;
    int64_t planes, height, width, result_plane_pitch, result_row_pitch, result_pixel_pitch;
    int64_t masks[3], subtract, shift;
} km_resizing;

static int blend(int a, int b, int fraction) { return (a * 4096 + (b - a) * fraction) >> 12; }

static void read_pixel(const km_resizing *r, const uint8_t *p, int is_rgb565, int rgb[3])
{
    if (is_rgb565) {
        uint16_t word;
        memcpy(&word, p, sizeof word);
        rgb[0] = word >> 8 & 0xF8;
        rgb[1] = word >> 3 & 0xFC;
        rgb[2] = word << 3 & 0xF8;
    } else {
        for (int c = 0; c < 3; c++)
            rgb[c] = p[c * r->channel_pitch];
    }
}

static void resize_row(const km_resizing *shared, int64_t row, uint8_t *__restrict line)
{
    const km_resizing r = *shared;
    const uint8_t *source = r.source + row * r.row_pitch;
    for (int64_t x = 0; x < r.width; x++) {
        const int32_t *column = r.columns + 3 * x;
        int left[3], right[3];
        read_pixel(&r, source + column[0] * r.pixel_pitch, (int)r.is_rgb565, left);
        read_pixel(&r, source + column[1] * r.pixel_pitch, (int)r.is_rgb565, right);
        for (int c = 0; c < 3; c++) {
            const int mask = (int)r.masks[c];
            line[c * r.width + x] = (uint8_t)blend(left[c] & mask, right[c] & mask, column[2]);
        }
    }
}

static void blend_rows(const km_resizing *r, const uint8_t *above, const uint8_t *below,
                       int fraction, int8_t *__restrict to)
{
    const int subtract = (int)r->subtract, shift = (int)r->shift;
    const int64_t width = r->width, pitch = r->result_pixel_pitch;
    for (int64_t x = 0; x < width; x++)
        to[x * pitch] = (int8_t)((blend(above[x], below[x], fraction) - subtract) >> shift);
}

/* Returns 0 when out of memory. */
KM_EXPORT int km_resize(const km_resizing *r)
{
    /* Neighbouring source rows differ in parity, so two lines keep every row that is used again. */
    uint8_t *lines = malloc((size_t)(6 * r->width));
    int64_t held[2] = {-1, -1};
    if (!lines)
        return 0;
    for (int64_t y = 0; y < r->height; y++) {
        const int32_t *rows = r->rows + 3 * y;
        uint8_t *line[2];
        for (int i = 0; i < 2; i++) {
            line[i] = lines + (rows[i] & 1) * 3 * r->width;
            if (held[rows[i] & 1] != rows[i])
                resize_row(r, held[rows[i] & 1] = rows[i], line[i]);
        }
        for (int64_t c = 0; c < r->planes; c++)
            blend_rows(r, line[0] + c * r->width, line[1] + c * r->width, rows[2],
                       r->result + c * r->result_plane_pitch + y * r->result_row_pitch);
    }
    free(lines);
    return 1;
}

/* `runs` runs of `length` values take the factors in turn. Returns 0 if a product is NaN. */
KM_EXPORT int km_quantize(const km_kernels *kernels, const float *x, int8_t *q, int64_t runs,
                          int64_t length, const float *factors, int64_t factor_count, int ties_away)
{
    for (int64_t run = 0; run < runs; run++)
        if (kernels->quantize(x + run * length, q + run * length, length,
                              factors[run % factor_count], ties_away))
            return 0;
    return 1;
}
