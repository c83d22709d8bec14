/*
 * Pin, transfer and kill cycles. Each worker has one block of GPU memory. It lends the block to a
 * victim, kills the victim, and becomes the next owner as soon as the driver lets it.
 */
#include <fcntl.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "soak.h"

/* A cycle is mostly waiting, for the slow drive and for RCU. */
#define WORKERS 10
/* With more at once, the drive would be done before a victim had had the time to die. */
#define VICTIMS 2
/* Together they keep a quarter to half a second of work queued on the slow drive. */
#define BUSY_READERS 2
#define SOURCE_BYTES (2048 * KIB)
#define WORDS(bytes) ((bytes) / (long)sizeof(uint64_t))

static struct files files;
static uint64_t *source;
static struct {
	atomic_long started, finished, early_kills, landed_after_death, bytes;
} *count;
static sem_t *victims;

struct worker {
	int block, gpu;
	uint64_t allocation, *memory, *buffer;
};

/* SplitMix64. */
static uint64_t draw(uint64_t *state)
{
	uint64_t z = *state += 0x9e3779b97f4a7c15;

	z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
	z = (z ^ z >> 27) * 0x94d049bb133111eb;
	return z ^ z >> 31;
}

static struct plan make_plan(uint64_t seed, long number, int block)
{
	static const enum interface interfaces[] = { RING, RING, RING, RING_FIXED, RING_FIXED, PREAD };
	struct plan plan = { .number = number, .block = block };
	uint64_t state = draw(&seed) + number;

	plan.zone = draw(&state) % ((BLOCK - ZONE) / PAGE + 1) * PAGE;
	for (int slot = 0; slot <= SLOW_READS; slot++) {
		plan.reads[slot].from = draw(&state) % ((SOURCE_BYTES - SLOT) / PAGE) * PAGE;
		plan.reads[slot].length = (1 + draw(&state) % (SLOT / PAGE)) * PAGE;
	}
	plan.map_all = draw(&state) % 16 == 0;
	plan.save = draw(&state) % 4 == 0;
	plan.early_kill = draw(&state) % 8 == 0;
	plan.interface = interfaces[draw(&state) % (sizeof(interfaces) / sizeof(*interfaces))];
	plan.last_act = draw(&state) % LAST_ACTS;
	/* From nothing to 65 ms, with short delays as likely as long ones. */
	plan.kill_delay = 1 << (8 + draw(&state) % 9);
	plan.kill_delay = draw(&state) % plan.kill_delay;
	return plan;
}

static void stamp(uint64_t *zone, uint64_t mark)
{
	for (long i = 0; i < WORDS(ZONE); i++)
		zone[i] = mark;
}

static bool is_stamped(const uint64_t *words, long bytes, uint64_t mark)
{
	return !bytes || (words[0] == mark && !memcmp(words, words + 1, bytes - sizeof(*words)));
}

/*
 * Returns how many reads landed whole. A kill stops the kernel from taking more of a buffer's pages,
 * so a read that it may have interrupted can end after any page.
 */
static int check_zone(const struct plan *plan, const uint64_t *zone, uint64_t mark, bool transferred)
{
	int landed = 0;

	for (int slot = 0; slot <= SLOW_READS; slot++, zone += WORDS(SLOT)) {
		long whole = plan->reads[slot].length, length = !slot && transferred ? whole : 0;

		while (length < whole && zone[WORDS(length)] != mark)
			length += PAGE;
		if (memcmp(zone, source + WORDS(plan->reads[slot].from), length) ||
		    !is_stamped(zone + WORDS(length), SLOT - length, mark))
			errx(1, "cycle %ld: wrong bytes in slot %d", plan->number, slot);
		landed += length == whole;
		count->bytes += length;
	}
	return landed;
}

static int count_begun(const uint64_t *zone, uint64_t mark)
{
	int begun = 0;

	for (int slot = 0; slot <= SLOW_READS; slot++)
		begun += zone[slot * WORDS(SLOT)] != mark;
	return begun;
}

/* A child ends with its parent, so one failure ends the run. */
static pid_t spawn(void)
{
	pid_t child = MUST(fork());

	if (!child)
		MUST(prctl(PR_SET_PDEATHSIG, SIGKILL));
	return child;
}

/* Starts a victim, and kills it a moment after its first or second message. */
static void kill_victim(const struct plan *plan, int messages)
{
	int ends[2], status;
	pid_t child;
	char byte;

	MUST(pipe(ends));
	if (!(child = spawn()))
		victim(plan, &files, ends[1]);
	close(ends[1]);
	while (messages--)
		MUST(read(ends[0], &byte, 1));
	usleep(plan->kill_delay);
	MUST(kill(child, SIGKILL));
	MUST(waitpid(child, &status, 0));
	close(ends[0]);
	if (!WIFSIGNALED(status) || WTERMSIG(status) != SIGKILL)
		errx(1, "cycle %ld: the victim ended by itself, with status %#x", plan->number, status);
}

