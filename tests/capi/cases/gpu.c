// SPDX-License-Identifier: Apache-2.0
/* Transfers to GPU 0. The argument says whether they can be "direct" or only "staged". */
#include <sys/wait.h>

#include "cases.h"

#define BIT(reason) (1ull << PEERLANE_REASON_##reason)

static bool direct(void)
{
	return !strcmp(argument, "direct");
}

void start_cuda(void)
{
	void *context;
	int device;

	CU(cuInit, 0);
	CU(cuDeviceGet, &device, 0);
	CU(cuDevicePrimaryCtxRetain, &context, device);
	CU(cuCtxPushCurrent_v2, context);
}

/* Reads aligned bytes, all of which must take the route, or be staged where peer-to-peer cannot be. */
static struct peerlane_result read_by(struct peerlane_request request, enum peerlane_route route)
{
	struct peerlane_result result;

	request.length = 2 * MIB;
	route = direct() ? route : PEERLANE_ROUTE_STAGED;
	OK(peerlane_read(&request, &result));
	EQUAL(result.routes[route], request.length);
	CHECK(arrived(&request));
	EQUAL(result.reason_count, route != PEERLANE_ROUTE_DIRECT);
	if (result.reason_count) {
		struct peerlane_reason *why = result.reasons;

		CHECK(why->code != PEERLANE_REASON_OTHER && why->route == route && why->bytes == request.length && *why->text);
		EQUAL(result.reason_set, 1ull << why->code);
	}
	return result;
}

CASE(gpu_allocated)
{
	peerlane_manager manager = new_manager(PEERLANE_POLICY_AUTO);
	struct peerlane_request request = whole_file(manager, 0);
	struct peerlane_buffer_info info;
	struct peerlane_result result;
	peerlane_buffer buffer;
	peerlane_batch batch;

	OK(peerlane_buffer_describe(request.buffer, &info));
	CHECK(info.gpu == 0 && (info.window_bytes > 0) == direct());
	read_by(request, PEERLANE_ROUTE_DIRECT);

	request.file_offset = request.buffer_offset = 1, request.length = SIZE - 1;
	OK(peerlane_batch_create(manager, NULL, &batch));
	OK(peerlane_batch_submit(batch, &request, 1));
	result = next_result(batch);
	CHECK(!result.status && result.bytes == SIZE - 1 && arrived(&request));
	if (direct())
		CHECK(result.reason_set == BIT(UNALIGNED) && result.reasons[0].bytes == result.routes[PEERLANE_ROUTE_RELAY]);

	FAILS(peerlane_buffer_alloc(manager, 1000, 1, &buffer), NO_GPU);
	FAILS(peerlane_buffer_alloc(manager, -2, 1, &buffer), NO_GPU);
	FAILS(peerlane_buffer_alloc(manager, 0, 1ull << 50, &buffer), NO_MEMORY);
	OK(peerlane_manager_close(manager));
}

CASE(gpu_memory_of_the_caller)
{
	peerlane_manager manager = new_manager(PEERLANE_POLICY_AUTO);
	struct peerlane_request request = whole_file(manager, PEERLANE_HOST);
	struct peerlane_result result;
	void *memory, *managed;

	start_cuda();
	CU(cuMemAlloc_v2, &memory, (size_t)2 * MIB);
	OK(peerlane_buffer_wrap(manager, memory, 2 * MIB, &request.buffer));
	request.stream = (void *)1; /* CU_STREAM_LEGACY */
	result = read_by(request, PEERLANE_ROUTE_RELAY);
	CHECK(!direct() || result.reason_set == BIT(UNREGISTERED));

	/* Work that is still queued on the stream must not land on top of the data. */
	OK(peerlane_buffer_register(manager, memory, 2 * MIB, &request.buffer));
	CU(cuStreamCreate, &request.stream, 1);
	CU(cuMemsetD8Async, memory, 0xee, (size_t)2 * MIB, request.stream);
	read_by(request, PEERLANE_ROUTE_DIRECT);

	CU(cuMemFree_v2, memory);
	request.length = 1;
	FAILS(peerlane_read(&request, NULL), FREED);

	CU(cuMemAllocManaged, &managed, (size_t)2 * MIB, 1);
	OK(peerlane_buffer_register(manager, managed, 2 * MIB, &request.buffer));
	EQUAL(read_by(request, PEERLANE_ROUTE_STAGED).reason_set, BIT(MEMORY));
	OK(peerlane_manager_close(manager));
}

