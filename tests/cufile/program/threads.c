/* Cases about threads. */
#include <pthread.h>

#include "program.h"

#define SOME (64 * KiB)
#define THREADS 8
#define ROUNDS 4

static char *shared;

/* These threads have no CUDA context, and each registers what it uses while the others transfer. */
static void *work(void *argument)
{
	size_t index = (uintptr_t)argument;
	char *mine = shared + index * ROUNDS * SOME;

	for (int round = 0; round < ROUNDS; round++) {
		struct file in = open_file("data", O_RDONLY);

		if (round % 2)
			OK(cuFileBufRegister(mine, ROUNDS * SOME, 0));
		EQUAL(cuFileRead(in.handle, mine, SOME, mine - shared + round * SOME, round * SOME), SOME);
		expect(CUFILE_READ, round % 2 ? DIRECT : RELAY, SOME);
		if (round % 2)
			OK(cuFileBufDeregister(mine));
		close_file(in);
	}
	return NULL;
}

static void *read_behind_gate(void *handle)
{
	EQUAL(cuFileRead(handle, shared, SOME, SOME, 0), SOME);
	expect(CUFILE_READ, RELAY, SOME);
	return NULL;
}

void test_threads(void)
{
	pthread_t threads[THREADS];
	struct file in = open_file("data", O_RDONLY), other;
	char byte;

	shared = gpu_alloc(4 * MiB);
	/* This keeps the allocation's one pin from coming and going. */
	OK(cuFileBufRegister(shared + 3 * MiB, 1, 0));
	for (uintptr_t i = 0; i < THREADS; i++)
		TRUE(!pthread_create(&threads[i], NULL, work, (void *)i));
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	TRUE(gpu_holds(shared, data, THREADS * ROUNDS * SOME));
	OK(cuFileBufDeregister(shared + 3 * MiB));

	/* One transfer is stuck behind GPU work. A lock held across it would hang the calls that follow. */
	hold(NULL);
	TRUE(!pthread_create(&threads[0], NULL, read_behind_gate, in.handle));
	usleep(100000);
	other = open_file("data", O_RDONLY);
	OK(cuFileBufRegister(&byte, 1, 0));
	EQUAL(cuFileRead(in.handle, &byte, 1, 0, 0), 1);
	expect(CUFILE_READ, HOST, 1);
	OK(cuFileBufDeregister(&byte));
	close_file(other);
	let_go();
	pthread_join(threads[0], NULL);
	TRUE(gpu_holds(shared, data + SOME, SOME));
	gpu_free(shared);
	close_file(in);
}
