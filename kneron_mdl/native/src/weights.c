/* Turns a layer's weights into programs for convolution.h.
 *
 * A tap is four bytes of input at a fixed offset from a window's first byte, and a vector of weights
 * for each vector of the unit. A unit's program lists its blocks and ends with 0. A block is
 *
 *     where its pairs of taps end, where it ends, the offsets of those pairs, those of single taps
 *
 * and its weights are what its sums start from, then those of the taps. Taps and blocks of zeros are
 * left out, which makes shuffles, dilated kernels and filled-up groups cheap.
 *
 * The x86 byte product adds neighbouring products in 16 bits and saturates. So a tap whose weights
 * would allow that is split in two, and taps are paired only where their sum fits 16 bits too. */
#include <stdlib.h>

#include "plan.h"

#define MAX_LANES 32     /* of a unit */
#define PARTNERS_TRIED 6 /* more find hardly any further pairs in the corpus's models */

/* weights.py mirrors this, so even an address takes 64 bits. */
#define POINTER(type, name) union { type *name; int64_t name##_bits; }
typedef struct {
    POINTER(const int8_t, weights);      /* [channel][column] */
    POINTER(const int32_t, columns);     /* [tap][element]; -1 for a weight of 0 */
    POINTER(const int32_t, tap_offsets); /* [tap] */
    POINTER(const int32_t, block_ends);  /* [block], in taps */
    POINTER(const int32_t, starts);      /* [for each block, for the first, for the last][channel] */
    POINTER(km_unit, units);
    POINTER(int32_t, program);
    POINTER(char, packed);
    int64_t channels, column_count, blocks, lanes, element_bytes;
    int64_t widest;                     /* vectors in a unit */
    int64_t group_vectors, group_pitch; /* each group's input lies this many bytes further on */
    int64_t raised_by;                  /* what has been added to every input */
    int64_t limit;                      /* of the weights that meet in 16 bits, or 0 for none */
    int64_t keeps_blocks;
    int64_t lowest, highest; /* results: the range of the offsets in use */
} km_packing;

typedef struct {
    uint32_t lane[MAX_LANES];
    int16_t positive[2 * MAX_LANES], negative[2 * MAX_LANES]; /* sums over two bytes */
    int32_t offset;
} tap;

typedef struct {
    km_packing *job;
    int64_t first, lanes; /* the unit's channels */
    int32_t *program;
    uint32_t *packed;
    tap *singles;
    int64_t single_count;
} writer;

static int gather(const writer *w, int64_t number, tap *t)
{
    const km_packing *job = w->job;
    const int elements = job->element_bytes == 1 ? 4 : 2;
    const int32_t *at = job->columns + number * elements;
    const int64_t pitch = job->column_count, left = job->channels - w->first;
    const int64_t count = left < w->lanes ? left : w->lanes, step = at[1] - at[0];
    const int8_t *row = job->weights + w->first * pitch;
    uint32_t any = 0;
    memset(t->lane, 0, sizeof t->lane);
    if (elements == 4 && at[0] >= 0 && step > 0 && at[2] == at[1] + step && at[3] == at[2] + step) {
        const uint8_t *from = (const uint8_t *)row + at[0];
        for (int64_t i = 0; i < count; i++, from += pitch)
            if (step == 1)
                memcpy(&t->lane[i], from, 4);
            else
                t->lane[i] = from[0] | from[step] << 8 | from[2 * step] << 16 |
                             (uint32_t)from[3 * step] << 24;
    } else {
        const uint32_t mask = elements == 4 ? 0xFF : 0xFFFF;
        for (int e = 0; e < elements; e++)
            for (int64_t i = 0; i < count && at[e] >= 0; i++)
                t->lane[i] |= ((uint32_t)row[i * pitch + at[e]] & mask) << 32 / elements * e;
    }
    for (int i = 0; i < MAX_LANES; i++)
        any |= t->lane[i];
    return any != 0;
}

static void measure(tap *t, int64_t lanes)
{
    int16_t pairs[2 * MAX_LANES];
    memcpy(pairs, t->lane, sizeof pairs);
    for (int64_t i = 0; i < 2 * lanes; i++) {
        const int16_t a = (int8_t)pairs[i], b = (int16_t)(pairs[i] >> 8);
        t->positive[i] = (int16_t)((a > 0 ? a : 0) + (b > 0 ? b : 0));
        t->negative[i] = (int16_t)(t->positive[i] - a - b);
    }
}

static int fit(const writer *w, const tap *a, const tap *b)
{
    const int16_t limit = (int16_t)w->job->limit;
    int16_t room = 0;
    for (int64_t i = 0; i < (limit ? 2 * w->lanes : 0); i++)
        room |= (int16_t)(limit - a->positive[i] - b->positive[i]) |
                (int16_t)(limit - a->negative[i] - b->negative[i]);
    return room >= 0;
}

