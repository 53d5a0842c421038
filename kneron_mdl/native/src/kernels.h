/* The kernels, written once over the vector layer of the file that includes this one.
 *
 * A kernel that computes leaves int32 sums in a tile: one vector of channels for each pixel of the
 * task. `finish` takes them from there to the stored integers. */

#define VECTOR_BYTES (4 * LANES)
#define TILE_SIZE (KM_MAX_CHUNK + TILE_PIXELS)

INLINE char *first_byte(const km_tensor *tensor, char *const *memory)
{
    return memory[tensor->buffer] + tensor->offset;
}

INLINE vec limit(vec a, vec low, vec high) { return smaller(larger(a, low), high); }

INLINE int64_t limit_wide(int64_t x, int64_t low, int64_t high) { return MIN(MAX(x, low), high); }

#ifndef HAS_ACCUMULATE
#define accumulate add
#endif

#include "finish.h"

#include "convolution.h"
#include "dense.h"
#include "depthwise.h"
#include "moves.h"
#include "scalar.h"

KERNEL void sum_and_finish(const km_step *step, char *const *memory, const km_task *task)
{
    vec tiles[4 * TILE_SIZE];
    for (int64_t vector = task->vector, width; vector < task->vectors; vector += width) {
        const int64_t left = task->vectors - vector;
        width = left >= 4 ? 4 : left >= 2 ? 2 : 1;
        if (step->kind == STEP_DEPTHWISE)
            depthwise(step, memory, task, vector, tiles, width);
        for (int64_t v = 0; v < width; v++) {
            if (step->kind == STEP_DENSE)
                dense(step, memory, task, vector + v, tiles + v * TILE_SIZE);
            else if (step->kind == STEP_TOTAL)
                global_total(step, memory, vector + v, tiles + v * TILE_SIZE);
            else if (step->kind == STEP_WIDE_CONV || step->kind == STEP_WIDE_DENSE)
                wide_sums(step, memory, task, vector + v, tiles + v * TILE_SIZE);
        }
        finish(step, memory, task, vector, tiles, width);
    }
}

KERNEL void run_task(const km_step *step, char *const *memory, const km_task *task)
{
    if (step->kind == STEP_COPY) {
        copy(step, memory, task);
    } else if (step->kind == STEP_MAX_POOL) {
        max_pool(step, memory, task);
    } else if (step->kind == STEP_RESAMPLE) {
        resample(step, memory, task);
    } else if (step->kind == STEP_LOOK_UP) {
        look_up(step, memory, task);
    } else if (step->kind == STEP_GATHER) {
        gather(step, memory);
    } else if (step->kind == STEP_SPREAD) {
        spread(step, memory, task);
    } else if (step->kind == STEP_CONV) {
        convolve(step, memory, task);
    } else {
        sum_and_finish(step, memory, task);
    }
}

const km_kernels KERNELS = {NAME, LANES, TILE_PIXELS, UNSIGNED_BYTES, SATURATING_BYTES, run_task,
                            quantize};
