/*
 * Preloaded around the real libibverbs, this gives Soft-RoCE what only real NICs have: dma-buf and
 * nvidia-peermem. It ends the process at any argument that those would refuse, or that would make
 * the CPU touch a GPU. It needs the stand-in GPU that is made of host memory.
 *
 * SHIM_OFFERS  holds "dma-buf", "peermem" or both
 * SHIM_DROPS   "writes" to a GPU or "reads" from it move nothing, and report success
 * SHIM_HOLDS   names a FIFO: a write to a GPU is posted only when that has been opened and closed
 * SHIM_LACKS   "uc" makes it a NIC without unreliable connections
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define CHECK(condition) \
	do { if (!(condition)) { fprintf(stderr, "verbs shim: not true: %s\n", #condition); _exit(99); } } while (0)
#define PAGE 4096

static __typeof__(ibv_open_device) *real_ibv_open_device;
static __typeof__(ibv_create_qp) *real_ibv_create_qp;
static __typeof__(ibv_reg_mr_iova2) *real_ibv_reg_mr_iova2;
static __typeof__(ibv_reg_dmabuf_mr) *real_ibv_reg_dmabuf_mr;
static __typeof__(ibv_dereg_mr) *real_ibv_dereg_mr;
static __typeof__(ibv_post_send) *real_post_send;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct ibv_mr *on_gpu[64];

static bool says(const char *variable, const char *word)
{
	return strstr(getenv(variable) ?: "", word);
}

/* The host memory behind device addresses, or NULL if they are not all in one allocation. */
static void *backing(uint64_t address, size_t length)
{
	void *cuda = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), *host = NULL;
	unsigned (*find)(uint64_t, size_t, void **) = cuda ? dlsym(cuda, "standinHostAddress") : NULL;

	return find && !find(address, length, &host) ? host : NULL;
}

static bool replace(struct ibv_mr *old, struct ibv_mr *new)
{
	bool found = false;

	pthread_mutex_lock(&lock);
	for (int i = 0; i < 64 && !found; i++)
		if ((found = on_gpu[i] == old))
			on_gpu[i] = new;
	pthread_mutex_unlock(&lock);
	return found;
}

static bool is_gpu_key(uint32_t key)
{
	bool found = false;

	pthread_mutex_lock(&lock);
	for (int i = 0; i < 64; i++)
		found |= on_gpu[i] && (on_gpu[i]->lkey == key || on_gpu[i]->rkey == key);
	pthread_mutex_unlock(&lock);
	return found;
}

static struct ibv_mr *register_gpu(struct ibv_pd *pd, uint64_t address, size_t length, uint64_t iova, unsigned access)
{
	void *host = backing(address, length);
	struct ibv_mr *mr;

	CHECK(host && length > 0 && address % PAGE == iova % PAGE);
	CHECK(access & IBV_ACCESS_LOCAL_WRITE);
	CHECK(!(access & ~(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_RELAXED_ORDERING)));
	mr = real_ibv_reg_mr_iova2(pd, host, length, iova, access);
	CHECK(mr && replace(NULL, mr));
	return mr;
}

static struct ibv_mr *our_ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access)
{
	if (says("SHIM_OFFERS", "peermem") && backing((uintptr_t)address, 1))
		return register_gpu(pd, (uintptr_t)address, length, iova, access);
	return real_ibv_reg_mr_iova2(pd, address, length, iova, access);
}

static struct ibv_mr *our_ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access)
{
	struct { uint64_t address, size; } exported;
	struct ibv_mr *mr;

	if (!says("SHIM_OFFERS", "dma-buf"))
		return real_ibv_reg_dmabuf_mr(pd, offset, length, iova, fd, access);
	if (fd == -1) {
		errno = EBADF;
		return NULL;
	}
	CHECK(pread(fd, &exported, sizeof(exported), 0) == sizeof(exported));
	CHECK(offset <= exported.size && length <= exported.size - offset);
	mr = register_gpu(pd, exported.address + offset, length, iova, access);
	mr->addr = (void *)offset; /* as the real call leaves it */
	return mr;
}

static int our_ibv_dereg_mr(struct ibv_mr *mr)
{
	replace(mr, NULL);
	return real_ibv_dereg_mr(mr);
}

static struct ibv_qp *our_ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	CHECK(!strcmp(getenv("MLX5_SCATTER_TO_CQE") ?: "", "0"));
	if (attr->qp_type == IBV_QPT_UC && says("SHIM_LACKS", "uc")) {
		errno = EOPNOTSUPP;
		return NULL;
	}
	return real_ibv_create_qp(pd, attr);
}

static void hold(const char *fifo)
{
	int fd;
	char byte;

	if (!fifo || !*fifo)
		return;
	fd = TEMP_FAILURE_RETRY(open(fifo, O_RDONLY | O_CLOEXEC));
	CHECK(fd >= 0 && TEMP_FAILURE_RETRY(read(fd, &byte, 1)) == 0);
	close(fd);
}

static int our_post_send(struct ibv_qp *qp, struct ibv_send_wr *list, struct ibv_send_wr **bad)
{
	for (struct ibv_send_wr *wr = list; wr; wr = wr->next) {
		bool from_gpu = wr->num_sge && is_gpu_key(wr->sg_list->lkey);

		CHECK(!(from_gpu && wr->send_flags & IBV_SEND_INLINE));
		if (wr->opcode == IBV_WR_RDMA_WRITE && is_gpu_key(wr->wr.rdma.rkey))
			hold(getenv("SHIM_HOLDS"));
		if (wr->opcode == IBV_WR_RDMA_WRITE &&
		    (from_gpu ? says("SHIM_DROPS", "reads") : is_gpu_key(wr->wr.rdma.rkey) && says("SHIM_DROPS", "writes")))
			wr->num_sge = 0;
	}
	return real_post_send(qp, list, bad);
}

static struct ibv_context *our_ibv_open_device(struct ibv_device *device)
{
	struct ibv_context *context = real_ibv_open_device(device);

	if (context) {
		real_post_send = context->ops.post_send;
		context->ops.post_send = our_post_send;
	}
	return context;
}

/* peerlane looks every call up by version in the library itself, which passes a preloaded one by. */
void *dlvsym(void *library, const char *name, const char *version)
{
	void *found = ((__typeof__(dlvsym) *)dlsym(RTLD_NEXT, "dlvsym"))(library, name, version);

#define WRAP(call) if (found && !strcmp(name, #call)) return real_##call = found, our_##call;
	WRAP(ibv_open_device)
	WRAP(ibv_create_qp)
	WRAP(ibv_reg_mr_iova2)
	WRAP(ibv_reg_dmabuf_mr)
	WRAP(ibv_dereg_mr)
	return found;
}
