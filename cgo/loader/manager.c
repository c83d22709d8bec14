// SPDX-License-Identifier: Apache-2.0
/* Managers, which exist only here until their first use, so that they survive a fork. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "loader.h"

struct manager {
	struct manager *next;
	peerlane_manager handle;
	struct peerlane_options options;
	bool started; /* the core knows it too */
};

static struct manager *managers;
static uint64_t serial;

static int index_of(const char *word, const char *const *words)
{
	for (int i = 0; words[i]; i++)
		if (!strcmp(word, words[i]))
			return i;
	return -1;
}

static int apply_switch(const char *name, uint32_t flag, struct peerlane_options *options)
{
	/* The spellings that the Go API takes. */
	static const char *const on[] = { "1", "t", "T", "true", "True", "TRUE", NULL };
	static const char *const off[] = { "", "0", "f", "F", "false", "False", "FALSE", NULL };
	const char *value = getenv(name) ?: "";

	if (index_of(value, on) >= 0)
		options->flags |= flag;
	else if (index_of(value, off) < 0)
		return pl_fail(PEERLANE_ERR_INVALID, "%s is \"%s\", not 1 or 0", name, value);
	return PEERLANE_OK;
}

/* Go misses what setenv() adds, and sees nothing in a process that rewrites its title. */
static int apply_environment(struct peerlane_options *options)
{
	static const char *const policies[] = { "", "auto", "p2p", "staged", NULL };

	if (options->policy == PEERLANE_POLICY_DEFAULT) {
		const char *value = getenv("PEERLANE_ROUTE") ?: "";
		int policy = index_of(value, policies);

		if (policy < 0)
			return pl_fail(PEERLANE_ERR_INVALID, "PEERLANE_ROUTE is \"%s\", not auto, p2p or staged", value);
		options->policy = policy ?: PEERLANE_POLICY_AUTO;
	}
	return apply_switch("PEERLANE_P2P_WRITES", PEERLANE_P2P_WRITES, options) ?:
	       apply_switch("PEERLANE_TRY_UNLISTED", PEERLANE_TRY_UNLISTED, options);
}

int peerlane_manager_create(const struct peerlane_options *options, peerlane_manager *manager)
{
	struct peerlane_options settled = options ? *options : (struct peerlane_options){ 0 };
	struct manager *m;
	int status;

	REQUIRE(manager);
	*manager = 0;
	if (settled.policy > PEERLANE_POLICY_STAGED || !RESERVED_IS_ZERO(&settled) ||
	    settled.flags & ~(PEERLANE_P2P_WRITES | PEERLANE_TRY_UNLISTED | PEERLANE_ALLOW_HOST))
		return pl_fail(PEERLANE_ERR_INVALID, "the options hold an unknown policy or flag, or a reserved field that is not zero");
	if (settled.pool_limit && (settled.pool_limit < 16 << 20 || settled.pool_limit > INT64_MAX))
		return pl_fail(PEERLANE_ERR_INVALID, "the pool limit is under 16 MiB, or is no size");
	if ((status = apply_environment(&settled)))
		return status;
	if (!(m = calloc(1, sizeof(*m))))
		return pl_fail(PEERLANE_ERR_NO_MEMORY, "no memory for a manager");
	m->options = settled;
	pl_lock();
	*manager = m->handle = (uint64_t)PL_MANAGER << 56 | ++serial * PL_SCRAMBLE << 8 >> 8;
	m->next = managers;
	managers = m;
	pl_unlock();
	return PEERLANE_OK;
}

static struct manager **link_to(peerlane_manager handle)
{
	struct manager **link = &managers;

	while (*link && (*link)->handle != handle)
		link = &(*link)->next;
	return link;
}

static int no_such(peerlane_manager handle)
{
	return pl_fail(PEERLANE_ERR_HANDLE, "0x%" PRIx64 " is not an open manager", handle);
}

int peerlane_manager_close(peerlane_manager manager)
{
	struct manager **link, *m;
	bool started;

	pl_lock();
	link = link_to(manager);
	if ((m = *link))
		*link = m->next;
	pl_unlock();
	if (!m)
		return no_such(manager);
	started = m->started;
	free(m);
	return started ? pl_call(&(struct pl_call){ .op = PL_MANAGER_CLOSE, .handle = manager }) : PEERLANE_OK;
}

int pl_manager_call(struct pl_call *call)
{
	struct pl_held held;
	struct manager *m;
	int status;

	pl_lock();
	m = *link_to(call->handle);
	if (!m || m->started) {
		pl_unlock();
		return m ? pl_call(call) : no_such(call->handle);
	}
	held = pl_hold();
	status = pl_load_and_call(CALL(.op = PL_MANAGER_START, .handle = m->handle, .in = (uintptr_t)&m->options, .out = (uintptr_t)pl_bells));
	m->started = status == PEERLANE_OK;
	/* In this order, because a handler that has been kept waiting may fork or exit. */
	pl_unlock();
	pl_release(&held);
	return status ?: pl_call(call);
}

int pl_make(struct pl_call *call, uint64_t *made)
{
	int status = pl_manager_call(call);

	*made = status ? 0 : call->handle;
	return status;
}

int peerlane_manager_counters(peerlane_manager manager, struct peerlane_counters *reads,
			      struct peerlane_counters *writes)
{
	struct peerlane_counters both[2] = { 0 };
	int status = pl_manager_call(&(struct pl_call){ .op = PL_COUNTERS, .handle = manager, .out = (uintptr_t)both });

	if (reads)
		*reads = both[0];
	if (writes)
		*writes = both[1];
	return status;
}

int peerlane_best_gpus(peerlane_manager manager, const char *path, struct peerlane_gpu *gpus,
		       size_t capacity, size_t *count)
{
	struct pl_call call = {
		.op = PL_BEST_GPUS, .handle = manager, .in = (uintptr_t)path, .out = (uintptr_t)gpus, .count = capacity,
	};
	int status;

	REQUIRE(count);
	*count = 0;
	REQUIRE(path);
	REQUIRE(gpus);
	if (!(status = pl_manager_call(&call)))
		*count = call.count;
	return status;
}
