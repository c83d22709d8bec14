/* The two drivers' ioctls, without the libraries, which would make each process slow to start. */
#include <fcntl.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <time.h>

#include "kmod/peerlane_uapi.h"
#include "soak.h"
#include "tests/standin/driver/uapi.h"

#define BLOCK_PAGES (STANDIN_BLOCK / STANDIN_PAGE)
#define MOST_BLOCKS 32
#define PATIENCE 120

static int device;
static struct peerlane_pci gpu_name;
static pthread_mutex_t *taking; /* shared by all processes */

static uint64_t address_of(int block)
{
	return (1ULL << 40) + block * BLOCK;
}

void gpu_init(void)
{
	struct standin_gpu info = {};
	pthread_mutexattr_t shared;
	int gpu = gpu_open();

	MUST(ioctl(gpu, STANDIN_GPU, &info));
	close(gpu);
	gpu_name = (struct peerlane_pci){ .domain = info.domain, .bus = info.bus, .devfn = info.device << 3 };
	device = MUST(open("/dev/peerlane", O_RDWR));
	taking = shared_memory(sizeof(*taking));
	pthread_mutexattr_init(&shared);
	pthread_mutexattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
	pthread_mutex_init(taking, &shared);
}

int gpu_open(void)
{
	return MUST(open("/dev/" STANDIN_NODE, O_RDWR));
}

/*
 * Allocates the very block that is named, or returns 0 if the driver does not have it back yet.
 * The driver hands out its lowest free block, so this takes those below too, for a moment.
 */
uint64_t gpu_take(int gpu, int block)
{
	uint32_t pages[BLOCK_PAGES];
	uint64_t unwanted[MOST_BLOCKS], wanted = 0;
	int count = 0;

	pthread_mutex_lock(taking);
	do {
		struct standin_alloc args = { .pinnable = 1, .size = BLOCK, .pages = (uintptr_t)pages };

		MUST(ioctl(gpu, STANDIN_ALLOC, &args));
		if (pages[0] == block * BLOCK_PAGES)
			wanted = args.id;
		else
			unwanted[count++] = args.id;
	} while (pages[0] < block * BLOCK_PAGES);
	while (count)
		gpu_give(gpu, unwanted[--count]);
	pthread_mutex_unlock(taking);
	if (wanted)
		MUST(ioctl(gpu, STANDIN_MAP, &(struct standin_map){ wanted, address_of(block) }));
	return wanted;
}

void gpu_give(int gpu, uint64_t allocation)
{
	MUST(ioctl(gpu, STANDIN_FREE, &allocation));
}

/* Maps a block as the GPU sees it, whoever owns it. peerlane.ko has no part in this mapping. */
uint64_t *gpu_view(int gpu, int block)
{
	return MUST(mmap(NULL, BLOCK, PROT_READ | PROT_WRITE, MAP_SHARED, gpu, block * BLOCK));
}

/* Returns PIN's result for a block that this process has taken. */
int gpu_pin(int block)
{
	struct peerlane_pin args = { .address = address_of(block), .length = BLOCK, .gpu = gpu_name };

	return ioctl(device, PEERLANE_PIN, &args);
}

/* Draining pins count. */
uint64_t gpu_pinned_bytes(void)
{
	struct peerlane_info info;

	MUST(ioctl(device, PEERLANE_INFO, &info));
	return info.used;
}

double seconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

/* Is the body of a loop that polls for the end of a drain. */
void gpu_wait(double since, const char *what)
{
	if (seconds() - since > PATIENCE)
		errx(1, "%s: the memory is still pinned after %d s", what, PATIENCE);
	usleep(150000);
}
