// SPDX-License-Identifier: Apache-2.0
/*
 * Loading and entering the Go core, without letting its runtime meet a fork or
 * the host's signals.
 */
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "loader.h"

/*
 * The core's path holds the SONAME's number and no other. A server that started
 * before an upgrade still has the old loader, and its new workers must find a core.
 */
#define CORE_NAME "libpeerlane-core.so"
#define INSTALLED_CORE "libpeerlane0/" CORE_NAME

typedef void core_entry(struct pl_call *);

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static core_entry *_Atomic entry;
static bool started; /* a Go runtime has started, in this process or one that it was forked from */
static bool forked;  /* the latter: its threads are gone */
static char core_path[PATH_MAX + sizeof(INSTALLED_CORE)];
static uint64_t held_back;

void pl_lock(void)
{
	pthread_mutex_lock(&lock);
}

void pl_unlock(void)
{
	pthread_mutex_unlock(&lock);
}

static void in_child(void)
{
	forked = started;
	pl_unlock();
}

/* Faults must be delivered: blocking one turns it into the death of the process. */
static bool is_fault(int signal)
{
	return signal == SIGSEGV || signal == SIGBUS || signal == SIGFPE || signal == SIGILL ||
	       signal == SIGTRAP || signal == SIGSYS;
}

/* The path is settled now, because it may be relative and the host may change directory. */
__attribute__((constructor)) static void set_up(void)
{
	char *name = core_path;
	int host_errno = errno;
	Dl_info self;
	sigset_t all;

	if (dladdr(core_path, &self) && realpath(self.dli_fname, core_path))
		name = strrchr(core_path, '/') + 1;
	strcpy(name, INSTALLED_CORE);
	/* In the build directory, or a program's own bundle, the two lie side by side. */
	if (name == core_path || access(core_path, F_OK))
		strcpy(name, CORE_NAME);
	errno = host_errno;

	sigfillset(&all); /* which leaves out those that glibc keeps for itself */
	for (int signal = 1; signal < NSIG; signal++)
		if (sigismember(&all, signal) == 1 && !is_fault(signal) && signal != SIGKILL && signal != SIGSTOP)
			held_back |= UINT64_C(1) << (signal - 1);
	pthread_atfork(pl_lock, pl_unlock, in_child);
}

/* The kernel's own 64-bit sets can be compared, and glibc's cannot. */
static void set_mask(int how, const uint64_t *set, uint64_t *old)
{
	syscall(SYS_rt_sigprocmask, how, set, old, sizeof(*set));
}

/*
 * A handler must not run on a goroutine's stack, which is a few kilobytes, and
 * cancellation must not unwind through it. These system calls are most of a call's cost.
 */
struct pl_held pl_hold(void)
{
	struct pl_held held;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &held.cancel_state);
	set_mask(SIG_BLOCK, &held_back, &held.mask);
	held.mask_changed = held_back & ~held.mask;
	return held;
}

void pl_release(const struct pl_held *held)
{
	if (held->mask_changed)
		set_mask(SIG_SETMASK, &held->mask, NULL);
	pthread_setcancelstate(held->cancel_state, NULL);
}

/*
 * Go gives a thread its state at the first call, from a stock that each such call
 * refills. Threads that find the stock empty spin, and so starve the one that would refill it.
 */
static void introduce(core_entry *core)
{
	static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;

	pthread_mutex_lock(&one_at_a_time);
	core(NULL);
	pthread_mutex_unlock(&one_at_a_time);
}

static int enter(core_entry *core, struct pl_call *call)
{
	static _Thread_local bool known_to_go;
	struct pl_held held = pl_hold();

	if (!known_to_go) {
		introduce(core);
		known_to_go = true;
		held.mask_changed = true; /* Go has unblocked the faults */
	}
	call->error = (uintptr_t)pl_error;
	core(call);
	pl_release(&held);
	if (call->status < 0)
		errno = call->sys_errno;
	return call->status;
}

static int load(struct pl_call *first)
{
	static void *library;
	struct rlimit descriptors;
	core_entry *core;
	int status;

	getrlimit(RLIMIT_NOFILE, &descriptors);
	if (!library) {
		pl_faults_before_go();
		/* Lazily, because it refers to NVML's symbols and NVML may be absent. */
		library = dlopen(core_path, RTLD_LAZY | RTLD_LOCAL);
		pl_faults_after_go(started = library);
	}
	if (!library)
		return pl_fail(PEERLANE_ERR_CORE, "cannot load peerlane's core: %s", dlerror());
	if (!(core = (core_entry *)dlsym(library, PL_ENTRY)))
		return pl_fail(PEERLANE_ERR_CORE, "%s does not belong to libpeerlane %s: restart the program after an upgrade",
			       core_path, peerlane_version_string());
	status = enter(core, first);
	/* Only a call waits for the runtime's start, during which it raises this limit. */
	setrlimit(RLIMIT_NOFILE, &descriptors);
	entry = core;
	return status;
}

int pl_load_and_call(struct pl_call *call)
{
	return entry || forked ? pl_call(call) : load(call);
}

int pl_call(struct pl_call *call)
{
	core_entry *core = entry;

	if (forked)
		return pl_fail(PEERLANE_ERR_FORKED, "this process was forked from one that had already used peerlane: "
						    "fork before the first use, or exec after the fork");
	if (!core)
		return pl_fail(PEERLANE_ERR_HANDLE, "this process has opened no file, buffer, batch, connection or region");
	return enter(core, call);
}