static void emit(writer *w, const tap *t)
{
    *w->program++ = t->offset;
    if (t->offset < w->job->lowest)
        w->job->lowest = t->offset;
    if (t->offset > w->job->highest)
        w->job->highest = t->offset;
    memcpy(w->packed, t->lane, (size_t)w->lanes * 4);
    w->packed += w->lanes;
}

/* Pairs the tap that stands after the singles with one of them, or makes it one. */
static void place(writer *w)
{
    tap *t = w->singles + w->single_count;
    for (int64_t back = 1; back <= PARTNERS_TRIED && back <= w->single_count; back++)
        if (fit(w, t - back, t)) {
            emit(w, t - back);
            emit(w, t);
            if (back > 1)
                t[-back] = t[-1];
            w->single_count--;
            return;
        }
    w->single_count++;
}

static void add_tap(writer *w, int64_t number, int32_t group_offset, uint32_t *start)
{
    static const tap nothing;
    const km_packing *job = w->job;
    tap *t = w->singles + w->single_count;
    if (!gather(w, number, t))
        return;
    t->offset = job->tap_offsets[number] + group_offset;
    if (job->limit || job->raised_by)
        measure(t, w->lanes);
    for (int64_t i = 0; i < (job->raised_by ? w->lanes : 0); i++) {
        const int16_t *up = t->positive + 2 * i, *down = t->negative + 2 * i;
        start[i] -= (uint32_t)(job->raised_by * (up[0] + up[1] - down[0] - down[1]));
    }
    if (fit(w, t, &nothing)) {
        place(w);
        return;
    }
    const tap whole = *t;
    for (int half = 0; half < 2; half++) { /* with every other weight 0, nothing can saturate */
        t = w->singles + w->single_count;
        *t = whole;
        for (int64_t i = 0; i < w->lanes; i++)
            t->lane[i] &= 0x00FF00FFu << 8 * half;
        measure(t, w->lanes);
        place(w);
    }
}

static void add_starts(const writer *w, uint32_t *start, int row)
{
    const km_packing *job = w->job;
    for (int64_t i = 0; i < w->lanes && w->first + i < job->channels; i++)
        start[i] += (uint32_t)job->starts[row * job->channels + w->first + i];
}

static void write_unit(writer *w, int32_t group_offset)
{
    const km_packing *job = w->job;
    uint32_t *first_start = w->packed, *last_start = NULL;
    for (int64_t block = 0, number = 0; block < job->blocks; block++) {
        int32_t *head = w->program;
        uint32_t *start = memset(w->packed, 0, (size_t)w->lanes * 4);
        w->program += 2;
        w->packed += w->lanes;
        for (w->single_count = 0; number < job->block_ends[block]; number++)
            add_tap(w, number, group_offset, start);
        head[0] = (int32_t)(w->program - head);
        for (int64_t i = 0; i < w->single_count; i++)
            emit(w, w->singles + i);
        head[1] = (int32_t)(w->program - head);
        if (head[1] == 2 && !job->keeps_blocks && (last_start || block + 1 < job->blocks)) {
            w->program = head;
            w->packed = start;
        } else {
            add_starts(w, last_start = start, 0);
        }
    }
    add_starts(w, first_start, 1);
    add_starts(w, last_start, 2);
    *w->program++ = 0;
}

/* Returns the bytes of packed weights, or -1 without memory. The caller has allowed for every tap
 * being split, if there is a limit. */
KM_EXPORT int64_t km_pack(km_packing *job)
{
    int64_t longest = job->block_ends[0];
    for (int64_t block = 1; block < job->blocks; block++)
        if (job->block_ends[block] - job->block_ends[block - 1] > longest)
            longest = job->block_ends[block] - job->block_ends[block - 1];
    writer w = {job, 0, 0, job->program, (uint32_t *)job->packed, NULL, 0};
    if (!(w.singles = malloc((size_t)(2 * longest + 1) * sizeof(tap))))
        return -1;
    const int64_t vectors = (job->channels + job->lanes - 1) / job->lanes;
    for (int64_t vector = 0; vector < vectors;) {
        const int64_t group = vector / job->group_vectors;
        const int alone = vector + 1 == vectors || (vector + 1) % job->group_vectors == 0;
        km_unit *unit = job->units + vector;
        unit->width = alone ? 1 : job->widest;
        unit->program = w.program - job->program;
        unit->weights = (char *)w.packed - job->packed;
        w.first = vector * job->lanes;
        w.lanes = unit->width * job->lanes;
        write_unit(&w, (int32_t)(group * job->group_pitch));
        unit->weight_bytes = (char *)w.packed - job->packed - unit->weights;
        vector += unit->width;
    }
    free(w.singles);
    return (char *)w.packed - job->packed;
}
