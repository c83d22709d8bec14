// SPDX-License-Identifier: Apache-2.0
/* The driver: one manager with counted opens. */
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "internal.h"

#define VERSION 1170 /* 1000 * major + 10 * minor */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static peerlane_manager manager;
static long uses;
static atomic_bool brief_write_wait;

void driver_lock(void)
{
	pthread_mutex_lock(&lock);
}

void driver_unlock(void)
{
	pthread_mutex_unlock(&lock);
}

/* A thread that the child lacks may hold a batch's lock. libpeerlane refuses all else itself. */
static void in_child(void)
{
	batches_forget();
	async_in_child();
	statistics_in_child();
	report_reset();
	driver_unlock();
}

/* This runs after libpeerlane's constructor, so a fork takes the two locks in the order that open_driver() does. */
__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(driver_lock, driver_unlock, in_child);
}

/* It starts no thread, so a process that has only opened the driver may fork. */
static bool make_manager(void)
{
	struct peerlane_options options = settings_options();
	const char *wait = getenv("PEERLANE_CUFILE_WRITE_WAIT") ?: "";
	int status;

	brief_write_wait = !strcmp(wait, "stream");
	if (*wait && !brief_write_wait && strcmp(wait, "context")) {
		report_failure("opening the driver: PEERLANE_CUFILE_WRITE_WAIT is \"%s\", not context or stream", wait);
		return false;
	}
	if ((status = peerlane_manager_create(&options, &manager)))
		report_status("opening the driver", status);
	return !status;
}

static int open_driver(bool counted, peerlane_manager *opened)
{
	bool first, open;

	driver_lock();
	first = !uses;
	if ((open = uses || make_manager()) && (counted || first))
		uses++;
	*opened = manager;
	driver_unlock();
	if (first)
		cuda_start();
	return open ? CU_FILE_SUCCESS : CU_FILE_DRIVER_NOT_INITIALIZED;
}

int driver_manager(peerlane_manager *opened)
{
	return open_driver(false, opened);
}

bool driver_still_has(peerlane_manager given)
{
	return given == manager;
}

bool driver_is_open(void)
{
	return uses;
}

bool driver_writes_wait_briefly(void)
{
	return brief_write_wait;
}

CUfileError_t cuFileDriverOpen(void)
{
	peerlane_manager opened;

	return ANSWER(open_driver(true, &opened));
}

CUfileError_t cuFileDriverClose_v2(void)
{
	peerlane_manager last = 0;
	bool was_open;

	driver_lock();
	if ((was_open = uses > 0) && !--uses) {
		last = manager;
		manager = 0;
		handles_forget();
		buffers_forget();
		batches_forget();
		streams_forget();
		vectors_forget();
	}
	driver_unlock();
	if (last) {
		/* Closing the manager would cancel writes that their callers take to be on their way. */
		async_finish();
		/* Programs close from their destructors, when CUDA may be gone, and some abort on a failure. */
		peerlane_manager_close(last);
	}
	return ANSWER(was_open ? CU_FILE_SUCCESS : CU_FILE_DRIVER_NOT_INITIALIZED);
}

/* It is counted too, so that it cannot close the driver under another library in the process. */
#undef cuFileDriverClose
CUfileError_t cuFileDriverClose(void)
{
	return cuFileDriverClose_v2();
}

long cuFileUseCount(void)
{
	long count;

	driver_lock();
	count = uses;
	driver_unlock();
	return count;
}

CUfileError_t cuFileGetVersion(int *version)
{
	REQUIRE(version);
	*version = VERSION;
	return ANSWER(CU_FILE_SUCCESS);
}
