/* A cuFile program, as its users write them. See main.c. */
#ifndef PROGRAM_H
#define PROGRAM_H

#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../../standin/cuda/api.h"
#ifndef REAL_HEADERS
#define PEERLANE_CUFILE_WITHOUT_CUDA_H
#endif
#include <cufile.h>

#ifndef PEERLANE_CUFILE_H
/* These came after 1.17. */
typedef struct {
	void *base;
	size_t len;
} CUfileIOVec_t;
ssize_t cuFileReadv(CUfileHandle_t, const CUfileIOVec_t *, size_t, off_t, unsigned) __attribute__((weak));
ssize_t cuFileWritev(CUfileHandle_t, const CUfileIOVec_t *, size_t, off_t, unsigned) __attribute__((weak));
#endif

#define KiB ((size_t)1 << 10)
#define MiB ((size_t)1 << 20)
#define LENGTH(array) (sizeof(array) / sizeof(*(array)))

/* The file "data" holds these bytes, and ends inside a sector. */
#define WHOLE (6 * MiB)
#define TAIL 100
#define DATA_SIZE (WHOLE + TAIL)
extern unsigned char *data;

/* A wrong answer is printed and fails the program, which carries on. */
void compare(long long got, long long want, const char *what, const char *file, int line);
#define EQUAL(got, want) compare((long long)(got), (long long)(want), #got, __FILE__, __LINE__)
#define TRUE(condition) EQUAL(!!(condition), 1)
#define ANSWERS(call, code) EQUAL((call).err, code)
#define OK(call) ANSWERS(call, CU_FILE_SUCCESS)
#define FAILS(call, error) (errno = 0, EQUAL(call, -1), EQUAL(errno, error))

/* Declares the route that bytes take where peer-to-peer works. The summary must agree. */
enum route { DIRECT, RELAY, STAGED, HOST };
void expect(int opcode, enum route route, size_t bytes);

struct file {
	int fd;
	CUfileHandle_t handle;
};
CUfileError_t register_descriptor(int fd, CUfileHandle_t *handle);
struct file open_file(const char *name, int flags);
void close_file(struct file file);
bool file_holds(const char *name, off_t offset, const void *want, size_t length);

CUfileIOParams_t entry(int opcode, struct file file, void *base, size_t size, off_t file_offset, off_t buffer_offset);

/* Calls libcuda, which must succeed. */
void call_cuda(const char *name, const uintptr_t *arguments);
#define CUDA(name, ...) call_cuda(#name, (const uintptr_t[6]){ __VA_ARGS__ })
#define P(pointer) ((uintptr_t)(pointer))

void use_gpu(void);
CUstream new_stream(void);
/* Holds a stream until let_go(). */
void hold(CUstream stream);
void let_go(void);
char *gpu_alloc(size_t size);
void gpu_free(char *memory);
void gpu_put(char *memory, const void *from, size_t length);
bool gpu_holds(const char *memory, const void *want, size_t length);

/* Separate pieces side by side, as in PyTorch's expandable segments. */
#define PIECE (2 * MiB)
char *segment_alloc(int pieces);
void segment_unmap(char *piece);

#define HOST_CASES(X) X(parameters) X(driver) X(handles) X(buffers) X(host_transfers) X(refusals) X(host_batches) X(batch_refusals) \
	X(cancel_forgets) X(statistics)
/* Host memory too, but where this library promises more than NVIDIA's. */
#define OWN_CASES(X) X(descriptors) X(overshoot) X(unsupported) X(limits) X(full_batch) X(host_vectors) X(forked) X(last_close)
#define CONSUMER_CASES(X) X(pytorch) X(kvikio) X(fastsafetensors) X(lmcache) X(nixl) X(dali)
#define GPU_CASES(X) X(memory_kinds) X(ranges) X(reallocation) X(once_host) X(segments) X(threads) X(failed_entries) \
	X(mixed_vectors) X(gpu_statistics) X(reads_wait_for_one_stream) X(writes_wait_for_all) \
	X(stream_order) X(stream_chain) X(stream_refusals) X(no_context) X(close_behind_stream)
/* These need a setting of their own. */
#define LONE_CASES(X) X(capturing) X(refused_by_policy) X(fork_after_open) X(cancel) X(closed_stderr) \
	X(many_streams) X(own_context) X(growing_segment) X(unqueued) X(green_stream) X(short_write_wait) X(beside_capture) X(compatibility_mode) X(no_identity)

#define DECLARE(name) void test_##name(void);
HOST_CASES(DECLARE) OWN_CASES(DECLARE) CONSUMER_CASES(DECLARE) GPU_CASES(DECLARE) LONE_CASES(DECLARE)

#endif