/* An early kill may come in the middle of PIN or mmap, so it does not count as a cycle. */
static void lend_and_kill(struct worker *w, const struct plan *plan, bool early)
{
	uint64_t *zone = w->memory + WORDS(plan->zone);
	uint64_t old_mark = 0xa1d0000000000000 + plan->number, new_mark = ~old_mark;
	int begun_at_death, landed;
	char name[32];

	MUST(sem_wait(victims));
	stamp(zone, old_mark);
	gpu_give(w->gpu, w->allocation);
	kill_victim(plan, early ? 1 : 2);
	begun_at_death = count_begun(zone, old_mark);
	MUST(sem_post(victims));

	snprintf(name, sizeof(name), "cycle %ld", plan->number);
	for (double since = seconds(); !(w->allocation = gpu_take(w->gpu, w->block));)
		gpu_wait(since, name);
	landed = check_zone(plan, zone, old_mark, !early);
	if (plan->save && !early) {
		MUST(pread(files.saves, w->buffer, SLOT, w->block * SLOT));
		if (memcmp(w->buffer, zone, SLOT))
			errx(1, "%s: wrong bytes were saved", name);
	}

	/* The slow drive serves reads in turn, so ours ends after any that are still to come. */
	if (landed <= SLOW_READS) {
		stamp(zone, new_mark);
		MUST(pread(files.slow, w->buffer, PAGE, 0));
		if (!is_stamped(zone, ZONE, new_mark))
			errx(1, "%s: late DMA changed the next owner's memory", name);
	}
	count->early_kills += early;
	count->landed_after_death += !early && landed > begun_at_death;
}

static void work(int block, long cycles, uint64_t seed, double start)
{
	struct worker w = { .block = block, .gpu = gpu_open(), .buffer = aligned_alloc(PAGE, SLOT) };

	w.memory = gpu_view(w.gpu, block);
	if (!(w.allocation = gpu_take(w.gpu, block)))
		errx(1, "block %d is in use", block);
	for (long number; (number = count->started++) < cycles;) {
		struct plan plan = make_plan(seed, number, block);

		if (plan.early_kill)
			lend_and_kill(&w, &plan, true);
		lend_and_kill(&w, &plan, false);
		if ((number = ++count->finished) % 500 == 0)
			printf("%ld cycles in %.0f s\n", number, seconds() - start);
	}
}

static int open_source(const char *path, int flags)
{
	int file = MUST(open(path, O_RDWR | O_DIRECT | flags, 0600));

	if (MUST(write(file, source, SOURCE_BYTES)) != SOURCE_BYTES)
		errx(1, "%s: short write", path);
	MUST(fsync(file));
	return file;
}

static void prepare(uint64_t seed)
{
	count = shared_memory(sizeof(*count));
	victims = shared_memory(sizeof(*victims));
	MUST(sem_init(victims, true, VICTIMS));
	source = shared_memory(SOURCE_BYTES); /* so that fork has no page tables to copy */
	for (long i = 0; i < WORDS(SOURCE_BYTES); i++)
		source[i] = draw(&seed);
	files.source = open_source("/mnt/nvme/source", O_CREAT);
	files.saves = open_source("/mnt/nvme/saves", O_CREAT);
	files.slow = open_source("/dev/disk/by-serial/slow", 0);
}

/* The slow drive delays a read only while it is over its rate. This keeps it there. */
static _Noreturn void keep_drive_busy(void)
{
	void *buffer = aligned_alloc(PAGE, SOURCE_BYTES);

	for (;;)
		MUST(pread(files.slow, buffer, SOURCE_BYTES, 0));
}

void run_cycles(long cycles, uint64_t seed)
{
	double start = seconds();
	pid_t busy[BUSY_READERS];
	int status;

	prepare(seed);
	for (int i = 0; i < BUSY_READERS; i++)
		if (!(busy[i] = spawn()))
			keep_drive_busy();
	for (int block = 0; block < WORKERS; block++) {
		if (!spawn()) {
			work(block, cycles, seed, start);
			exit(0);
		}
	}
	for (int i = 0; i < WORKERS; i++) {
		MUST(wait(&status));
		if (status)
			errx(1, "a worker failed, with seed %lu", seed);
	}
	for (int i = 0; i < BUSY_READERS; i++) {
		MUST(kill(busy[i], SIGKILL));
		MUST(waitpid(busy[i], NULL, 0));
	}

	printf("%ld cycles and %ld early kills in %.0f s, seed %lu: %ld MiB checked; in %ld cycles DMA landed after its owner's death\n",
	       count->finished, count->early_kills, seconds() - start, seed, count->bytes >> 20, count->landed_after_death);
	if (count->landed_after_death * 4 <= cycles)
		errx(1, "too few kills came with DMA in flight for the run to prove anything");
}
