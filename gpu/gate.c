#include "gate.h"

#include <pthread.h>
#include <stdlib.h>
#include <time.h>

struct pl_gates {
	pthread_mutex_t mutex;
	pthread_cond_t changed;
	uint64_t reached, opened, passed;
};

struct pl_gates *pl_gates_create(void)
{
	struct pl_gates *g = calloc(1, sizeof(*g));
	pthread_condattr_t monotonic;

	if (!g)
		abort();
	pthread_mutex_init(&g->mutex, NULL);
	pthread_condattr_init(&monotonic);
	pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
	pthread_cond_init(&g->changed, &monotonic);
	return g;
}

/* CUDA calls this on a thread of its own, where neither CUDA nor Go may be called. */
void pl_gate(void *gates)
{
	struct pl_gates *g = gates;
	uint64_t number;

	pthread_mutex_lock(&g->mutex);
	number = ++g->reached;
	pthread_cond_broadcast(&g->changed);
	while (g->opened < number)
		pthread_cond_wait(&g->changed, &g->mutex);
	g->passed++;
	pthread_cond_broadcast(&g->changed);
	pthread_mutex_unlock(&g->mutex);
}

bool pl_gates_await(struct pl_gates *g, uint64_t number, int64_t nanoseconds)
{
	struct timespec until;
	bool reached;

	clock_gettime(CLOCK_MONOTONIC, &until);
	nanoseconds += until.tv_nsec;
	until.tv_sec += nanoseconds / 1000000000;
	until.tv_nsec = nanoseconds % 1000000000;
	pthread_mutex_lock(&g->mutex);
	while (g->reached < number && !pthread_cond_timedwait(&g->changed, &g->mutex, &until))
		;
	reached = g->reached >= number;
	pthread_mutex_unlock(&g->mutex);
	return reached;
}

void pl_gates_open(struct pl_gates *g, uint64_t number)
{
	pthread_mutex_lock(&g->mutex);
	if (g->opened < number)
		g->opened = number;
	pthread_cond_broadcast(&g->changed);
	pthread_mutex_unlock(&g->mutex);
}

void pl_gates_destroy(struct pl_gates *g, uint64_t added)
{
	bool unused;

	pthread_mutex_lock(&g->mutex);
	while (g->passed < g->reached)
		pthread_cond_wait(&g->changed, &g->mutex);
	unused = g->reached == added;
	pthread_mutex_unlock(&g->mutex);
	if (unused)
		free(g);
}
