/* From a tile of sums to stored integers. A stage is limit((x * factor + offset) >> shift). */

#define STAGE_ROWS 5

typedef struct {
    vec factor, offset, shift, low, high;
} stage;

INLINE stage load_stage(const km_op *op, char *const *memory, int64_t vector)
{
    const int32_t *table = (const int32_t *)memory[op->table] + vector * STAGE_ROWS * LANES;
    stage s;
    s.factor = load(table);
    s.offset = load(table + LANES);
    s.shift = load(table + 2 * LANES);
    s.low = load(table + 3 * LANES);
    s.high = load(table + 4 * LANES);
    return s;
}

INLINE vec rescale(vec x, const stage *s, int terms)
{
    if (terms == MULTIPLIES)
        x = multiply(x, s->factor);
    if (terms >= ADDS)
        x = add(x, s->offset);
    return terms == NOTHING ? x : shift_right(x, s->shift);
}

INLINE vec staged(vec x, const stage *s, int terms, int clips)
{
    x = rescale(x, s, terms);
    return clips ? limit(x, s->low, s->high) : x;
}

/* Calls `loop(..., terms, clips)` with both as constants. */
#define SPECIALISED(op, loop, ...)                            \
    switch (2 * (op)->terms + (op)->clips) {                  \
    case 2 * NOTHING: loop(__VA_ARGS__, NOTHING, 0); break;   \
    case 2 * NOTHING + 1: loop(__VA_ARGS__, NOTHING, 1); break; \
    case 2 * SHIFTS: loop(__VA_ARGS__, SHIFTS, 0); break;     \
    case 2 * SHIFTS + 1: loop(__VA_ARGS__, SHIFTS, 1); break; \
    case 2 * ADDS: loop(__VA_ARGS__, ADDS, 0); break;         \
    case 2 * ADDS + 1: loop(__VA_ARGS__, ADDS, 1); break;     \
    case 2 * MULTIPLIES: loop(__VA_ARGS__, MULTIPLIES, 0); break; \
    default: loop(__VA_ARGS__, MULTIPLIES, 1);                \
    }

INLINE void apply_stage(vec *tile, int64_t count, stage s, int terms, int clips)
{
    IN_FOURS for (int64_t i = 0; i < count; i++)
        tile[i] = staged(tile[i], &s, terms, clips);
}

/* Without `clips` the slope lies between 0 and 1, so it raises exactly the negative values. */
INLINE void apply_leaky(vec *tile, int64_t count, stage s, int terms, int clips)
{
    IN_FOURS for (int64_t i = 0; i < count; i++) {
        const vec x = tile[i], sloped = rescale(x, &s, terms);
        tile[i] = clips ? limit(replace_negative(x, sloped), s.low, s.high) : larger(x, sloped);
    }
}

/* A stage whose products may not fit into 32 bits; its table is int64. */
KERNEL void apply_wide(vec *tile, int64_t count, const void *tables, int64_t vector, int leaky)
{
    const int64_t *table = (const int64_t *)tables + vector * STAGE_ROWS * LANES;
    for (int64_t i = 0; i < count; i++) {
        int32_t lanes[LANES];
        memcpy(lanes, &tile[i], sizeof lanes);
        for (int lane = 0; lane < LANES; lane++) {
            const int64_t *t = table + lane;
            int64_t x = lanes[lane];
            if (!leaky || x < 0)
                x = (int64_t)((uint64_t)x * (uint64_t)t[0] + (uint64_t)t[LANES]) >> t[2 * LANES];
            lanes[lane] = (int32_t)limit_wide(x, t[3 * LANES], t[4 * LANES]);
        }
        tile[i] = load(lanes);
    }
}

INLINE char *tile_address(const km_tensor *tensor, char *const *memory, int64_t pixel,
                          int64_t vector)
{
    return first_byte(tensor, memory) + pixel * tensor->pixel_pitch +
           vector * LANES * tensor->element_bytes;
}

INLINE vec load_elements(const char *p, int64_t bytes)
{
    return bytes == 1 ? load_bytes(p) : load_words(p);
}

INLINE void load_tile(vec *tile, int64_t count, const char *p, int64_t pitch, int bytes)
{
    IN_FOURS for (int64_t i = 0; i < count; i++)
        tile[i] = load_elements(p + i * pitch, bytes);
}

INLINE void add_loaded(vec *tile, int64_t count, const char *p, int64_t pitch, stage s, int terms,
                       int clips)
{
    IN_FOURS for (int64_t i = 0; i < count; i++)
        tile[i] = add(tile[i], staged(load_bytes(p + i * pitch), &s, terms, clips));
}

INLINE void store_byte_tile(const vec *tile, int64_t count, char *p, int64_t pitch, stage s,
                            int terms)
{
    vec four[4];
    for (; count >= 4; count -= 4, tile += 4, p += 4 * pitch) {
        UNROLLED for (int n = 0; n < 4; n++)
            four[n] = rescale(tile[n], &s, terms);
        store_bytes(p, pitch, four, s.low, s.high);
    }
    for (; count; count--, tile++, p += pitch) {
        four[0] = four[1] = four[2] = four[3] = rescale(*tile, &s, terms);
        store_bytes(p, 0, four, s.low, s.high);
    }
}

INLINE void store_tile(const vec *tile, int64_t count, char *p, const km_tensor *result, stage s,
                       int terms)
{
    const int64_t pitch = result->pixel_pitch;
    if (result->element_bytes == 2) {
        for (int64_t i = 0; i < count; i++)
            store_words(p + i * pitch, limit(rescale(tile[i], &s, MULTIPLIES), s.low, s.high));
    } else if (terms == MULTIPLIES) {
        store_byte_tile(tile, count, p, pitch, s, MULTIPLIES);
    } else if (terms == ADDS) {
        store_byte_tile(tile, count, p, pitch, s, ADDS);
    } else {
        store_byte_tile(tile, count, p, pitch, s, SHIFTS);
    }
}

