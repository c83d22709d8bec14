/* What the parts of the soak program share. It runs in the rig, as root; see docs/rig.md. */
#ifndef SOAK_H
#define SOAK_H

#include <err.h>
#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#define KIB 1024L
#define PAGE (4 * KIB)
#define BLOCK (2048 * KIB)

/* Yields the call's result, or ends the process if that is -1 or MAP_FAILED. */
#define MUST(call)                                                 \
	({                                                         \
		__auto_type result_ = (call);                      \
		if ((long)result_ == -1)                           \
			err(1, "%s:%d: %s", __FILE__, __LINE__, #call); \
		result_;                                           \
	})

static inline void *shared_memory(size_t bytes)
{
	return MUST(mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
}

/* gpu.c: GPU 0 of the stand-in, in blocks that are numbered from the start of its BAR. */
void gpu_init(void);
int gpu_open(void);
uint64_t gpu_take(int gpu, int block);
void gpu_give(int gpu, uint64_t allocation);
uint64_t *gpu_view(int gpu, int block);
int gpu_pin(int block);
uint64_t gpu_pinned_bytes(void);
void gpu_wait(double since, const char *what);
double seconds(void);

/*
 * A cycle's DMA stays within one zone of its block. The first slot takes the transfer that
 * completes, and the others the slow reads that the kill interrupts.
 */
#define SLOT (32 * KIB)
#define SLOW_READS 3
#define ZONE (SLOT * (1 + SLOW_READS))

enum interface { RING, RING_FIXED, PREAD };
enum last_act { NOTHING, CLOSE_PIN, UNMAP, FREE_MEMORY, LAST_ACTS };

/* All that is random in a cycle. */
struct plan {
	long number;
	int block;
	long zone; /* its offset in the block */
	struct {
		long from, length;
	} reads[1 + SLOW_READS];
	bool map_all, save, early_kill;
	enum interface interface;
	enum last_act last_act;
	useconds_t kill_delay;
};

/* Open for direct I/O. The source and the slow drive hold the same bytes. */
struct files {
	int source, slow, saves;
};

/* victim.c writes a byte to its pipe once it has the memory, and another once it is due to die. */
_Noreturn void victim(const struct plan *plan, const struct files *files, int pipe);

void run_cycles(long cycles, uint64_t seed);
void run_sweep(const char *call);

#endif
