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
#include "depthwise.h"
#include "moves.h"
#include "scalar.h"

KERNEL void run_task(const km_step *step, char *const *memory, const km_task *task)
{
    vec tile[TILE_SIZE];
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
    } else if (step->kind == STEP_CONV) {
        convolve(step, memory, task);
    } else {
        for (int64_t vector = task->vector; vector < task->vectors; vector++) {
            if (step->kind == STEP_DEPTHWISE)
                depthwise(step, memory, task, vector, tile);
            else if (step->kind == STEP_DENSE)
                dense(step, memory, task, vector, tile);
            else if (step->kind == STEP_TOTAL)
                global_total(step, memory, vector, tile);
            else if (step->kind != STEP_FINISH)
                wide_sums(step, memory, task, vector, tile);
            finish(step, memory, task, vector, tile);
        }
    }
}

const km_kernels KERNELS = {NAME, LANES, TILE_PIXELS, UNSIGNED_BYTES, SATURATING_BYTES, run_task,
                            quantize};
