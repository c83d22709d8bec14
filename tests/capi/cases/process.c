// SPDX-License-Identifier: Apache-2.0
/* The host keeps its forks, its environment and its threads. */
#include <sys/wait.h>

#include "cases.h"

static peerlane_manager manager;
static struct peerlane_request request;

struct peerlane_request use_library(void)
{
	manager = manager ?: new_manager(PEERLANE_POLICY_DEFAULT);
	request = whole_file(manager, PEERLANE_HOST);
	OK(peerlane_read(&request, NULL));
	CHECK(arrived(&request));
	return request;
}

static void use(void)
{
	use_library();
}

void keep_go_busy(void)
{
	peerlane_buffer buffer;

	for (int i = 0; i < 30000; i++) {
		OK(peerlane_buffer_wrap(manager, data, SIZE, &buffer));
		OK(peerlane_buffer_close(buffer));
	}
}

int status_of_child(void (*run)(void))
{
	pid_t child = fork();
	int status;

	if (!child) {
		run();
		exit(0);
	}
	EQUAL(waitpid(child, &status, 0), child);
	return status;
}

static void in_child(void (*run)(void))
{
	EQUAL(status_of_child(run), 0);
}

CASE(host_set_up_survives_fork)
{
	int descriptors = count_entries("/proc/self/fd");

	EQUAL(peerlane_version(), PEERLANE_VERSION);
	OK(peerlane_manager_close(new_manager(PEERLANE_POLICY_P2P)));
	manager = new_manager(PEERLANE_POLICY_AUTO);
	EQUAL(count_entries("/proc/self/task"), 1);
	EQUAL(count_entries("/proc/self/fd"), descriptors);
	write_data();
	in_child(use);
	in_child(use);
	use();
}

static void refused_again(void)
{
	FAILS(peerlane_read(&request, NULL), FORKED);
}

static void refused(void)
{
	peerlane_file file;

	FAILS(peerlane_read(&request, NULL), FORKED);
	SAYS("forked");
	FAILS(peerlane_buffer_close(request.buffer), FORKED);
	FAILS(peerlane_file_open(manager, "data", O_RDONLY, 0, &file), FORKED);
	FAILS(peerlane_file_open(new_manager(PEERLANE_POLICY_AUTO), "data", O_RDONLY, 0, &file), FORKED);
	FAILS(peerlane_manager_close(manager), FORKED);
	in_child(refused_again);
}

static void *run_busy(void *unused)
{
	keep_go_busy();
	return unused;
}

CASE(host_use_after_fork_is_refused)
{
	use();
	pthread_t other = start(run_busy, NULL); /* which is often inside the library at the fork */

	for (int i = 0; i < 10; i++)
		in_child(refused);
	pthread_join(other, NULL);
	use();
}

/* PostgreSQL moves its environment, and writes its title over the one that Go reads. */
CASE(host_environment_is_the_present_one)
{
	peerlane_manager m;

	for (char **variable = environ; *variable; variable++)
		memset(*variable, 0, strlen(*variable));
	environ = NULL;

	setenv("PEERLANE_ROUTE", "fast", 1);
	FAILS(peerlane_manager_create(NULL, &m), INVALID);
	SAYS("PEERLANE_ROUTE is \"fast\"");
	setenv("PEERLANE_ROUTE", "p2p", 1);
	setenv("PEERLANE_P2P_WRITES", "yes", 1);
	FAILS(peerlane_manager_create(NULL, &m), INVALID);
	SAYS("PEERLANE_P2P_WRITES");
	setenv("PEERLANE_P2P_WRITES", "1", 1);

	request = whole_file(new_manager(PEERLANE_POLICY_DEFAULT), PEERLANE_HOST);
	FAILS(peerlane_read(&request, NULL), NO_P2P);
	request = whole_file(new_manager(PEERLANE_POLICY_AUTO), PEERLANE_HOST);
	OK(peerlane_read(&request, NULL));
}

static void *use_while_cancelled(void *finished)
{
	peerlane_manager m = new_manager(PEERLANE_POLICY_AUTO);

	pthread_cancel(pthread_self());
	OK(peerlane_manager_counters(m, NULL, NULL));
	*(bool *)finished = true;
	pthread_testcancel();
	return NULL;
}

CASE(host_calls_are_not_cancellation_points)
{
	bool finished = false;
	void *result;

	pthread_join(start(use_while_cancelled, &finished), &result);
	CHECK(finished && result == PTHREAD_CANCELED);
	use();
}
