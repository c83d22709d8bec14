// SPDX-License-Identifier: Apache-2.0
/* Versions, names and each thread's error. */
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

#include "loader.h"

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define TEXT(number) #number
#define DOTTED(major, minor, patch) TEXT(major) "." TEXT(minor) "." TEXT(patch)

/* Callers compile these sizes in. */
_Static_assert(sizeof(struct peerlane_options) == 64, "ABI");
_Static_assert(sizeof(struct peerlane_counters) == 1024, "ABI");
_Static_assert(sizeof(struct peerlane_gpu) == 64, "ABI");
_Static_assert(sizeof(struct peerlane_buffer_info) == 64, "ABI");
_Static_assert(sizeof(struct peerlane_request) == 80, "ABI");
_Static_assert(sizeof(struct peerlane_result) == 512, "ABI");
_Static_assert(sizeof(struct peerlane_batch_options) == 64, "ABI");
_Static_assert(sizeof(struct peerlane_port) == 256, "ABI");
_Static_assert(sizeof(struct peerlane_conn_options) == 128, "ABI");
_Static_assert(sizeof(struct peerlane_path) == 128, "ABI");
_Static_assert(sizeof(struct peerlane_region_options) == 64, "ABI");
_Static_assert(sizeof(struct peerlane_region_info) == 320, "ABI");
_Static_assert(sizeof(struct peerlane_remote) == 32, "ABI");
_Static_assert(sizeof(struct peerlane_message) == 128, "ABI");
_Static_assert(sizeof(struct peerlane_range) == 128, "ABI");
_Static_assert(sizeof(struct peerlane_ring_options) == 128, "ABI");
_Static_assert(sizeof(struct peerlane_ring_endpoint) == 128, "ABI");
_Static_assert(sizeof(struct peerlane_ring_info) == 512, "ABI");
_Static_assert(sizeof(struct peerlane_ring_message) == 64, "ABI");
_Static_assert(sizeof(struct peerlane_ring_counters) == 256, "ABI");
_Static_assert(sizeof(struct peerlane_ring_reply) == 32, "ABI");
_Static_assert(sizeof(struct peerlane_rpc_request) == 24, "ABI");
_Static_assert(sizeof(struct peerlane_rpc_response) == 24, "ABI");

_Thread_local char pl_error[PL_ERROR_SIZE];

int pl_fail(int status, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(pl_error, sizeof(pl_error), format, arguments);
	va_end(arguments);
	errno = pl_status(status).sys_errno;
	return status;
}

bool pl_all_zero(const void *bytes, size_t size)
{
	unsigned char any = 0;

	for (size_t i = 0; i < size; i++)
		any |= ((const unsigned char *)bytes)[i];
	return !any;
}

unsigned peerlane_version(void)
{
	return PEERLANE_VERSION;
}

const char *peerlane_version_string(void)
{
	return DOTTED(PEERLANE_VERSION_MAJOR, PEERLANE_VERSION_MINOR, PEERLANE_VERSION_PATCH);
}

const char *peerlane_last_error(void)
{
	return pl_error;
}

const char *peerlane_status_name(int status)
{
	return status == PEERLANE_EOF ? "eof" : pl_status(status).name;
}

const char *peerlane_route_name(int route)
{
	static const char *const names[] = { "direct", "relay", "staged", "host" };

	return (unsigned)route < COUNT(names) ? names[route] : "unknown";
}

const char *peerlane_reason_name(int code)
{
	return pl_reason_name(code) ?: "unknown";
}

const char *peerlane_means_name(int means)
{
	return pl_means_name(means) ?: "unknown";
}

const char *peerlane_verdict_name(int verdict)
{
	static const char *const names[] = { "unknown", "switch", "host-bridge", "unsupported" };

	return (unsigned)verdict < COUNT(names) ? names[verdict] : "unknown";
}
