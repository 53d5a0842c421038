/* Threads, atomic counters and the clock, on Windows and on POSIX. */
#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include <process.h>

typedef HANDLE thread;
typedef SRWLOCK mutex;
typedef CONDITION_VARIABLE condition;
typedef volatile LONG counter;
#define THREAD_RESULT unsigned __stdcall

static int start_thread(thread *t, unsigned(__stdcall *body)(void *), void *argument)
{
    *t = (HANDLE)_beginthreadex(NULL, 0, body, argument, 0, NULL);
    return *t != NULL;
}
static void join_thread(thread t)
{
    WaitForSingleObject(t, INFINITE);
    CloseHandle(t);
}
static void open_signal(mutex *m, condition *c)
{
    InitializeSRWLock(m);
    InitializeConditionVariable(c);
}
static void close_signal(mutex *m, condition *c) { (void)m, (void)c; }
static void lock(mutex *m) { AcquireSRWLockExclusive(m); }
static void unlock(mutex *m) { ReleaseSRWLockExclusive(m); }
static void sleep_on(condition *c, mutex *m) { SleepConditionVariableSRW(c, m, INFINITE, 0); }
static void wake_all(condition *c) { WakeAllConditionVariable(c); }
static void give_way(void) { SwitchToThread(); }
static void relax(void) { YieldProcessor(); }
static long fetch_add(counter *c, long amount) { return InterlockedExchangeAdd(c, amount); }
static long fetch(counter *c)
{
    long value = *c;
    MemoryBarrier();
    return value;
}
static double now(void)
{
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return (double)ticks.QuadPart / (double)rate.QuadPart;
}

#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

typedef pthread_t thread;
typedef pthread_mutex_t mutex;
typedef pthread_cond_t condition;
typedef int32_t counter;
#define THREAD_RESULT void *

static int start_thread(thread *t, void *(*body)(void *), void *argument)
{
    /* Signals must keep reaching Python's threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int started = pthread_create(t, NULL, body, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}
static void join_thread(thread t) { pthread_join(t, NULL); }
static void open_signal(mutex *m, condition *c)
{
    pthread_mutex_init(m, NULL);
    pthread_cond_init(c, NULL);
}
static void close_signal(mutex *m, condition *c)
{
    pthread_cond_destroy(c);
    pthread_mutex_destroy(m);
}
static void lock(mutex *m) { pthread_mutex_lock(m); }
static void unlock(mutex *m) { pthread_mutex_unlock(m); }
static void sleep_on(condition *c, mutex *m) { pthread_cond_wait(c, m); }
static void wake_all(condition *c) { pthread_cond_broadcast(c); }
static void give_way(void) { sched_yield(); }
static void relax(void)
{
#if defined(KM_X86)
    __builtin_ia32_pause();
#elif defined(KM_NEON)
    __asm__ volatile("yield");
#endif
}
static long fetch_add(counter *c, long amount)
{
    return __atomic_fetch_add(c, (int32_t)amount, __ATOMIC_SEQ_CST);
}
static long fetch(counter *c) { return __atomic_load_n(c, __ATOMIC_SEQ_CST); }
static double now(void)
{
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (double)t.tv_sec + 1e-9 * (double)t.tv_nsec;
}
#endif