/* The operations from `op` to before `end`, for one vector of channels. */
KERNEL void apply_ops(const km_step *step, char *const *memory, const km_task *task, int64_t vector,
                      vec *sums, const km_op *op, const km_op *end)
{
    vec operand[KM_MAX_CHUNK];
    const int64_t count = task->count;
    for (; op < end; op++) {
        vec *tile = op->tile ? operand : sums;
        const char *source = tile_address(&op->source, memory, task->first, vector);
        switch (op->kind) {
        case OP_LOAD:
            if (op->source.element_bytes == 1)
                load_tile(tile, count, source, op->source.pixel_pitch, 1);
            else
                load_tile(tile, count, source, op->source.pixel_pitch, 2);
            break;
        case OP_STAGE:
            SPECIALISED(op, apply_stage, tile, count, load_stage(op, memory, vector));
            break;
        case OP_ADD_LOADED:
            SPECIALISED(op, add_loaded, sums, count, source, op->source.pixel_pitch,
                        load_stage(op, memory, vector));
            break;
        case OP_LEAKY:
            if (op->clips)
                apply_leaky(tile, count, load_stage(op, memory, vector), MULTIPLIES, 1);
            else if (op->terms == MULTIPLIES)
                apply_leaky(tile, count, load_stage(op, memory, vector), MULTIPLIES, 0);
            else
                apply_leaky(tile, count, load_stage(op, memory, vector), ADDS, 0);
            break;
        case OP_WIDE:
        case OP_WIDE_LEAKY:
            apply_wide(tile, count, memory[op->table], vector, op->kind == OP_WIDE_LEAKY);
            break;
        case OP_ADD:
            IN_FOURS for (int64_t i = 0; i < count; i++)
                sums[i] = add(sums[i], operand[i]);
            break;
        default:
            store_tile(sums, count, tile_address(&step->result, memory, task->first, vector),
                       &step->result, load_stage(op, memory, vector), (int)op->terms);
        }
    }
}

#ifdef SPANS_VECTORS
/* The last stage of two or four neighbouring vectors, whose bytes make one vector of results. */
typedef struct {
    stage each[4];
    vec low, high;
} joint_stage;

INLINE joint_stage load_joint_stage(const km_op *op, char *const *memory, int64_t vector, int width)
{
    joint_stage j;
    UNROLLED for (int n = 0; n < 4; n++)
        j.each[n] = load_stage(op, memory, vector + n % width);
    j.low = as_bytes(j.each[0].low, j.each[1].low, j.each[2].low, j.each[3].low);
    j.high = as_bytes(j.each[0].high, j.each[1].high, j.each[2].high, j.each[3].high);
    return j;
}

INLINE vec joint_bytes(vec a, vec b, vec c, vec d, const joint_stage *j, int terms)
{
    const vec bytes = as_bytes(rescale(a, &j->each[0], terms), rescale(b, &j->each[1], terms),
                               rescale(c, &j->each[2], terms), rescale(d, &j->each[3], terms));
    return limit_bytes(bytes, j->low, j->high);
}

INLINE void store_jointly(const vec *t, int64_t count, char *p, int64_t pitch, joint_stage j,
                          int width, int terms)
{
    const vec *u = t + TILE_SIZE, *v = u + TILE_SIZE, *w = v + TILE_SIZE;
    int64_t i = 0;
    for (; width == 2 && i + 1 < count; i += 2, p += 2 * pitch)
        store_apart(p, p + pitch, joint_bytes(t[i], u[i], t[i + 1], u[i + 1], &j, terms));
    if (width == 2 && i < count)
        store_apart(p, p, joint_bytes(t[i], u[i], t[i], u[i], &j, terms));
    for (; width == 4 && i < count; i++, p += pitch) {
        const vec bytes = joint_bytes(t[i], u[i], v[i], w[i], &j, terms);
        memcpy(p, &bytes, sizeof bytes);
    }
}

INLINE void store_tiles(const km_step *step, char *const *memory, const km_task *task,
                        int64_t vector, const vec *tiles, const km_op *op, int width)
{
    char *p = tile_address(&step->result, memory, task->first, vector);
    const int64_t count = task->count, pitch = step->result.pixel_pitch;
    const joint_stage j = load_joint_stage(op, memory, vector, width);
    if (op->terms == MULTIPLIES)
        store_jointly(tiles, count, p, pitch, j, width, MULTIPLIES);
    else if (op->terms == ADDS)
        store_jointly(tiles, count, p, pitch, j, width, ADDS);
    else
        store_jointly(tiles, count, p, pitch, j, width, SHIFTS);
}
#endif

/* For `width` vectors of channels, whose tiles are TILE_SIZE apart. */
KERNEL void finish(const km_step *step, char *const *memory, const km_task *task, int64_t vector,
                   vec *tiles, int64_t width)
{
    const km_op *ops = (const km_op *)memory[step->ops], *end = ops + step->op_count;
#ifdef SPANS_VECTORS
    const int jointly = width > 1 && step->result.element_bytes == 1;
    end -= jointly;
#endif
    for (int64_t v = 0; v < width && ops < end; v++)
        apply_ops(step, memory, task, vector + v, tiles + v * TILE_SIZE, ops, end);
#ifdef SPANS_VECTORS
    if (jointly && width == 2)
        store_tiles(step, memory, task, vector, tiles, end, 2);
    else if (jointly)
        store_tiles(step, memory, task, vector, tiles, end, 4);
#endif
}
