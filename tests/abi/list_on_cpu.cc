// Runs the copying kernel's source on the CPU, a thread at a time, against memcpy.
// The sanitizers catch a misaligned access, which a GPU would not survive.
#include <cstdio>
#include <cstring>

struct alignas(16) uint4 {
	unsigned x, y, z, w;
};
static struct {
	unsigned x;
} threadIdx, blockIdx, blockDim = { 8 }, gridDim = { 2 };
#define __device__
#define __global__
#include "list.cu"

alignas(16) static char source[1200], got[sizeof(source)], want[sizeof(source)];

static bool agrees(word to, word from, word length, word serial)
{
	const struct {
		pl_list head;
		pl_listed copies[3];
	} list = { { 7, 2 },
		   { { (word)got + to, (word)source + from, length }, { (word)got + 1100, (word)source, 3 }, { (word)got, (word)source, 99 } } };

	memset(got, 0, sizeof(got));
	memset(want, 0, sizeof(want));
	if (serial == list.head.serial) {
		memcpy(want + to, source + from, length);
		memcpy(want + 1100, source, 3);
	}
	for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
		for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++)
			peerlane_copy_listed(&list.head, serial);
	return !memcmp(got, want, sizeof(got));
}

int main()
{
	for (word i = 0; i < sizeof(source); i++)
		source[i] = i % 251 + 1;
	for (word to = 0; to < 32; to++)
		for (word from = 0; from < 32; from++)
			for (word length = 0; length < 1000; length += length < 50 ? 1 : 97)
				if (!agrees(to, from, length, 7))
					return printf("%llu bytes from +%llu to +%llu are wrong\n", length, from, to), 1;
	return agrees(0, 0, 100, 8) ? 0 : (puts("a stale list was used"), 1);
}
