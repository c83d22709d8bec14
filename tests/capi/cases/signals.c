// SPDX-License-Identifier: Apache-2.0
/* The host keeps its signals and limits. */
#include <glob.h>
#include <spawn.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "cases.h"

/* 34 is SIGRTMIN. Left to itself, Go's runtime takes each of the first six. */
static const int signals[] = { SIGURG, SIGPIPE, SIGCHLD, SIGPROF, SIGSTKFLT, 34, SIGINT, SIGTERM, SIGUSR1, SIGALRM };
static atomic_int handled[NSIG], on_other_threads;

/* Its frame is larger than a goroutine's stack, and than Go's signal stack. */
static void handle(int signal)
{
	volatile char frame[64 << 10];

	for (size_t i = 0; i < sizeof(frame); i += 64)
		frame[i] = 0xa5;
	handled[signal]++;
	on_other_threads += gettid() != getpid();
}

static void install(int signal)
{
	EQUAL(sigaction(signal, &(struct sigaction){ .sa_handler = handle, .sa_flags = SA_RESTART }, NULL), 0);
}

CASE(host_settings_are_kept)
{
	struct rlimit limit;
	sigset_t mask;

	for (size_t i = 0; i < COUNT(signals); i++)
		install(signals[i]);
	getrlimit(RLIMIT_NOFILE, &limit);
	limit.rlim_cur = 200;
	EQUAL(setrlimit(RLIMIT_NOFILE, &limit), 0);
	sigemptyset(&mask);
	sigaddset(&mask, SIGWINCH);
	sigprocmask(SIG_SETMASK, &mask, NULL);

	use_library();
	keep_go_busy();

	sigprocmask(SIG_BLOCK, NULL, &mask);
	for (int signal = 1; signal < NSIG; signal++)
		EQUAL(sigismember(&mask, signal) == 1, signal == SIGWINCH);
	for (size_t i = 0; i < COUNT(signals); i++) {
		struct sigaction now;

		sigaction(signals[i], NULL, &now);
		CHECK(now.sa_handler == handle && !(now.sa_flags & SA_ONSTACK));
		kill(getpid(), signals[i]);
		EQUAL(handled[signals[i]], 1);
	}
	EQUAL(on_other_threads, 0);
	getrlimit(RLIMIT_NOFILE, &limit);
	EQUAL(limit.rlim_cur, 200);
}

static void *use_with_all_blocked(void *unused)
{
	sigset_t mask;

	sigfillset(&mask);
	sigdelset(&mask, SIGSEGV);
	pthread_sigmask(SIG_SETMASK, &mask, NULL);
	use_library();
	pthread_sigmask(SIG_BLOCK, NULL, &mask);
	CHECK(sigismember(&mask, SIGCHLD) && sigismember(&mask, SIGPROF) && !sigismember(&mask, SIGSEGV));
	return unused;
}

/* The first thread loads the core, and the second finds it loaded. */
CASE(host_a_full_mask_is_kept)
{
	for (int i = 0; i < 2; i++)
		pthread_join(start(use_with_all_blocked, NULL), NULL);
}

/* PostgreSQL's latches are SIGURG through a signalfd. This fails without asyncpreemptoff. */
CASE(host_blocked_signals_stay_pending)
{
	struct peerlane_request request = use_library();
	struct signalfd_siginfo got;
	sigset_t mask;
	glob_t tasks;
	int fd;

	sigemptyset(&mask);
	for (size_t i = 0; i < COUNT(signals); i++)
		sigaddset(&mask, signals[i]);
	sigprocmask(SIG_BLOCK, &mask, NULL);
	fd = signalfd(-1, &mask, SFD_NONBLOCK);
	keep_go_busy();
	CHECK(!readable(fd, 0));

	EQUAL(glob("/proc/self/task/*/status", 0, NULL, &tasks), 0);
	CHECK(tasks.gl_pathc > 1);
	for (size_t t = 0; t < tasks.gl_pathc; t++) {
		char status[8192] = "";

		CHECK(read(open(tasks.gl_pathv[t], O_RDONLY), status, sizeof(status) - 1) > 0);
		for (size_t i = 0; i < COUNT(signals); i++)
			CHECK(strtoull(strstr(status, "SigBlk:") + 7, NULL, 16) >> (signals[i] - 1) & 1);
	}
	for (size_t i = 0; i < 100; i++) {
		kill(getpid(), signals[i % COUNT(signals)]);
		OK(peerlane_file_size(request.file, &request.length));
		EQUAL(read(fd, &got, sizeof(got)), sizeof(got));
		EQUAL(got.ssi_signo, signals[i % COUNT(signals)]);
	}
}

CASE(host_late_handlers_stay_off_go_stacks)
{
	use_library();
	install(SIGALRM);
	setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 500 }, { 0, 500 } }, NULL);
	while (handled[SIGALRM] < 200)
		keep_go_busy();
	EQUAL(on_other_threads, 0);
}

static void *raise_children(void *unused)
{
	for (int i = 0; i < 25; i++) {
		pid_t child;

		EQUAL(posix_spawnp(&child, "true", NULL, NULL, (char *[]){ "true", NULL }, environ), 0);
		EQUAL(waitpid(child, NULL, 0), child);
	}
	return unused;
}

/* While the one thread that would take the signal is in a call, no other may. */
CASE(host_a_late_handler_hears_of_children)
{
	sigset_t child;
	pthread_t parent;

	use_library();
	install(SIGCHLD);
	sigemptyset(&child);
	sigaddset(&child, SIGCHLD);
	pthread_sigmask(SIG_BLOCK, &child, NULL);
	parent = start(raise_children, NULL);
	pthread_sigmask(SIG_UNBLOCK, &child, NULL);
	while (pthread_tryjoin_np(parent, NULL))
		keep_go_busy();
	CHECK(handled[SIGCHLD] > 0);
	EQUAL(on_other_threads, 0);
}

CASE(host_a_signalfd_hears_of_every_child)
{
	struct signalfd_siginfo got;
	sigset_t mask;
	int fd;

	install(SIGCHLD); /* so that a thread which took the signal would be seen to */
	sigemptyset(&mask);
	sigaddset(&mask, SIGCHLD);
	sigprocmask(SIG_BLOCK, &mask, NULL);
	fd = signalfd(-1, &mask, SFD_NONBLOCK);
	use_library();
	for (int i = 0; i < 25; i++) {
		pid_t child = fork();

		if (!child)
			_exit(0);
		EQUAL(waitpid(child, NULL, 0), child);
		EQUAL(read(fd, &got, sizeof(got)), sizeof(got));
		EQUAL(got.ssi_pid, child);
	}
	EQUAL(handled[SIGCHLD], 0);
}

/* glibc has every thread change its own IDs, by a signal that Go's threads must still take. */
CASE(host_ids_can_be_changed)
{
	use_library();
	keep_go_busy();
	EQUAL(setgid(getgid()), 0);
}
