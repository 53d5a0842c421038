/* Turns a layer's weights into programs for convolution.h.
 *
 * A tap is four bytes of input at a fixed offset from a window's first byte, and a vector of weights
 * for each vector of the unit. A unit's program lists its blocks and ends with 0. A block is
 *
 *     where its fours of taps end, where its pairs end, where it ends, and each tap's offset
 *
 * and its weights are what its sums start from, then those of the taps. Taps and blocks of zeros are
 * left out, which makes shuffles, dilated kernels and filled-up groups cheap.
 *
 * The x86 byte product adds neighbouring products in 16 bits and saturates. So a tap whose weights
 * would allow that is split in two, and taps share one widening to 32 bits, in pairs or fours,
 * only where their sum fits 16 bits too. */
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
    int32_t offset;
} tap;

/* Taps that are added up in 16 bits. */
typedef struct {
    int16_t positive[2 * MAX_LANES], negative[2 * MAX_LANES]; /* sums of their weights */
    const tap *member[4];
} chain;

typedef struct {
    km_packing *job;
    int64_t first, lanes; /* the unit's channels */
    int32_t *program;
    uint32_t *packed;
    tap *taps; /* of one block */
    chain *chains;
    int64_t tap_count;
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

static void measure(const tap *t, int64_t lanes, chain *c)
{
    int16_t pairs[2 * MAX_LANES];
    memcpy(pairs, t->lane, sizeof pairs);
    for (int64_t i = 0; i < 2 * lanes; i++) {
        const int16_t a = (int8_t)pairs[i], b = (int16_t)(pairs[i] >> 8);
        c->positive[i] = (int16_t)((a > 0 ? a : 0) + (b > 0 ? b : 0));
        c->negative[i] = (int16_t)(c->positive[i] - a - b);
    }
    c->member[0] = t;
}

static int fit(const writer *w, const chain *a, const chain *b)
{
    const int16_t limit = (int16_t)w->job->limit;
    int16_t room = 0;
    for (int64_t i = 0; i < 2 * w->lanes; i++)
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

static void emit_chains(writer *w, const chain *chains, int64_t count, int size)
{
    for (int64_t i = 0; i < count * size; i++)
        emit(w, chains[i / size].member[i % size]);
}

/* Joins chains of `size` taps in twos, into `joined`. Returns how many stay as they are. */
static int64_t join(const writer *w, chain *chains, int64_t count, int size, chain *joined)
{
    int64_t left = 0;
    for (const chain *next = chains; next < chains + count; next++) {
        int64_t back = 1;
        while (back <= PARTNERS_TRIED && back <= left && !fit(w, chains + left - back, next))
            back++;
        if (back > PARTNERS_TRIED || back > left) {
            memmove(chains + left++, next, sizeof *next);
            continue;
        }
        chain *partner = chains + left - back;
        for (int64_t i = 0; i < 2 * w->lanes; i++) {
            joined->positive[i] = (int16_t)(partner->positive[i] + next->positive[i]);
            joined->negative[i] = (int16_t)(partner->negative[i] + next->negative[i]);
        }
        for (int i = 0; i < size; i++) {
            joined->member[i] = partner->member[i];
            joined->member[size + i] = next->member[i];
        }
        joined++;
        if (back > 1)
            *partner = chains[left - 1];
        left--;
    }
    return left;
}

/* Writes the block's taps, and the three ends at its `head`. */
static void write_taps(writer *w, int32_t *head)
{
    const int64_t count = w->tap_count;
    int64_t fours = 0, singles = count % 2;
    if (w->job->limit) {
        chain *pairs = w->chains + count, *longest = pairs + count / 2;
        singles = join(w, w->chains, count, 1, pairs);
        const int64_t paired = (count - singles) / 2, left = join(w, pairs, paired, 2, longest);
        emit_chains(w, longest, fours = (paired - left) / 2, 4);
        emit_chains(w, pairs, left, 2);
        emit_chains(w, w->chains, singles, 1);
    }
    for (int64_t i = 0; i < count && !w->job->limit; i++)
        emit(w, w->taps + i);
    head[FOURS_END] = (int32_t)(BLOCK_HEAD + 4 * fours);
    head[PAIRS_END] = (int32_t)(BLOCK_HEAD + count - singles);
    head[BLOCK_END] = (int32_t)(BLOCK_HEAD + count);
}

static void add_tap(writer *w, int64_t number, int32_t group_offset, uint32_t *start)
{
    static const chain nothing;
    const km_packing *job = w->job;
    tap *t = w->taps + w->tap_count;
    chain *c = w->chains + (job->limit ? w->tap_count : 0);
    if (!gather(w, number, t))
        return;
    w->tap_count++;
    t->offset = job->tap_offsets[number] + group_offset;
    if (job->limit || job->raised_by)
        measure(t, w->lanes, c);
    for (int64_t i = 0; i < (job->raised_by ? w->lanes : 0); i++) {
        const int16_t *up = c->positive + 2 * i, *down = c->negative + 2 * i;
        start[i] -= (uint32_t)(job->raised_by * (up[0] + up[1] - down[0] - down[1]));
    }
    if (!job->limit || fit(w, c, &nothing))
        return;
    t[1] = t[0];
    w->tap_count++;
    for (int half = 0; half < 2; half++) { /* with every other weight 0, nothing can saturate */
        for (int64_t i = 0; i < w->lanes; i++)
            t[half].lane[i] &= 0x00FF00FFu << 8 * half;
        measure(t + half, w->lanes, c + half);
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
        w->program += BLOCK_HEAD;
        w->packed += w->lanes;
        for (w->tap_count = 0; number < job->block_ends[block]; number++)
            add_tap(w, number, group_offset, start);
        write_taps(w, head);
        if (!w->tap_count && !job->keeps_blocks && (last_start || block + 1 < job->blocks)) {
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
    const size_t most = (size_t)(2 * longest + 1);
    writer w = {job, 0, 0, job->program, (uint32_t *)job->packed, malloc(most * sizeof(tap)),
                malloc((job->limit ? 2 * most : 1) * sizeof(chain)), 0};
    const int has_memory = w.taps && w.chains;
    const int64_t vectors = (job->channels + job->lanes - 1) / job->lanes;
    for (int64_t vector = 0; vector < vectors && has_memory;) {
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
    free(w.taps);
    free(w.chains);
    return has_memory ? (char *)w.packed - job->packed : -1;
}
