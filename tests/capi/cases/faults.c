// SPDX-License-Identifier: Apache-2.0
/* The host's faults end as they would without the library, whenever it installs its handler. */
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "cases.h"

static volatile char *page;
static volatile sig_atomic_t faults;
static struct sigaction previous;

static void install(void (*handler)(int, siginfo_t *, void *), int flags)
{
	struct sigaction action = { .sa_sigaction = handler, .sa_flags = SA_SIGINFO | flags };

	sigaddset(&action.sa_mask, SIGUSR1);
	EQUAL(sigaction(SIGSEGV, &action, &previous), 0);
}

static void fault(void)
{
	page = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	*page = 1;
}

/* As a collector's write barrier does. It has the mask that it asked for. */
static void unprotect(int signal, siginfo_t *info, void *context)
{
	sigset_t mask;

	pthread_sigmask(SIG_BLOCK, NULL, &mask);
	CHECK(sigismember(&mask, signal) && sigismember(&mask, SIGUSR1) && !sigismember(&mask, SIGUSR2));
	CHECK(info->si_addr == page && context);
	EQUAL(mprotect((void *)page, 1, PROT_READ | PROT_WRITE), 0);
	faults++;
}

static void *fault_between_calls(void *unused)
{
	fault();
	use_library();
	fault();
	use_library();
	return unused;
}

static void fault_on_two_threads(void)
{
	fault_between_calls(NULL);
	pthread_join(start(fault_between_calls, NULL), NULL);
	EQUAL(faults, 4);
}

CASE(host_faults_reach_an_early_handler)
{
	struct peerlane_request request;

	install(unprotect, 0);
	fault_on_two_threads();
	request = use_library();
	FAILS(peerlane_buffer_copy_in(request.buffer, 0, mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1), INVALID);
	EQUAL(faults, 4);
}

CASE(host_faults_reach_a_late_handler)
{
	use_library();
	install(unprotect, 0);
	fault_on_two_threads();
}

static void count(int signal, siginfo_t *info, void *context)
{
	faults += signal == SIGSEGV && info->si_code == SI_TKILL && context;
}

static void *send_faults(void *to)
{
	for (int i = 0; i < 200; i++) {
		pthread_kill(*(pthread_t *)to, SIGSEGV);
		while (faults <= i)
			usleep(100);
	}
	return NULL;
}

/* Go would end the process over one that finds the thread inside a call. */
CASE(host_sent_faults_reach_their_handler)
{
	pthread_t self = pthread_self(), sender;

	install(count, SA_ONSTACK);
	use_library();
	for (sender = start(send_faults, &self); pthread_tryjoin_np(sender, NULL);)
		keep_go_busy();
	EQUAL(faults, 200);
}

static void expect_death(void (*run)(void))
{
	int status;

	write_data();
	setrlimit(RLIMIT_CORE, &(struct rlimit){ 0 });
	status = status_of_child(run);
	CHECK(WIFSIGNALED(status));
	EQUAL(WTERMSIG(status), SIGSEGV);
}

static void report_once(int signal, siginfo_t *info, void *context)
{
	CHECK(signal && info && context && !faults++);
}

static void crash_with_a_reporter(void)
{
	install(report_once, SA_RESETHAND);
	use_library();
	fault();
}

static void pass_on(int signal, siginfo_t *info, void *context)
{
	CHECK(!faults++);
	previous.sa_sigaction(signal, info, context);
	faults = 0;
}

static void crash_with_a_late_chain(void)
{
	use_library();
	install(pass_on, 0);
	fault();
}

/* As Python's faulthandler does. */
static void step_aside(int signal, siginfo_t *info, void *context)
{
	CHECK(info && context && !faults++);
	sigaction(signal, &previous, NULL);
	raise(signal);
	_exit(1);
}

static void crash_with_a_late_reporter(void)
{
	use_library();
	install(step_aside, SA_NODEFER);
	fault();
}

static void crash_with_no_handler(void)
{
	use_library();
	fault();
}

CASE(host_crashes_stay_crashes)
{
	expect_death(crash_with_no_handler);
	expect_death(crash_with_a_late_chain);
	expect_death(crash_with_a_late_reporter);
	expect_death(crash_with_a_reporter);
}

static void crash_in_a_call(void)
{
	struct peerlane_request request = use_library();

	install(pass_on, 0);
	peerlane_buffer_copy_in(request.buffer, 0, mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1);
}

/* Without SA_ONSTACK the handler has already run over a goroutine's stack, so the call cannot go on. */
CASE(host_a_wild_pointer_under_a_late_handler)
{
	struct peerlane_request request;

	expect_death(crash_in_a_call);
	request = use_library();
	install(pass_on, SA_ONSTACK);
	FAILS(peerlane_buffer_copy_in(request.buffer, 0, mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1), INVALID);
}
