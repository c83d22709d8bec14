// SPDX-License-Identifier: Apache-2.0
/* The example's kernel and one that takes notes, for library.go to launch. Calls return an error's text, or null. */
#include <cuda_runtime.h>

#include "../../examples/ring/echo.cuh"

struct note {
	uint64_t ticket, number, data, reply, slot, sequence, length, reply_size, verdict;
};

/* The last thread writes, since it knows only what the first has shared. */
template <class Group> __global__ void take_notes(peerlane_ring_control *control, note *notes, uint64_t first, uint64_t end)
{
	peerlane::ring_consumer<Group> ring(control, first);
	peerlane::ring_message m;

	for (uint64_t ticket = first + Group::index(); ticket < end && ring.next(m); ticket = m.ticket + Group::count()) {
		note n = { m.ticket, ring.number(m), uint64_t(m.data), uint64_t(m.reply), m.slot, m.sequence, m.length, m.reply_size, 0 };

		ring.answer(m);
		n.verdict = uint64_t(ring.verdict(m));
		if (Group::rank() == Group::size() - 1)
			notes[m.ticket] = n;
	}
}

static cudaStream_t kernels, copies;

static const char *text(cudaError_t error)
{
	return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

template <class Group> static void launch(const uint64_t *a)
{
	auto control = reinterpret_cast<peerlane_ring_control *>(a[0]);
	dim3 grid(a[5], a[6]), block(a[7], a[8]);

	if (a[1])
		take_notes<Group><<<grid, block, 0, kernels>>>(control, reinterpret_cast<note *>(a[1]), a[2], a[3]);
	else
		echo<Group><<<grid, block, 0, kernels>>>(control);
}

/* Each takes its arguments from an array of words, and leaves its results there. */
extern "C" {

#ifdef __CUDACC__
/* → CUDA's version in the driver and in this file, and the GPU's major compute capability. */
const char *ring_versions(uint64_t *a)
{
	int driver = 0, major = 0;
	cudaError_t error = cudaDriverGetVersion(&driver);

	if (error == cudaSuccess && driver / 1000 >= CUDART_VERSION / 1000)
		error = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
	a[0] = driver, a[1] = CUDART_VERSION, a[2] = major;
	return text(error);
}
#endif

const char *ring_start(uint64_t *)
{
	/* Just once: later streams would share the GPU's queues, and a copy could wait behind the kernel. */
	if (copies)
		return nullptr;
	const char *error = text(cudaStreamCreateWithFlags(&kernels, cudaStreamNonBlocking));

	return error ? error : text(cudaStreamCreateWithFlags(&copies, cudaStreamNonBlocking));
}

const char *ring_alloc_device(uint64_t *a) { return text(cudaMalloc(reinterpret_cast<void **>(a), a[0])); }
const char *ring_alloc_host(uint64_t *a) { return text(cudaHostAlloc(reinterpret_cast<void **>(a), a[0], cudaHostAllocMapped)); }
const char *ring_join(uint64_t *) { return text(cudaStreamSynchronize(kernels)); }

/* to, from, size. Like a NIC, the copy engine passes no multiprocessor's cache. */
const char *ring_copy(uint64_t *a)
{
	const char *error = text(cudaMemcpyAsync(reinterpret_cast<void *>(a[0]), reinterpret_cast<void *>(a[1]), a[2], cudaMemcpyDefault, copies));

	return error ? error : text(cudaStreamSynchronize(copies));
}

/* take_notes' four arguments, with no notes for echo; the group's kind, and the x and y of the grid and of the block. */
const char *ring_launch(uint64_t *a)
{
	if (a[4] == 0)
		launch<peerlane::by_block>(a);
	else if (a[4] == 1)
		launch<peerlane::by_warp>(a);
	else
		launch<peerlane::by_thread>(a);
	return text(cudaGetLastError());
}

/* A control block's address → what the header makes of it. */
const char *ring_describe(uint64_t *a)
{
	const auto *c = reinterpret_cast<const peerlane_ring_control *>(a[0]);
	const uint64_t fields[] = { c->magic == PEERLANE_RING_MAGIC, c->version, c->slots, c->slot_size, c->entries, c->reply_size, c->slots_at,
				    c->replies_at, c->entries_at, c->stop, sizeof(*c) + c->entries * sizeof(peerlane_ring_entry) };

	for (uint64_t field : fields)
		*a++ = field;
	return nullptr;
}
}
