/* Dense layers, which run the programs of convolution.h on one pixel. */

/* The units of dense and wide steps are single vectors. `place` is a tap's in its block. */
INLINE const char *tap_weights(const filter *f, int64_t place)
{
    return f->weights + (1 + place - BLOCK_HEAD) * VECTOR_BYTES;
}

INLINE void skip_block(filter *f)
{
    f->weights = tap_weights(f, f->program[BLOCK_END]);
    f->program += f->program[BLOCK_END];
}

/* A dense layer's result has one pixel for each part, which is the sum of one block. Fetching the
 * weights takes longer than any arithmetic on them. */
KERNEL void dense(const km_step *step, char *const *memory, const km_task *task, int64_t vector,
                  vec *tile)
{
    filter f = load_filter(step, memory, vector);
    const char *source = first_byte(&step->source, memory);
    const int form = (int)step->form;
    for (int64_t part = 0; part < task->first + task->count; part++, skip_block(&f)) {
        if (part < task->first)
            continue;
        vec sum = load(f.weights), other = splat(0); /* two in turn, as a product takes long */
        for (int64_t i = BLOCK_HEAD; i < f.program[BLOCK_END]; i++) {
            const char *weights = tap_weights(&f, i);
            PREFETCH((uintptr_t)weights + 4096);
            const vec x = splat(read_int32(source + f.program[i]));
            const vec more = dot(other, x, load(weights), form);
            other = sum;
            sum = more;
        }
        *tile++ = add(sum, other);
    }
}
