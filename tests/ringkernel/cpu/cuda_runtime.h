// SPDX-License-Identifier: Apache-2.0
/*
 * As much of CUDA as lets g++ compile the ring's kernels. A block is a thread of the
 * host, and its threads are coroutines. They run in order of rank, each as far as it
 * can, so the first gets ahead of the rest wherever a barrier is missing.
 * It shows nothing of a GPU's caches.
 */
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#include <unistd.h>

#include <functional>
#include <memory>
#include <thread>
#include <vector>

#define __host__
#define __device__
#define __global__
#define __shared__ static thread_local

struct dim3 {
	unsigned x, y, z;
	constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
inline thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace cpu {

inline unsigned volume(dim3 d) { return d.x * d.y * d.z; }
inline dim3 place(unsigned i, dim3 d) { return { i % d.x, i / d.x % d.y, i / d.x / d.y }; }

struct barrier {
	unsigned arrived, rounds;
};

struct coroutine {
	static constexpr size_t stack_size = 64 << 10;

	ucontext_t context;
	std::unique_ptr<char[]> stack{ new char[stack_size] };
	const barrier *at = nullptr;
	unsigned round = 0, loads = 0;
	uint64_t offered = 0;
	bool ended = false;
};

struct block {
	std::function<void()> kernel;
	std::vector<coroutine> threads;
	std::vector<barrier> warps;
	barrier whole = {};
	ucontext_t scheduler = {};
	unsigned rank = 0;
	bool busy = false; /* somebody has done more than poll */

	coroutine &self() { return threads[rank]; }
	void yield() { swapcontext(&self().context, &scheduler); }

	void meet(barrier &b, unsigned size)
	{
		busy = true, self().at = &b, self().round = b.rounds;
		if (++b.arrived == size)
			b.arrived = 0, b.rounds++;
		yield();
	}
};
inline thread_local block *current;

inline void begin(coroutine &t, ucontext_t *after)
{
	getcontext(&t.context);
	t.context.uc_stack = { t.stack.get(), 0, t.stack_size }, t.context.uc_link = after;
	makecontext(&t.context, [] { current->kernel(), current->self().ended = true; }, 0);
}

inline void run_block(std::function<void()> kernel, dim3 grid, dim3 shape, unsigned index)
{
	block b = { kernel, std::vector<coroutine>(volume(shape)), std::vector<barrier>((volume(shape) + 31) / 32) };

	current = &b, gridDim = grid, blockDim = shape, blockIdx = place(index, grid);
	for (coroutine &t : b.threads)
		begin(t, &b.scheduler);
	for (size_t left = b.threads.size(); left;) {
		for (b.busy = false, b.rank = 0; b.rank < b.threads.size(); b.rank++) {
			coroutine &t = b.self();

			if (t.ended || (t.at && t.at->rounds == t.round))
				continue;
			t.at = nullptr, threadIdx = place(b.rank, shape);
			swapcontext(&b.scheduler, &t.context);
			left -= t.ended;
		}
		if (!b.busy)
			usleep(20);
	}
}

} // namespace cpu

inline void __syncthreads() { cpu::current->meet(cpu::current->whole, cpu::volume(blockDim)); }
inline void __syncwarp() { cpu::current->meet(cpu::current->warps[cpu::current->rank / 32], 32); }
inline void __trap() { abort(); }
inline int __ffs(int x) { return __builtin_ffs(x); }

inline uint64_t __shfl_sync(unsigned mask, uint64_t value, int lane)
{
	if (mask != 0xffffffff)
		abort();
	cpu::current->self().offered = value;
	__syncwarp();
	value = cpu::current->threads[cpu::current->rank / 32 * 32 + lane].offered;
	__syncwarp();
	return value;
}

enum cudaError_t { cudaSuccess, cudaErrorMemoryAllocation };
enum { cudaHostAllocMapped, cudaStreamNonBlocking, cudaMemcpyDefault };
typedef std::vector<std::thread> *cudaStream_t;

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char *cudaGetErrorString(cudaError_t) { return "out of memory"; }

inline cudaError_t cudaMalloc(void **memory, size_t size)
{
	return posix_memalign(memory, 4096, size) ? cudaErrorMemoryAllocation : cudaSuccess;
}

inline cudaError_t cudaHostAlloc(void **memory, size_t size, unsigned) { return cudaMalloc(memory, size); }

inline cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, int, cudaStream_t)
{
	memcpy(to, from, size);
	return cudaSuccess;
}

inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned)
{
	*stream = new std::vector<std::thread>;
	return cudaSuccess;
}

inline cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
	for (std::thread &block : *stream)
		block.join();
	stream->clear();
	return cudaSuccess;
}

namespace cpu {

/* build.mk writes kernel<<<...>>> as launch(kernel, ...). */
template <class... A> auto launch(void (*kernel)(A...), dim3 grid, dim3 shape, size_t, cudaStream_t stream)
{
	return [=](A... arguments) {
		for (unsigned i = 0; i < volume(grid); i++)
			stream->emplace_back(run_block, [=] { kernel(arguments...); }, grid, shape, i);
	};
}

} // namespace cpu
