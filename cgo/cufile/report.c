// SPDX-License-Identifier: Apache-2.0
/* Standard error, which must say what cuFile has no field for and what its callers ignore. */
#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "internal.h"

#define PREFIX "peerlane-cufile: "
#define MAX_FAILURES_LOGGED 100

typedef _Atomic uint64_t counter;

/* Not the manager's counters, which end with the driver and count a retry as a second request. */
static struct {
	struct totals {
		counter calls, failed, cancelled, cut_short, routes[PEERLANE_MAX_ROUTES];
	} by_direction[2];
	counter step_downs[PEERLANE_MAX_REASON_CODES]; /* transfers */
	counter failures_logged, waits;
} counts;

void report_reset(void)
{
	memset(&counts, 0, sizeof(counts));
}

/* A registered file that was found under standard error's number. */
static _Atomic dev_t spared_device;
static _Atomic ino_t spared_inode;

static bool stderr_is(dev_t device, ino_t inode)
{
	struct stat stat;

	return !fstat(STDERR_FILENO, &stat) && stat.st_dev == device && stat.st_ino == inode;
}

void report_spare(dev_t device, ino_t inode)
{
	int saved = errno;

	if (stderr_is(device, inode)) {
		spared_device = device;
		spared_inode = inode;
	}
	errno = saved;
}

/* One write, so that threads' lines stay whole. It avoids stdio, whose buffer a fork would copy. */
static void say_with(const char *format, va_list arguments)
{
	char line[1024] = PREFIX;
	int saved = errno;
	size_t length = strlen(PREFIX);

	vsnprintf(line + length, sizeof(line) - length, format, arguments);
	length = strlen(line);
	line[length++] = '\n';
	if (!stderr_is(spared_device, spared_inode))
		(void)TEMP_FAILURE_RETRY(write(STDERR_FILENO, line, length));
	errno = saved;
}

__attribute__((format(printf, 1, 2))) static void say(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	say_with(format, arguments);
	va_end(arguments);
}

void report_failure(const char *format, ...)
{
	uint64_t earlier = counts.failures_logged++;
	va_list arguments;

	va_start(arguments, format);
	if (earlier < MAX_FAILURES_LOGGED)
		say_with(format, arguments);
	/* A dead drive must not fill the log, nor fall silent. */
	else if (!(earlier & (earlier - 1)) || earlier == MAX_FAILURES_LOGGED) {
		say_with(format, arguments);
		say("that was failure %" PRIu64 "; from now on only some are logged", earlier + 1);
	}
	va_end(arguments);
}

int code_of(int status)
{
	switch (status) {
	case PEERLANE_ERR_INVALID: return CU_FILE_INVALID_VALUE;
	case PEERLANE_ERR_HANDLE: return CU_FILE_HANDLE_NOT_REGISTERED;
	case PEERLANE_ERR_NO_MEMORY: return CU_FILE_NOMEM_ERROR;
	case PEERLANE_ERR_NO_GPU:
	case PEERLANE_ERR_CUDA: return CU_FILE_CUDA_DRIVER_ERROR;
	case PEERLANE_ERR_NO_P2P: return CU_FILE_IO_NOT_SUPPORTED;
	case PEERLANE_ERR_FREED: return CU_FILE_CUDA_POINTER_INVALID;
	case PEERLANE_ERR_FORKED:
	case PEERLANE_ERR_CORE: return CU_FILE_DRIVER_NOT_INITIALIZED;
	default: return CU_FILE_INTERNAL_ERROR;
	}
}

int report_status(const char *call, int status)
{
	report_failure("%s: %s", call, peerlane_last_error());
	return code_of(status);
}

static const char *verb(const struct transfer *t)
{
	return t->write ? "write" : "read";
}

void report_wait(const char *why)
{
	if (!counts.waits++)
		say("a stream-ordered call could not be queued, and waits for its stream: %s", why);
}

void report_refusal(const struct transfer *t, const char *why)
{
	statistics_transfer(t, NULL);
	counts.by_direction[t->write].calls++;
	counts.by_direction[t->write].failed++;
	report_failure("a %s of %zu bytes at file offset %jd failed: %s", verb(t), t->size, (intmax_t)t->file_offset, why);
}

void report_transfer(const struct transfer *t, const struct peerlane_result *result)
{
	struct totals *totals = &counts.by_direction[t->write];

	for (int route = 0; route < PEERLANE_MAX_ROUTES; route++)
		if (result->routes[route])
			totals->routes[route] += result->routes[route];
	for (uint32_t i = 0; i < result->reason_count; i++) {
		const struct peerlane_reason *reason = &result->reasons[i];

		if (!counts.step_downs[reason->code]++)
			say("a %s took the %s route (%s): %s", verb(t), peerlane_route_name(reason->route),
			    peerlane_reason_name(reason->code), reason->text);
	}
	if (result->status < 0 && result->status != PEERLANE_ERR_CANCELLED) {
		report_refusal(t, result->error);
		return;
	}
	totals->calls++;
	if (result->status == PEERLANE_ERR_CANCELLED) {
		totals->cancelled++;
		return;
	}
	statistics_transfer(t, result);
	if (result->bytes < t->size && !totals->cut_short++)
		say("a read of %zu bytes at file offset %jd met the end of the file after %" PRIu64
		    "; some programs do this on purpose, and others do not notice",
		    t->size, (intmax_t)t->file_offset, result->bytes);
}

__attribute__((destructor)) static void summarize(void)
{
	const char *wanted = getenv("PEERLANE_CUFILE_SUMMARY");

	/* Under LD_PRELOAD, every shell and helper program has this library too. */
	if (!wanted || strcmp(wanted, "1") || !(counts.by_direction[0].calls + counts.by_direction[1].calls))
		return;
	for (int write = 0; write < 2; write++) {
		struct totals *t = &counts.by_direction[write];

		say("pid %d: %s: direct=%" PRIu64 " relay=%" PRIu64 " staged=%" PRIu64 " host=%" PRIu64 " bytes in %" PRIu64
		    " transfers; failed=%" PRIu64 " cancelled=%" PRIu64 " short=%" PRIu64,
		    getpid(), write ? "writes" : "reads", t->routes[PEERLANE_ROUTE_DIRECT], t->routes[PEERLANE_ROUTE_RELAY],
		    t->routes[PEERLANE_ROUTE_STAGED], t->routes[PEERLANE_ROUTE_HOST], t->calls, t->failed, t->cancelled,
		    t->cut_short);
	}
	for (int code = 0; code < PEERLANE_MAX_REASON_CODES; code++)
		if (counts.step_downs[code])
			say("pid %d: reason %s: %" PRIu64 " transfers", getpid(), peerlane_reason_name(code), counts.step_downs[code]);
}
