// SPDX-License-Identifier: Apache-2.0
/* A kernel that serves one function, "echo", whose results are its arguments. */
#include <peerlane_ring.cuh>

constexpr int32_t no_such_function = -1;

/* Returns the reply's length, or 0 for what is no request. */
template <class Group> __device__ uint32_t respond(const peerlane::ring_message &message)
{
	peerlane_rpc_request request;

	if (!peerlane::rpc_parse(message, request))
		return 0;
	switch (request.function) {
	case peerlane::rpc_function("echo"):
		if (peerlane::rpc_fits(message, request.length)) {
			auto from = static_cast<const uint64_t *>(peerlane::rpc_arguments(message));
			auto to = static_cast<uint64_t *>(peerlane::rpc_results(message));

			/* Slots and replies end on a word's edge, so the last word may be copied whole. */
			for (uint32_t i = Group::rank(); i * 8 < request.length; i += Group::size())
				to[i] = from[i];
		}
		return peerlane::rpc_respond<Group>(message, request, 0, request.length);
	default:
		return peerlane::rpc_respond<Group>(message, request, no_such_function, 0);
	}
}

template <class Group> __global__ void echo(peerlane_ring_control *control)
{
	peerlane::ring_consumer<Group> ring(control);

	for (peerlane::ring_message message; ring.next(message);)
		ring.answer(message, respond<Group>(message));
}
