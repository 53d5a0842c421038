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

/* The three channels of a pixel, 21 bits apart, so that one multiplication serves them all. */
#define SPREAD(r, g, b) ((uint64_t)(r) | (uint64_t)(g) << 21 | (uint64_t)(b) << 42)

static inline uint64_t read_pixel(const uint8_t *p, int64_t channel_pitch, int is_rgb565)
{
    if (!is_rgb565)
        return SPREAD(p[0], p[channel_pitch], p[2 * channel_pitch]);
    uint16_t word;
    memcpy(&word, p, sizeof word);
    return SPREAD(word >> 8 & 0xF8, word >> 3 & 0xFC, word << 3 & 0xF8);
}

static inline void resize_row(const km_resizing *r, int64_t row, uint64_t *__restrict line,
                              int is_rgb565)
{
    const uint8_t *source = r->source + row * r->row_pitch;
    const int64_t pitch = r->pixel_pitch, channel_pitch = r->channel_pitch, width = r->width;
    const uint64_t mask = SPREAD(r->masks[0] & 255, r->masks[1] & 255, r->masks[2] & 255);
    const int32_t *column = r->columns;
    for (int64_t x = 0; x < width; x++, column += 3) {
        const uint64_t a = read_pixel(source + column[0] * pitch, channel_pitch, is_rgb565) & mask;
        const uint64_t b = read_pixel(source + column[1] * pitch, channel_pitch, is_rgb565) & mask;
        line[x] = (a * 4096 + (b - a) * (uint64_t)column[2]) >> 12 & SPREAD(255, 255, 255);
    }
}

static void blend_rows(const km_resizing *r, const uint64_t *above, const uint64_t *below,
                       uint64_t fraction, const int8_t *normalised, int8_t *__restrict to)
{
    const int64_t width = r->width, pitch = r->result_pixel_pitch;
    /* A missing plane is written over the first, which is then written last. */
    const int64_t green = r->planes > 1 ? r->result_plane_pitch : 0;
    const int64_t blue = r->planes > 2 ? 2 * r->result_plane_pitch : 0;
    for (int64_t x = 0; x < width; x++) {
        const uint64_t pixel = (above[x] * 4096 + (below[x] - above[x]) * fraction) >> 12;
        to[x * pitch + blue] = normalised[pixel >> 42 & 255];
        to[x * pitch + green] = normalised[pixel >> 21 & 255];
        to[x * pitch] = normalised[pixel & 255];
    }
}

/* Returns 0 when out of memory. */
KM_EXPORT int km_resize(const km_resizing *r)
{
    /* Neighbouring source rows differ in parity, so two lines keep every row that is used again. */
    uint64_t *lines = malloc(2 * (size_t)r->width * sizeof *lines);
    int64_t held[2] = {-1, -1};
    int8_t normalised[256];
    if (!lines)
        return 0;
    for (int p = 0; p < 256; p++)
        normalised[p] = (int8_t)((p - r->subtract) >> r->shift);
    for (int64_t y = 0; y < r->height; y++) {
        const int32_t *rows = r->rows + 3 * y;
        uint64_t *line[2];
        for (int i = 0; i < 2; i++) {
            line[i] = lines + (rows[i] & 1) * r->width;
            if (held[rows[i] & 1] == rows[i])
                continue;
            held[rows[i] & 1] = rows[i];
            if (r->is_rgb565)
                resize_row(r, rows[i], line[i], 1);
            else
                resize_row(r, rows[i], line[i], 0);
        }
        blend_rows(r, line[0], line[1], (uint64_t)rows[2], normalised,
                   r->result + y * r->result_row_pitch);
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
