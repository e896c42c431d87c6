/* A pool of threads that shares out numbered tasks. The caller is thread 0, and works too. */
#ifndef VECENV_THREADS_H
#define VECENV_THREADS_H

#include "train/kernels/kernels.h"

enum { MAX_THREADS = 64 };

typedef struct ThreadPool ThreadPool;

typedef struct {
    void (*run)(void *context, Size task, int thread);
    void *context;
    Size tasks; /* below 2^31 */
    int threads;
    /* If not NULL, the caller's thread asks it now and then whether to give the job up. */
    bool (*interrupted)(void *argument);
    void *argument;
} Job;

/* NULL if memory is short. If threads cannot be started, the caller does their share. */
ThreadPool *pool_new(int threads);
void pool_free(ThreadPool *pool);

/* Run every task, in any order. `job->threads` are called, but one of the last job's may also take
 * a task, so `thread` is any of the pool's. False if the job was given up. */
bool pool_run(ThreadPool *pool, const Job *job);
/* For a long task to ask between its steps. */
bool pool_cancelled(ThreadPool *pool, int thread);

#endif
