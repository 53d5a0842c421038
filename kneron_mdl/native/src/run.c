/* Runs a plan, alone or with a pool of threads.
 *
 * Each thread starts on its own share of a step's tasks, so that it mostly reads what it wrote in
 * the step before, and then helps with the others' shares. The caller therefore never waits for a
 * worker that has not arrived. Workers sleep between runs. */
#include <stdlib.h>

#include "plan.h"
#include "system.h"

#define SPINS_BEFORE_GIVING_WAY 256
#define LINGER_SECONDS 200e-6 /* waking costs more than the gap between back-to-back runs */

typedef struct {
    counter value;
    char own_cache_line[128 - sizeof(counter)];
} lone_counter;

typedef struct {
    km_pool *pool;
    int index;
    thread handle;
} worker;

typedef struct {
    const km_kernels *kernels;
    const km_step *steps;
    int64_t count;
    char *const *memory;
    double *ended; /* when each step ended, noted by the thread that ended it; may be NULL */
} job;

struct km_pool {
    int threads, closing;
    worker *workers;
    lone_counter *progress; /* for each step: tasks claimed from each share, then tasks done */
    mutex guard;
    condition wakeup;
    job current;
    counter turn;   /* odd during a run */
    counter inside; /* workers that may be looking at `current` or `progress` */
};

static int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

typedef struct {
    int64_t pixels, vectors, spans, tasks;
} grid;

static grid task_grid(const km_step *step, int lanes)
{
    grid g;
    g.pixels = step->result.rows * step->result.columns;
    g.vectors = divide_up(step->result.channels, lanes);
    g.spans = divide_up(g.vectors, step->span);
    g.tasks = divide_up(g.pixels, step->chunk) * g.spans;
    return g;
}

static void run_task(const job *j, const km_step *step, const grid *g, int64_t index)
{
    km_task task;
    const int64_t chunk = (uint32_t)index / (uint32_t)g->spans;
    task.first = chunk * step->chunk;
    task.row = (uint32_t)task.first / (uint32_t)step->result.columns;
    task.count = g->pixels - task.first < step->chunk ? g->pixels - task.first : step->chunk;
    task.vector = (index - chunk * g->spans) * step->span;
    task.vectors = g->vectors - task.vector < step->span ? g->vectors : task.vector + step->span;
    j->kernels->run(step, j->memory, &task);
}

static void wait_for(counter *c, int64_t value)
{
    for (int spins = 0; fetch(c) != value;) {
        if (spins < SPINS_BEFORE_GIVING_WAY) {
            spins++;
            relax();
        } else {
            give_way();
        }
    }
}

static void share_step(km_pool *pool, const job *j, int64_t number, int self)
{
    const km_step *step = &j->steps[number];
    const grid g = task_grid(step, j->kernels->lanes);
    const int threads = pool->threads;
    lone_counter *claimed = pool->progress + number * (threads + 1);
    counter *done = &claimed[threads].value;
    for (int i = 0; i < threads && (i == 0 || fetch(done) < g.tasks); i++) {
        const int share = (self + i) % threads;
        const int64_t first = divide_up(g.tasks * share, threads);
        const int64_t end = divide_up(g.tasks * (share + 1), threads);
        long finished = 0;
        for (int64_t task; (task = first + fetch_add(&claimed[share].value, 1)) < end; finished++)
            run_task(j, step, &g, task);
        const double time = j->ended ? now() : 0;
        if (finished && fetch_add(done, finished) + finished == g.tasks && j->ended)
            j->ended[number] = time;
    }
    wait_for(done, g.tasks);
}

/* Waits until `turn` has moved on from `seen`; returns 0 once the pool is closing. */
static int await_turn(km_pool *pool, long seen)
{
    for (const double until = now() + LINGER_SECONDS; now() < until; give_way())
        if (fetch(&pool->turn) != seen)
            return 1;
    lock(&pool->guard);
    while (fetch(&pool->turn) == seen && !pool->closing)
        sleep_on(&pool->wakeup, &pool->guard);
    const int open = !pool->closing;
    unlock(&pool->guard);
    return open;
}

static THREAD_RESULT work(void *argument)
{
    const worker *self = argument;
    km_pool *pool = self->pool;
    for (long seen = 0; await_turn(pool, seen);) {
        fetch_add(&pool->inside, 1);
        seen = fetch(&pool->turn);
        if (seen & 1) {
            const job j = pool->current;
            for (int64_t number = 0; number < j.count; number++)
                share_step(pool, &j, number, self->index);
        }
        fetch_add(&pool->inside, -1);
    }
    return 0;
}

KM_EXPORT km_pool *km_pool_open(int threads, int64_t steps)
{
    km_pool *pool = calloc(1, sizeof *pool);
    if (!pool)
        return NULL;
    open_signal(&pool->guard, &pool->wakeup);
    pool->threads = 1;
    pool->workers = calloc((size_t)threads, sizeof(worker));
    pool->progress = calloc((size_t)(steps + 1) * (size_t)(threads + 1), sizeof(lone_counter));
    if (!pool->workers || !pool->progress) {
        km_pool_close(pool);
        return NULL;
    }
    for (; pool->threads < threads; pool->threads++) {
        worker *w = &pool->workers[pool->threads];
        w->pool = pool;
        w->index = pool->threads;
        if (!start_thread(&w->handle, work, w))
            break;
    }
    return pool;
}

KM_EXPORT void km_pool_close(km_pool *pool)
{
    lock(&pool->guard);
    pool->closing = 1;
    wake_all(&pool->wakeup);
    unlock(&pool->guard);
    for (int i = 1; i < pool->threads; i++)
        join_thread(pool->workers[i].handle);
    close_signal(&pool->guard, &pool->wakeup);
    free(pool->progress);
    free(pool->workers);
    free(pool);
}

static void run_together(km_pool *pool, const job *j)
{
    for (int64_t i = 0; i < j->count * (pool->threads + 1); i++)
        pool->progress[i].value = 0;
    pool->current = *j;
    lock(&pool->guard);
    fetch_add(&pool->turn, 1);
    wake_all(&pool->wakeup);
    unlock(&pool->guard);

    for (int64_t number = 0; number < j->count; number++)
        share_step(pool, j, number, 0);

    fetch_add(&pool->turn, 1);
    wait_for(&pool->inside, 0);
}

static void run_alone(const job *j)
{
    for (int64_t number = 0; number < j->count; number++) {
        const grid g = task_grid(&j->steps[number], j->kernels->lanes);
        for (int64_t task = 0; task < g.tasks; task++)
            run_task(j, &j->steps[number], &g, task);
        if (j->ended)
            j->ended[number] = now();
    }
}

KM_EXPORT void km_run(const km_kernels *kernels, const km_step *steps, int64_t count,
                      char *const *memory, km_pool *pool, double *seconds)
{
    const job j = {kernels, steps, count, memory, seconds};
    const double start = seconds ? now() : 0;
    if (pool)
        run_together(pool, &j);
    else
        run_alone(&j);
    for (int64_t number = count - 1; seconds && number >= 0; number--)
        seconds[number] -= number ? seconds[number - 1] : start;
}
