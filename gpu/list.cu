// The kernel that makes the copies of a list. `make list-ptx` compiles it.
#include "list.h"

typedef unsigned long long word;

// Moves whole units, and the bytes around them. to and from must be alike modulo the unit's size.
template <typename Unit> static __device__ void move(char *to, const char *from, word length, word thread, word threads)
{
	word head = -(word)to % sizeof(Unit);

	if (head > length)
		head = length;
	const word units = (length - head) / sizeof(Unit), tail = head + units * sizeof(Unit);

#pragma unroll 1
	for (word i = thread; i < units; i += threads)
		((Unit *)(to + head))[i] = ((const Unit *)(from + head))[i];
	if (thread < head)
		to[thread] = from[thread];
	if (tail + thread < length)
		to[tail + thread] = from[tail + thread];
}

// It needs 16 threads or more. A list that was not filled for this launch is left alone.
extern "C" __global__ void peerlane_copy_listed(const pl_list *list, word serial)
{
	const word thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
	const word count = list->serial == serial ? list->count : 0;

#pragma unroll 1
	for (word i = 0; i < count; i++) {
		const pl_listed c = ((const pl_listed *)(list + 1))[i];
		const word skew = c.to ^ c.from;

		if (skew % sizeof(uint4) == 0)
			move<uint4>((char *)c.to, (const char *)c.from, c.length, thread, threads);
		else if (skew % sizeof(unsigned) == 0)
			move<unsigned>((char *)c.to, (const char *)c.from, c.length, thread, threads);
		else
			move<char>((char *)c.to, (const char *)c.from, c.length, thread, threads);
	}
}
