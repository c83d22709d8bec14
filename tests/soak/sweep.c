/* Fails each allocation and user copy of PIN and of mmap in turn, through /proc/self/fail-nth. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "soak.h"

/* While one block is pinned, the next needs no new memory section, whose failure Linux would warn of. */
enum { NEIGHBOUR, SWEPT };

static int fail_nth, gpu;

static void arm(int nth)
{
	char text[16];

	MUST(write(fail_nth, text, snprintf(text, sizeof(text), "%d", nth)));
}

/* Returns whether the failure was injected, and leaves errno alone. */
static bool disarm(void)
{
	int saved = errno;
	char text[16] = "";

	/* This read can itself be what fails, if the call fell just short. */
	bool injected = pread(fail_nth, text, sizeof(text) - 1, 0) > 0 && !atoi(text);

	while (write(fail_nth, "0", 1) != 1)
		;
	errno = saved;
	return injected;
}

/* Each of these returns the call's errno, or 0, and whether a failure was injected. */
static int try_pin(int nth, bool *injected)
{
	int pin;

	arm(nth);
	pin = gpu_pin(SWEPT);
	*injected = disarm();
	return pin < 0 ? errno : MUST(close(pin));
}

static int try_mmap(int nth, bool *injected)
{
	/* A place of its own each time, so that every level of page table has to be allocated. */
	void *place = (void *)((64L + nth % 64) << 39);
	int pin = MUST(gpu_pin(SWEPT)), error;
	void *window;

	arm(nth);
	window = mmap(place, BLOCK, PROT_READ | PROT_WRITE, MAP_SHARED, pin, 0);
	*injected = disarm();
	error = window == MAP_FAILED ? errno : MUST(munmap(window, BLOCK));
	MUST(close(pin));
	return error;
}

static void sweep(const char *name, int (*try)(int, bool *), const int *allowed)
{
	int nth = 0, refusals = 0;
	bool injected;

	do {
		uint64_t allocation = gpu_take(gpu, SWEPT);
		const int *expected = allowed;
		int error;

		if (!allocation)
			errx(1, "%s: the provider's pin outlived failure %d", name, nth);
		error = try(++nth, &injected);
		while (*expected && *expected != error)
			expected++;
		if (error && (!injected || !*expected))
			errx(1, "%s with failure %d: %s", name, nth, strerror(error));
		refusals += error != 0;
		gpu_give(gpu, allocation);
		for (double since = seconds(); gpu_pinned_bytes() != BLOCK;)
			gpu_wait(since, name);
	} while (injected);
	printf("%s: %d failures injected, of which %d failed the call\n", name, nth - 1, refusals);
	if (!refusals)
		errx(1, "%s never failed; is fault injection on?", name);
}

void run_sweep(const char *call)
{
	int neighbour;

	fail_nth = MUST(open("/proc/self/fail-nth", O_RDWR));
	gpu = gpu_open();
	gpu_take(gpu, NEIGHBOUR);
	neighbour = MUST(gpu_pin(NEIGHBOUR));
	if (!strcmp(call, "PIN"))
		/* The provider does not tell a lack of RAM from a full BAR. */
		sweep(call, try_pin, (int[]){ ENOMEM, EFAULT, ENOSPC, 0 });
	else if (!strcmp(call, "mmap"))
		sweep(call, try_mmap, (int[]){ ENOMEM, 0 });
	else
		errx(2, "there is no sweep of \"%s\"", call);
	MUST(close(neighbour));
	for (double since = seconds(); gpu_pinned_bytes();)
		gpu_wait(since, "the last pin");
}