CASE(gpu_policies)
{
	peerlane_manager manager = new_manager(PEERLANE_POLICY_STAGED);
	struct peerlane_request request = whole_file(manager, 0);
	struct peerlane_counters reads;
	struct peerlane_result result;

	OK(peerlane_read(&request, &result));
	OK(peerlane_manager_counters(manager, &reads, NULL));
	OK(peerlane_manager_close(manager));
	CHECK(result.reason_set == BIT(POLICY) && strstr(result.reasons[0].text, "policy"));
	CHECK(reads.routes[PEERLANE_ROUTE_STAGED] == SIZE && reads.step_downs[PEERLANE_REASON_POLICY] == 1);

	request = whole_file(new_manager(PEERLANE_POLICY_P2P), 0);
	EQUAL(peerlane_read(&request, NULL), direct() ? PEERLANE_OK : PEERLANE_ERR_NO_P2P);

	for (uint32_t flags = 0; flags <= PEERLANE_P2P_WRITES; flags++) {
		OK(peerlane_manager_create(&(struct peerlane_options){ .flags = flags }, &manager));
		request = whole_file(manager, 0);
		OK(peerlane_buffer_copy_in(request.buffer, 0, data + 1, SIZE - 1));
		request.length = SIZE - 1;
		OK(peerlane_write(&request, &result));
		EQUAL(result.routes[PEERLANE_ROUTE_STAGED], direct() && flags ? SIZE - 1 - 2 * MIB : SIZE - 1);
		EQUAL(result.reason_set == BIT(RAGGED), direct() && flags);
		request.buffer_offset = SIZE;
		OK(peerlane_read(&request, NULL));
		request.file_offset = 1;
		CHECK(arrived(&request));
		OK(peerlane_manager_close(manager));
		write_data();
	}
}

/* The stand-in driver counts its pins, which end a while after they are closed. */
static int pins_after_waiting_for(int want)
{
	for (int pins, tries = 0;; usleep(10000)) {
		FILE *file = fopen("/sys/module/nvidia/parameters/pins", "r");

		CHECK(file && fscanf(file, "%d", &pins) == 1 && !fclose(file));
		if (pins == want || ++tries == 2000)
			return pins;
	}
}

static int descriptors_of(const char *kind)
{
	char path[32], target[64];
	int count = 0;

	for (int fd = 0; fd < 256; fd++) {
		snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
		memset(target, 0, sizeof(target));
		count += readlink(path, target, sizeof(target) - 1) > 0 && strstr(target, kind);
	}
	return count;
}

CASE(rig_a_living_child_holds_no_pin)
{
	enum { RELAY_POOL = 1 };
	peerlane_manager manager = new_manager(PEERLANE_POLICY_P2P);
	struct peerlane_request request = whole_file(manager, 0);
	int ends[2], status;
	pid_t child;

	/* Small reads make the window a fixed buffer of a ring. */
	request.length = 4096;
	for (int i = 0; i < 300; i++)
		OK(peerlane_read(&request, NULL));
	EQUAL(pins_after_waiting_for(RELAY_POOL + 1), RELAY_POOL + 1);
	EQUAL(pipe(ends), 0);
	CHECK(descriptors_of("[peerlane]") && descriptors_of("[io_uring]"));
	if (!(child = fork()))
		_exit(close(ends[1]) || read(ends[0], &status, 1) || descriptors_of("[peerlane]") ||
		      descriptors_of("[io_uring]"));

	read_by(request, PEERLANE_ROUTE_DIRECT);
	OK(peerlane_buffer_close(request.buffer));
	EQUAL(pins_after_waiting_for(RELAY_POOL), RELAY_POOL);
	OK(peerlane_manager_close(manager));
	EQUAL(pins_after_waiting_for(0), 0);

	EQUAL(waitpid(child, &status, WNOHANG), 0);
	close(ends[1]);
	CHECK(waitpid(child, &status, 0) == child && !status);
}

/* Prints the ranking for the path in the argument. */
CASE(show_best_gpus)
{
	peerlane_manager manager = new_manager(PEERLANE_POLICY_AUTO);
	struct peerlane_gpu gpus[16], first[2] = { [1].ordinal = 77 };
	size_t count;

	FAILS(peerlane_best_gpus(manager, "absent", gpus, COUNT(gpus), &count), SYSTEM);
	OK(peerlane_best_gpus(manager, argument, first, 1, &count));
	CHECK(count == 1 && first[1].ordinal == 77);
	OK(peerlane_best_gpus(manager, argument, gpus, COUNT(gpus), &count));
	for (size_t i = 0; i < count; i++)
		printf("rank %u: GPU %d, %s\n", gpus[i].rank, gpus[i].ordinal, peerlane_verdict_name(gpus[i].verdict));
}

CASE(show_reason_names)
{
	for (int code = 0; code < PEERLANE_MAX_REASON_CODES; code++)
		puts(peerlane_reason_name(code));
}
