/* The process that pins, transfers, and is killed. */
#include <linux/io_uring.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "soak.h"

static void *map_ring(int ring, size_t length, off_t part)
{
	return MUST(mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, ring, part));
}

/* A process that has submitted to a ring can die, and close its pin, before the drive is done. */
static void submit_slow_reads(const struct plan *plan, int slow, char *zone)
{
	struct io_uring_params ring_is = {};
	int ring = MUST(syscall(SYS_io_uring_setup, SLOW_READS, &ring_is));
	char *queue = map_ring(ring, ring_is.sq_off.array + SLOW_READS * sizeof(uint32_t), IORING_OFF_SQ_RING);
	struct io_uring_sqe *entries = map_ring(ring, SLOW_READS * sizeof(*entries), IORING_OFF_SQES);
	bool fixed = plan->interface == RING_FIXED;

	if (fixed)
		MUST(syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS, &(struct iovec){ zone, ZONE }, 1));
	for (int i = 0; i < SLOW_READS; i++) {
		entries[i] = (struct io_uring_sqe){
			.opcode = fixed ? IORING_OP_READ_FIXED : IORING_OP_READ,
			.fd = slow,
			.addr = (uintptr_t)zone + (1 + i) * SLOT,
			.off = plan->reads[1 + i].from,
			.len = plan->reads[1 + i].length,
		};
		((uint32_t *)(queue + ring_is.sq_off.array))[i] = i;
	}
	*(uint32_t *)(queue + ring_is.sq_off.tail) = SLOW_READS;
	if (MUST(syscall(SYS_io_uring_enter, ring, SLOW_READS, 0, 0, NULL, 0)) != SLOW_READS)
		errx(1, "cycle %ld: the ring took too few reads", plan->number);
}

static void read_into_slot(const struct plan *plan, int file, char *zone, int slot)
{
	long length = plan->reads[slot].length;

	if (MUST(pread(file, zone + slot * SLOT, length, plan->reads[slot].from)) != length)
		errx(1, "cycle %ld: short read", plan->number);
}

void victim(const struct plan *plan, const struct files *files, int pipe)
{
	long start = plan->map_all ? 0 : plan->zone, length = plan->map_all ? BLOCK : ZONE;
	int gpu = gpu_open(), pin;
	uint64_t allocation = gpu_take(gpu, plan->block);
	char *window, *zone;

	if (!allocation)
		errx(1, "cycle %ld: its block is taken", plan->number);
	MUST(write(pipe, "", 1));

	pin = MUST(gpu_pin(plan->block));
	window = MUST(mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, pin, start));
	zone = window + (plan->zone - start);
	read_into_slot(plan, files->source, zone, 0);
	if (plan->save && MUST(pwrite(files->saves, zone, SLOT, plan->block * SLOT)) != SLOT)
		errx(1, "cycle %ld: short write", plan->number);

	if (plan->interface == PREAD) {
		MUST(write(pipe, "", 1));
		for (int slot = 1; slot <= SLOW_READS; slot++)
			read_into_slot(plan, files->slow, zone, slot);
	} else {
		submit_slow_reads(plan, files->slow, zone);
		MUST(write(pipe, "", 1));
	}

	/* The kill races with these. */
	if (plan->last_act == CLOSE_PIN)
		MUST(close(pin));
	else if (plan->last_act == UNMAP)
		MUST(munmap(window, length));
	else if (plan->last_act == FREE_MEMORY)
		gpu_give(gpu, allocation);
	for (;;)
		pause();
}
