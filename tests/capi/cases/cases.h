/* SPDX-License-Identifier: Apache-2.0 */
#ifndef CASES_H
#define CASES_H

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <peerlane.h>

/* Each case has a process of its own, in an empty directory. The part before the first _ is its group. */
#define CASE(name) \
	static void name(void); \
	__attribute__((constructor)) static void add_##name(void) \
	{ \
		add_case(#name, name); \
	} \
	static void name(void)
void add_case(const char *name, void (*run)(void));
extern const char *argument;

#define EQUAL(got, want) equal(got, want, #got, __FILE__, __LINE__)
#define CHECK(condition) equal(!!(condition), true, #condition, __FILE__, __LINE__)
#define OK(call) EQUAL(call, PEERLANE_OK)
#define SAYS(words) CHECK(strstr(peerlane_last_error(), words))
#define FAILS(call, status) \
	do { \
		EQUAL(call, PEERLANE_ERR_##status); \
		CHECK(*peerlane_last_error()); \
	} while (0)
void equal(long long got, long long want, const char *what, const char *file, int line);

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define MIB (1 << 20)
#define SECOND 1000000000ll

/* The file "data" holds SIZE bytes, which are also at data. */
#define SIZE (2 * MIB + 1000)
extern unsigned char data[SIZE];
void write_data(void);

/* Returns a request for all of "data", open for writing too, and a buffer of twice its size. */
struct peerlane_request whole_file(peerlane_manager manager, int gpu);
peerlane_manager new_manager(enum peerlane_policy policy);

/* Reports whether the request's part of the buffer equals its part of data. */
bool arrived(const struct peerlane_request *request);

#define CU(name, ...) EQUAL(((int (*)())dlsym(dlopen("libcuda.so.1", RTLD_NOW), #name))(__VA_ARGS__), 0)
/* Makes the first GPU's primary context current. */
void start_cuda(void);

/* Reads "data" into host memory, with one manager for all calls. */
struct peerlane_request use_library(void);
/* After that, makes garbage, so that Go collects it and would want to preempt. */
void keep_go_busy(void);
/* Forks, and returns the status with which the child ended. */
int status_of_child(void (*run)(void));

struct peerlane_result next_result(peerlane_batch batch);
bool readable(int fd, int timeout_ms);
int count_entries(const char *directory);
pthread_t start(void *(*run)(void *), void *with);

/* Has a handler count SIGALRM in alarms, until it is called with 0. */
void alarm_every(int microseconds);
extern volatile sig_atomic_t alarms;

#endif
