/* A pool of threads that shares out numbered tasks. The caller is thread 0, and works too. */
#ifndef VECENV_THREADS_H
#define VECENV_THREADS_H

#include "train/sizes.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

enum { MAX_THREADS = 256 };

typedef struct ThreadPool ThreadPool;

typedef struct {
    void (*run)(void *context, Size task, int thread);
    void *context;
    Size tasks;   /* below 2^31 */
    Size threads; /* the most that the work is worth. The pool may have fewer. */
    bool interruptible;
    bool keeps_subnormals; /* other jobs take them for zero: see flush_subnormals */
} Job;

typedef enum { DONE, NO_MEMORY, INTERRUPTED } Status;

/* During an interruptible job, the caller's thread asks `interrupted` now and then whether to give
 * the job up. NULL if memory is short. If threads cannot be started, the caller does the work
 * that they would have done. */
ThreadPool *pool_new(int threads, bool (*interrupted)(void *argument), void *argument);
void pool_free(ThreadPool *pool);
int pool_size(const ThreadPool *pool);

/* Run every task, in any order. A helper of the last job may also take a task, so `thread` is any
 * of the pool's, whatever `job->threads` is. False if the job was given up. */
bool pool_run(ThreadPool *pool, const Job *job);
/* For a long task to ask between its steps. */
bool pool_cancelled(ThreadPool *pool, int thread);

/* For the benchmark of the serial share, in nanoseconds since the pool was made: how long jobs on
 * several threads have lasted, and how long a thread has worked in those of them whose `threads`
 * was `worth`. A `worth` of MAX_THREADS includes all that are larger. */
int64_t pool_shared_time(const ThreadPool *pool);
int64_t pool_busy_time(const ThreadPool *pool, int thread, int worth);

/* Adam's averages for an unused weight decay to subnormal numbers, which x86 is very slow at. */
#ifdef __x86_64__
static inline unsigned flush_subnormals(void) {
    unsigned mode = _mm_getcsr();
    const unsigned flush_to_zero = 0x8000, denormals_are_zero = 0x0040;
    _mm_setcsr(mode | flush_to_zero | denormals_are_zero);
    return mode;
}
static inline void restore_float_mode(unsigned mode) {
    _mm_setcsr(mode);
}
#else
static inline unsigned flush_subnormals(void) {
    return 0;
}
static inline void restore_float_mode(unsigned mode) {
    (void)mode;
}
#endif

#endif
