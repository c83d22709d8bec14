// SPDX-License-Identifier: Apache-2.0
/* Without arguments, lists the cases. Otherwise runs one: capi-cases NAME [ARGUMENT] */
#include <dirent.h>
#include <poll.h>
#include <sys/time.h>

#include "cases.h"

static struct {
	const char *name;
	void (*run)(void);
} cases[256];
static size_t case_count;

const char *argument = "";
unsigned char data[SIZE];

void add_case(const char *name, void (*run)(void))
{
	CHECK(case_count < COUNT(cases));
	cases[case_count].name = name;
	cases[case_count++].run = run;
}

void equal(long long got, long long want, const char *what, const char *file, int line)
{
	if (got == want)
		return;
	fprintf(stderr, "%s:%d: %s is %lld, not %lld; errno %d; last error: %s\n", file, line, what, got, want, errno,
		peerlane_last_error());
	_exit(1);
}

void write_data(void)
{
	int fd = open("data", O_WRONLY | O_CREAT | O_TRUNC, 0600);

	for (uint32_t i = 0; i < SIZE; i++)
		data[i] = i * 2654435761u >> 24;
	EQUAL(write(fd, data, SIZE), SIZE);
	EQUAL(close(fd), 0);
}

peerlane_manager new_manager(enum peerlane_policy policy)
{
	peerlane_manager manager;

	OK(peerlane_manager_create(&(struct peerlane_options){ .policy = policy }, &manager));
	return manager;
}

struct peerlane_request whole_file(peerlane_manager manager, int gpu)
{
	struct peerlane_request request = { .length = SIZE };

	if (access("data", F_OK))
		write_data();
	OK(peerlane_file_open(manager, "data", O_RDWR, 0, &request.file));
	OK(peerlane_buffer_alloc(manager, gpu, 2 * SIZE, &request.buffer));
	return request;
}

bool arrived(const struct peerlane_request *request)
{
	unsigned char *copy = malloc(request->length);
	bool same;

	OK(peerlane_buffer_copy_out(request->buffer, request->buffer_offset, copy, request->length));
	same = !memcmp(copy, data + request->file_offset, request->length);
	free(copy);
	return same;
}

struct peerlane_result next_result(peerlane_batch batch)
{
	struct peerlane_result result;
	size_t count;

	memset(&result, 0xff, sizeof(result));
	OK(peerlane_batch_wait(batch, &result, 1, &count, PEERLANE_FOREVER));
	EQUAL(count, 1);
	return result;
}

bool readable(int fd, int timeout_ms)
{
	struct pollfd watched = { .fd = fd, .events = POLLIN };

	return poll(&watched, 1, timeout_ms) == 1 && watched.revents == POLLIN;
}

int count_entries(const char *directory)
{
	DIR *dir = opendir(directory);
	int count = 0;

	CHECK(dir);
	for (struct dirent *entry; (entry = readdir(dir));)
		count += entry->d_name[0] != '.';
	closedir(dir);
	return count;
}

pthread_t start(void *(*run)(void *), void *with)
{
	pthread_t thread;

	EQUAL(pthread_create(&thread, NULL, run, with), 0);
	return thread;
}

volatile sig_atomic_t alarms;

static void count_alarm(int signal)
{
	alarms += signal == SIGALRM;
}

void alarm_every(int microseconds)
{
	alarms = 0;
	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = count_alarm, .sa_flags = SA_RESTART }, NULL);
	setitimer(ITIMER_REAL, &(struct itimerval){ { 0, microseconds }, { 0, microseconds } }, NULL);
}

int main(int argc, char **argv)
{
	if (argc > 2)
		argument = argv[2];
	for (size_t i = 0; i < case_count; i++) {
		if (argc == 1) {
			puts(cases[i].name);
		} else if (!strcmp(argv[1], cases[i].name)) {
			cases[i].run();
			return 0;
		}
	}
	return argc == 1 ? 0 : 2;
}
