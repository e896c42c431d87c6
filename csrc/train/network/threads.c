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

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#define HOLD_NS 20000    /* a waiter holds its core this long, and then yields it */
#define AWAKE_NS 500000  /* an idle helper sleeps after this, which outlasts a cheap env step */
#define POLL_NS 50000000 /* between calls of Job.interrupted */

typedef struct {
    alignas(64) _Atomic uint64_t range; /* the end in the high half, the next task in the low */
    alignas(64) _Atomic uint64_t calls; /* how many jobs it has been asked to join */
    _Atomic bool sleeping;
    pthread_cond_t wake;
    pthread_t handle;
    ThreadPool *pool;
} Member;

struct ThreadPool {
    /* A helper reads it only while it holds a task, and the caller then cannot move on. */
    Job job;
    int64_t next_poll;
    int size;
    pid_t owner;
    _Atomic int joined; /* how many members the present job has */
    _Atomic bool cancelled, closing;
    pthread_mutex_t lock;
    alignas(64) _Atomic Size finished;
    Member members[];
};

static void relax(int64_t spun) {
    if (spun > HOLD_NS) sched_yield();
#ifdef __x86_64__
    _mm_pause();
#endif
}

/* Adam's averages for an unused weight decay to subnormal numbers, which x86 is very slow at. */
#ifdef __x86_64__
static unsigned flush_subnormals(void) {
    unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | 0x8040);
    return mode;
}
static void restore_float_mode(unsigned mode) {
    _mm_setcsr(mode);
}
#else
static unsigned flush_subnormals(void) {
    return 0;
}
static void restore_float_mode(unsigned mode) {
    (void)mode;
}
#endif

/* The next task of a member's range, or -1. */
static Size claim(Member *member) {
    uint64_t range = member->range;
    while ((uint32_t)range < range >> 32) {
        if (atomic_compare_exchange_weak(&member->range, &range, range + 1)) return (uint32_t)range;
    }
    return -1;
}

static void work(ThreadPool *pool, int thread) {
    Size done = 0;
    for (int k = 0; k < pool->joined; k++) {
        int joined = pool->joined;
        Member *member = &pool->members[(thread + k) % joined];
        for (Size task; (task = claim(member)) >= 0; done++) {
            if (!pool->cancelled) pool->job.run(pool->job.context, task, thread);
        }
    }
    if (done) pool->finished += done;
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
    flush_subnormals();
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
    if (thread == 0 && pool->job.interrupted && !pool->cancelled && now() > pool->next_poll) {
        pool->cancelled = pool->job.interrupted(pool->job.argument);
        pool->next_poll = now() + POLL_NS;
    }
    return pool->cancelled;
}

bool pool_run(ThreadPool *pool, const Job *job) {
    int joined = job->threads < pool->size ? job->threads : pool->size;
    if (joined > job->tasks) joined = (int)job->tasks;
    if (joined < 1) joined = 1;
    unsigned mode = flush_subnormals();
    pool->job = *job;
    pool->next_poll = now() + POLL_NS;
    pool->cancelled = false;
    if (joined == 1) {
        /* Not through a range, from which a helper of the last job might still take. */
        for (Size task = 0; task < job->tasks && !pool->cancelled; task++) {
            job->run(job->context, task, 0);
        }
    } else {
        pool->finished = 0;
        pool->joined = joined;
        for (int k = 0; k < joined; k++) {
            uint64_t start = job->tasks * k / joined, end = job->tasks * (k + 1) / joined;
            pool->members[k].range = end << 32 | start;
        }
        for (int k = 1; k < joined; k++) call(pool, &pool->members[k]);
        work(pool, 0);
        for (int64_t start = now(); pool->finished < job->tasks; pool_cancelled(pool, 0)) {
            relax(now() - start);
        }
    }
    restore_float_mode(mode);
    return !pool->cancelled;
}

ThreadPool *pool_new(int threads) {
    size_t bytes = sizeof(ThreadPool) + threads * sizeof(Member);
    ThreadPool *pool = aligned_alloc(alignof(ThreadPool), bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->owner = getpid();
    pthread_mutex_init(&pool->lock, NULL);
    /* Helpers inherit this mask, and so leave signals to Python's threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pool->size = 1; pool->size < threads; pool->size++) {
        Member *member = &pool->members[pool->size];
        member->pool = pool;
        pthread_cond_init(&member->wake, NULL);
        if (pthread_create(&member->handle, NULL, help, member)) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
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
