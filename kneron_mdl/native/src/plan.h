/* A plan is a list of steps over numbered buffers. plan.py mirrors these records, and Python has
 * checked every size in them, so the kernels check nothing. */
#ifndef KM_PLAN_H
#define KM_PLAN_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define KM_INTERFACE 5 /* changes whenever a record or a table's layout does */
#define KM_MAX_CHUNK 112

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
#error "the kernels are for little-endian processors"
#endif

#if defined(_WIN32)
#define KM_EXPORT __declspec(dllexport)
#else
#define KM_EXPORT __attribute__((visibility("default")))
#endif

#if defined(__x86_64__) || (defined(_M_X64) && !defined(_M_ARM64EC))
#define KM_X86 1
#if (defined(__clang__) ? __clang_major__ >= 13 : __GNUC__ >= 11) || _MSC_VER >= 1930
#ifndef KM_NO_VNNI /* setup.py's second attempt */
#define KM_VNNI 1
#endif
#endif
#elif defined(__aarch64__)
#define KM_NEON 1
#endif

/* Pitches and the offset are in bytes. Only a copy accepts channels that are not adjacent. */
typedef struct {
    int64_t buffer, offset, element_bytes;
    int64_t rows, columns, channels;
    int64_t row_pitch, pixel_pitch, channel_pitch;
} km_tensor;

enum { OP_LOAD, OP_STAGE, OP_LEAKY, OP_WIDE, OP_WIDE_LEAKY, OP_ADD, OP_ADD_LOADED, OP_STORE };

/* How much of a stage is needed: those that are left out are neutral. */
enum { NOTHING, SHIFTS, ADDS, MULTIPLIES };

/* One operation of a step's finish, on one of two tiles of int32 values. */
typedef struct {
    int64_t kind, tile;
    int64_t table; /* [vector][factor, offset, shift, low, high][lane] */
    int64_t terms, clips;
    km_tensor source;
} km_op;

enum {
    STEP_COPY,
    STEP_MAX_POOL,
    STEP_RESAMPLE,
    STEP_GATHER,
    STEP_LOOK_UP,
    STEP_SPREAD,
    STEP_FINISH,
    STEP_TOTAL,
    STEP_CONV,
    STEP_DEPTHWISE,
    STEP_DENSE,
    STEP_WIDE_CONV,
    STEP_WIDE_DENSE
};

/* What a kernel reads at a time: four int8 or two int16 for all lanes, or one or four int8 for each.
 * The 3x3 depthwise kernel may also raise its int8 by 128. */
enum { BYTES, WORDS, DIAGONALS, OWN_BYTES, RAISED_BYTES };

/* The start of each block of a program; see weights.c. */
enum { FOURS_END, PAIRS_END, BLOCK_END, BLOCK_HEAD };

/* For each vector of a layer's channels: the unit that starts there, if `width` is not 0. */
typedef struct {
    int64_t width, program, weights, weight_bytes;
} km_unit;

/* A task makes `chunk` pixels by `span` vectors of channels of the result. */
typedef struct {
    int64_t kind;
    km_tensor source, result;
    int64_t chunk, span;
    int64_t kernel_rows, kernel_columns, row_stride, column_stride, top, left, fill;
    int64_t weights, program, units; /* see weights.c */
    int64_t table;                   /* mostly [vector][row][lane]; each kernel names its rows */
    int64_t form, separate;
    int64_t reach[2]; /* only for Python's checks */
    int64_t ops, op_count;
} km_step;

typedef struct {
    int64_t first, count;    /* pixels */
    int64_t row;             /* of the first pixel */
    int64_t vector, vectors; /* channels, as the first vector and the one after the last */
} km_task;

typedef struct {
    const char *name;
    int lanes;
    int tile_pixels;    /* a convolution's task should be a multiple of this */
    int unsigned_bytes; /* byte products take an unsigned input */
    int saturating_bytes; /* and saturate in pairs */
    void (*run)(const km_step *step, char *const *memory, const km_task *task);
    int (*quantize)(const float *x, int8_t *q, int64_t count, float factor, int ties_away);
} km_kernels;

/* The instruction sets that this processor runs, fastest first; NULL after the last. */
KM_EXPORT const km_kernels *km_instruction_set(int index);

typedef struct km_pool km_pool;
KM_EXPORT km_pool *km_pool_open(int threads, int64_t steps);
KM_EXPORT void km_pool_close(km_pool *pool);

/* `pool` and `seconds` (one entry a step) may be NULL. */
KM_EXPORT void km_run(const km_kernels *kernels, const km_step *steps, int64_t count,
                      char *const *memory, km_pool *pool, double *seconds);

#endif
