/* A team of threads that shares out numbered tasks. The caller is thread 0, and works too. */
#ifndef VECENV_THREADS_H
#define VECENV_THREADS_H

#include "train/kernels/kernels.h"

enum { MAX_THREADS = 64 };

typedef struct Team Team;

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
Team *team_new(int threads);
void team_free(Team *team);

/* Run every task, in any order. `job->threads` are called, but one of the last job's may also take
 * a task, so `thread` is any of the team's. False if the job was given up. */
bool team_run(Team *team, const Job *job);
/* For a long task to ask between its steps. */
bool team_cancelled(Team *team, int thread);

#endif
