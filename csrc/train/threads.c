/* Each thread has a range of the tasks, so that from job to job the same data meets the same cache,
 * and takes from the others' ranges when its own is empty. The caller waits only for tasks that are
 * under way, never for a helper that is asleep or has no core.
 */
#define _GNU_SOURCE
#include "threads.h"

#include "clock.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define HOLD_NS 20000    /* a waiter holds its core this long, and then yields it */
#define AWAKE_NS 500000  /* an idle helper sleeps after this, which outlasts a cheap env step */
#define POLL_NS 50000000 /* between calls of `interrupted` */
#define STACK_BYTES (8 << 20) /* as the main thread has: a port may count on that */

/* One thread of the pool. */
typedef struct {
    alignas(CACHE_LINE) _Atomic uint64_t range; /* of its tasks: see range_of */
    alignas(CACHE_LINE) _Atomic uint64_t calls; /* how many jobs it has been asked to join */
    _Atomic bool sleeping;
    pthread_cond_t wake;
    pthread_t handle;
    ThreadPool *pool;
    alignas(CACHE_LINE) int64_t busy[MAX_THREADS + 1]; /* see pool_busy_time */
} Member;

struct ThreadPool {
    /* A helper reads it only while it holds a task, and the caller then cannot move on. */
    Job job;
    bool (*interrupted)(void *argument);
    void *argument;
    int size;
    pid_t owner;
    _Atomic int joined; /* how many members the present job has */
    _Atomic bool cancelled, closing;
    pthread_mutex_t lock;
    alignas(CACHE_LINE) _Atomic Size finished;
    alignas(CACHE_LINE) int64_t next_poll, shared_time; /* the caller's */
    Member members[];
};

static void relax(int64_t spun) {
    if (spun > HOLD_NS) sched_yield();
#ifdef __x86_64__
    _mm_pause();
#endif
}

static uint64_t range_of(uint64_t next, uint64_t end) {
    return end << 32 | next;
}

/* The first task left in a member's range, or the last, or -1. Others take the last, which leaves
 * each thread with consecutive tasks. */
static Size claim(Member *member, bool first) {
    uint64_t range = member->range;
    while (true) {
        const uint64_t next = (uint32_t)range, end = range >> 32;
        if (next >= end) return -1;
        const uint64_t left = first ? range_of(next + 1, end) : range_of(next, end - 1);
        if (atomic_compare_exchange_weak(&member->range, &range, left))
            return first ? next : end - 1;
    }
}

static void run_task(ThreadPool *pool, Size task, int thread) {
    if (pool_cancelled(pool, thread)) return;
    const Job *job = &pool->job;
    if (job->keeps_subnormals) {
        job->run(job->context, task, thread);
        return;
    }
    const unsigned mode = flush_subnormals();
    job->run(job->context, task, thread);
    restore_float_mode(mode);
}

static void work(ThreadPool *pool, int thread) {
    const int64_t start = now();
    Size done = 0;
    for (int k = 0; k < pool->joined; k++) {
        const int owner = (thread + k) % pool->joined;
        for (Size task; (task = claim(&pool->members[owner], owner == thread)) >= 0; done++) {
            run_task(pool, task, thread);
        }
    }
    if (!done) return;
    pool->members[thread].busy[min_size(pool->job.threads, MAX_THREADS)] += now() - start;
    pool->finished += done;
}

static void await_call(Member *self, uint64_t seen) {
    for (int64_t start = now(), spun = 0; spun < AWAKE_NS; spun = now() - start) {
        if (self->calls != seen) return;
        relax(spun);
    }
    pthread_mutex_lock(&self->pool->lock);
    self->sleeping = true;
    while (self->calls == seen) pthread_cond_wait(&self->wake, &self->pool->lock);
    self->sleeping = false;
    pthread_mutex_unlock(&self->pool->lock);
}

static void *help(void *argument) {
    Member *self = argument;
    for (uint64_t seen = 0;;) {
        await_call(self, seen);
        seen = self->calls;
        if (self->pool->closing) return NULL;
        work(self->pool, (int)(self - self->pool->members));
    }
}

static void call(ThreadPool *pool, Member *member) {
    member->calls++;
    /* A forked child has none of the helpers, and may have been given a lock that is held. */
    if (!member->sleeping || getpid() != pool->owner) return;
    pthread_mutex_lock(&pool->lock);
    pthread_mutex_unlock(&pool->lock); /* it is now either waiting or past the wait */
    pthread_cond_signal(&member->wake);
}

bool pool_cancelled(ThreadPool *pool, int thread) {
    if (thread == 0 && pool->job.interruptible && !pool->cancelled && now() > pool->next_poll) {
        pool->cancelled = pool->interrupted(pool->argument);
        pool->next_poll = now() + POLL_NS;
    }
    return pool->cancelled;
}

static void run_shared(ThreadPool *pool, int joined) {
    const Size tasks = pool->job.tasks;
    const int64_t began = now();
    pool->finished = 0;
    pool->joined = joined;
    for (int k = 0; k < joined; k++) {
        pool->members[k].range = range_of(cut(tasks, joined, k), cut(tasks, joined, k + 1));
    }
    for (int k = 1; k < joined; k++) call(pool, &pool->members[k]);
    work(pool, 0);
    const int64_t start = now();
    while (pool->finished < tasks) {
        relax(now() - start);
        pool_cancelled(pool, 0); /* so that a signal is noticed while the others finish */
    }
    pool->shared_time += now() - began;
}

bool pool_run(ThreadPool *pool, const Job *job) {
    const Size joined = min_size(min_size(job->threads, job->tasks), pool->size);
    pool->job = *job;
    pool->cancelled = false;
    if (joined > 1) {
        run_shared(pool, (int)joined);
    } else {
        /* Not through a range, from which a helper of the last job might still take. */
        for (Size task = 0; task < job->tasks; task++) run_task(pool, task, 0);
    }
    return !pool->cancelled;
}

int pool_size(const ThreadPool *pool) {
    return pool->size;
}

int64_t pool_shared_time(const ThreadPool *pool) {
    return pool->shared_time;
}

int64_t pool_busy_time(const ThreadPool *pool, int thread, int worth) {
    return pool->members[thread].busy[worth];
}

ThreadPool *pool_new(int threads, bool (*interrupted)(void *argument), void *argument) {
    size_t bytes = sizeof(ThreadPool) + threads * sizeof(Member);
    ThreadPool *pool = aligned_alloc(alignof(ThreadPool), bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->owner = getpid();
    pool->interrupted = interrupted;
    pool->argument = argument;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_mutex_init(&pool->lock, NULL);
    /* Helpers inherit this mask, and so leave signals to Python's threads. Those of a crash must
     * still reach their handler. */
    sigset_t all, before;
    sigfillset(&all);
    const int crashes[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};
    for (size_t k = 0; k < sizeof crashes / sizeof *crashes; k++) sigdelset(&all, crashes[k]);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pool->size = 1; pool->size < threads; pool->size++) {
        Member *member = &pool->members[pool->size];
        member->pool = pool;
        pthread_cond_init(&member->wake, NULL);
        if (pthread_create(&member->handle, &attributes, help, member)) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return pool;
}

void pool_free(ThreadPool *pool) {
    if (pool && pool->owner == getpid()) {
        pool->closing = true;
        for (int k = 1; k < pool->size; k++) call(pool, &pool->members[k]);
        for (int k = 1; k < pool->size; k++) {
            pthread_join(pool->members[k].handle, NULL);
            pthread_cond_destroy(&pool->members[k].wake);
        }
        pthread_mutex_destroy(&pool->lock);
    }
    free(pool);
}
