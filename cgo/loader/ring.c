// SPDX-License-Identifier: Apache-2.0
/* Both ends of a ring. */
#include <string.h>

#include "loader.h"

int peerlane_ring_size(peerlane_manager manager, const struct peerlane_ring_options *options, uint64_t *size)
{
	struct pl_call call = { .op = PL_RING_SIZE, .handle = manager, .in = (uintptr_t)options };
	int status;

	REQUIRE(size);
	*size = 0;
	REQUIRE(options);
	if (!(status = pl_manager_call(&call)))
		*size = call.count;
	return status;
}

int peerlane_ring_open(peerlane_conn conn, peerlane_buffer buffer, const struct peerlane_ring_options *options,
		       peerlane_ring *ring, int64_t timeout_ns)
{
	struct pl_call call = { .op = PL_RING_OPEN, .handle = conn, .count = buffer, .in = (uintptr_t)options };
	int status;

	REQUIRE(ring);
	*ring = 0;
	REQUIRE(options);
	if (!(status = pl_call(&call) ?: pl_await(&call, &(struct pl_patience){ .timeout_ns = timeout_ns })))
		*ring = call.handle;
	return status;
}

int peerlane_ring_create(peerlane_manager manager, const char *peer, peerlane_buffer buffer,
			 const struct peerlane_ring_options *options, peerlane_ring *ring)
{
	REQUIRE(ring);
	*ring = 0;
	REQUIRE(options);
	return pl_make(CALL(.op = PL_RING_CREATE, .handle = manager, .position = (uintptr_t)peer, .count = buffer,
			    .in = (uintptr_t)options), ring);
}

int peerlane_ring_connect(peerlane_ring ring, const struct peerlane_ring_endpoint *peer)
{
	REQUIRE(peer);
	return pl_call(CALL(.op = PL_RING_CONNECT, .handle = ring, .in = (uintptr_t)peer));
}

int peerlane_ring_describe(peerlane_ring ring, struct peerlane_ring_info *info)
{
	REQUIRE(info);
	memset(info, 0, sizeof(*info));
	return pl_call(CALL(.op = PL_RING_DESCRIBE, .handle = ring, .out = (uintptr_t)info));
}

int peerlane_ring_status(peerlane_ring ring)
{
	return pl_call(CALL(.op = PL_RING_STATUS, .handle = ring));
}

int peerlane_ring_close(peerlane_ring ring)
{
	return pl_call(CALL(.op = PL_RING_CLOSE, .handle = ring));
}

int peerlane_ring_serve(peerlane_ring ring, int64_t timeout_ns)
{
	return pl_spin(CALL(.op = PL_RING_SERVE, .handle = ring), timeout_ns);
}

/* Without a timeout, it polls once. */
static int collect(enum pl_op op, peerlane_ring ring, void *into, size_t capacity, size_t *count, const int64_t *timeout_ns)
{
	struct pl_call call = { .op = op, .handle = ring, .out = (uintptr_t)into, .position = capacity };
	int status;

	if (count)
		*count = 0;
	if (!count || (capacity ? !into : timeout_ns != NULL))
		return pl_fail(PEERLANE_ERR_INVALID, "collecting needs a count, and room for what is collected");
	if (!(status = timeout_ns ? pl_spin(&call, *timeout_ns) : pl_call(&call)))
		*count = call.count;
	return status;
}

int peerlane_ring_poll(peerlane_ring ring, struct peerlane_ring_message *messages, size_t capacity, size_t *count)
{
	return collect(PL_RING_MESSAGES, ring, messages, capacity, count, NULL);
}

int peerlane_ring_wait(peerlane_ring ring, struct peerlane_ring_message *messages, size_t capacity, size_t *count,
		       int64_t timeout_ns)
{
	return collect(PL_RING_MESSAGES, ring, messages, capacity, count, &timeout_ns);
}

int peerlane_ring_answer(peerlane_ring ring, const struct peerlane_ring_message *message, uint64_t length)
{
	REQUIRE(message);
	return pl_call(CALL(.op = PL_RING_ANSWER, .handle = ring, .in = (uintptr_t)message, .count = length));
}

int peerlane_ring_count(peerlane_ring ring, struct peerlane_ring_counters *counters)
{
	REQUIRE(counters);
	memset(counters, 0, sizeof(*counters));
	return pl_call(CALL(.op = PL_RING_COUNT, .handle = ring, .out = (uintptr_t)counters));
}

int peerlane_ring_next(peerlane_ring sender, uint64_t *offset, int64_t timeout_ns)
{
	REQUIRE(offset);
	*offset = 0;
	return pl_spin(CALL(.op = PL_RING_NEXT, .handle = sender, .out = (uintptr_t)offset, .position = 1), timeout_ns);
}

int peerlane_ring_send(peerlane_ring sender, uint64_t length, uint64_t *number, int64_t timeout_ns)
{
	uint64_t sent = 0;
	int status = pl_spin(CALL(.op = PL_RING_SEND, .handle = sender, .out = (uintptr_t)&sent, .position = length), timeout_ns);

	if (number)
		*number = status ? 0 : sent;
	return status;
}

int peerlane_ring_poll_replies(peerlane_ring sender, struct peerlane_ring_reply *replies, size_t capacity, size_t *count)
{
	return collect(PL_RING_REPLIES, sender, replies, capacity, count, NULL);
}

int peerlane_ring_wait_replies(peerlane_ring sender, struct peerlane_ring_reply *replies, size_t capacity, size_t *count,
			       int64_t timeout_ns)
{
	return collect(PL_RING_REPLIES, sender, replies, capacity, count, &timeout_ns);
}

uint32_t peerlane_rpc_function(const char *name)
{
	uint32_t hash = 2166136261u;

	for (; name && *name; name++)
		hash = (hash ^ (unsigned char)*name) * 16777619u;
	return hash;
}
