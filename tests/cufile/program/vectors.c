/* Cases about the vectored calls, which NVIDIA's 1.17 lacks. The system's are their oracle. */
#include <sys/uio.h>

#include "program.h"

void test_host_vectors(void)
{
	enum { MOST = 40, ROOM = 3 * MiB };
	struct file in = open_file("data", O_RDONLY), out = open_file("out", O_RDWR | O_CREAT | O_TRUNC);
	int model = open("model", O_RDWR | O_CREAT | O_TRUNC, 0600);
	char *ours = calloc(1, ROOM), *theirs = calloc(1, ROOM), *whole;
	unsigned seed = 1;
	off_t size;

	OK(cuFileBufRegister(ours, ROOM, 0));
	for (int round = 0; round < 30; round++) {
		int count = rand_r(&seed) % MOST, unit = round % 2 ? 4096 : 1;
		off_t from = (round % 5 ? rand_r(&seed) % WHOLE : WHOLE - 50000) / unit * unit;
		CUfileIOVec_t vectors[MOST];
		struct iovec system[MOST];
		ssize_t want;

		for (int i = 0; i < count; i++) {
			size_t at = (MOST - i) * 64 * KiB + rand_r(&seed) % 5000 / unit * unit;

			vectors[i] = (CUfileIOVec_t){ ours + at, i % 7 == 3 ? 0 : rand_r(&seed) % 30000 / unit * unit };
			system[i] = (struct iovec){ theirs + at, vectors[i].len };
		}
		want = preadv(in.fd, system, count, from);
		EQUAL(cuFileReadv(in.handle, vectors, count, from, 0), want);
		TRUE(!memcmp(ours, theirs, ROOM));
		expect(CUFILE_READ, HOST, want);
		want = pwritev(model, system, count, from / 8);
		EQUAL(cuFileWritev(out.handle, vectors, count, from / 8, 0), want);
		expect(CUFILE_WRITE, HOST, want);
	}
	whole = malloc(size = lseek(model, 0, SEEK_END));
	TRUE(pread(model, whole, size, 0) == size && file_holds("out", 0, whole, size) && lseek(out.fd, 0, SEEK_END) == size);

	/* One bad vector keeps all from moving. */
	FAILS(cuFileWritev(out.handle, ((CUfileIOVec_t[]){ { ours, 10 }, { NULL, 10 } }), 2, size, 0), EINVAL);
	FAILS(cuFileWritev(out.handle, ((CUfileIOVec_t[]){ { ours, 10 }, { ours, ROOM + 1 } }), 2, size, 0), CU_FILE_INVALID_MAPPING_RANGE);
	EQUAL(lseek(out.fd, 0, SEEK_END), size);
	FAILS(cuFileReadv(in.handle, NULL, 1, 0, 0), CU_FILE_INVALID_VALUE);
	FAILS(cuFileReadv(in.handle, NULL, 0, 0, 1), CU_FILE_INVALID_VALUE);
	FAILS(cuFileReadv(in.handle, NULL, 0, -1, 0), CU_FILE_INVALID_VALUE);
	FAILS(cuFileReadv(in.handle, (CUfileIOVec_t *)ours, SIZE_MAX, 0, 0), CU_FILE_INVALID_VALUE);
	FAILS(cuFileWritev(in.handle, NULL, 0, 0, 0), CU_FILE_INVALID_FILE_OPEN_FLAG);
	OK(cuFileBufDeregister(ours));
	free(ours), free(theirs), free(whole);
	close(model);
	close_file(in);
	close_file(out);
}

void test_mixed_vectors(void)
{
	struct file in = open_file("data", O_RDONLY), out = open_file("out", O_WRONLY | O_CREAT | O_TRUNC);
	char *registered = gpu_alloc(2 * MiB), *other = gpu_alloc(2 * MiB), host[4096];
	CUfileIOVec_t vectors[] = { { registered + MiB, 8192 }, { host, 4096 }, { other + 1, 4096 }, { registered, 4096 } };

	OK(cuFileBufRegister(registered, 2 * MiB, 0));
	EQUAL(cuFileReadv(in.handle, vectors, 4, 4096, 0), 5 * 4096);
	TRUE(gpu_holds(registered + MiB, data + 4096, 8192) && !memcmp(host, data + 3 * 4096, 4096));
	TRUE(gpu_holds(other + 1, data + 4 * 4096, 4096) && gpu_holds(registered, data + 5 * 4096, 4096));
	expect(CUFILE_READ, DIRECT, 3 * 4096);
	expect(CUFILE_READ, RELAY, 4096);
	expect(CUFILE_READ, HOST, 4096);
	EQUAL(cuFileWritev(out.handle, vectors, 4, 0, 0), 5 * 4096);
	TRUE(file_holds("out", 0, data + 4096, 5 * 4096));
	expect(CUFILE_WRITE, STAGED, 4 * 4096);
	expect(CUFILE_WRITE, HOST, 4096);
	OK(cuFileBufDeregister(registered));
	gpu_free(registered);
	gpu_free(other);
	close_file(in);
	close_file(out);
}
