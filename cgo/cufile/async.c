// SPDX-License-Identifier: Apache-2.0
/*
 * Stream-ordered calls. Each is deferred: libpeerlane puts it in the stream, and
 * asks for its range when the stream gets there. One that cannot be waits for the
 * stream and runs in the caller's thread, which keeps the order too.
 */
#include <errno.h>
#include <pthread.h>

#include "internal.h"

#define ARGUMENTS (CU_FILE_STREAM_FIXED_BUF_OFFSET | CU_FILE_STREAM_FIXED_FILE_OFFSET | CU_FILE_STREAM_FIXED_FILE_SIZE)

struct call {
	struct transfer transfer;
	const size_t *size;
	const off_t *file_offset, *buffer_offset;
	unsigned late; /* the arguments that are read when the stream gets there */
	ssize_t *done;
	int refusal; /* of the late ones */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t none_left = PTHREAD_COND_INITIALIZER;
static long deferred;

static void count_deferred(int change)
{
	pthread_mutex_lock(&lock);
	if (!(deferred += change))
		pthread_cond_broadcast(&none_left);
	pthread_mutex_unlock(&lock);
}

void async_finish(void)
{
	int cancel_state;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	pthread_mutex_lock(&lock);
	while (deferred)
		pthread_cond_wait(&none_left, &lock);
	pthread_mutex_unlock(&lock);
	pthread_setcancelstate(cancel_state, NULL);
}

void async_in_child(void)
{
	pthread_mutex_init(&lock, NULL);
	pthread_cond_init(&none_left, NULL);
	deferred = 0;
}

static void read_arguments(struct call *c, unsigned which)
{
	if (which & CU_FILE_STREAM_FIXED_FILE_SIZE)
		c->transfer.size = *c->size;
	if (which & CU_FILE_STREAM_FIXED_FILE_OFFSET)
		c->transfer.file_offset = *c->file_offset;
	if (which & CU_FILE_STREAM_FIXED_BUF_OFFSET)
		c->transfer.buffer_offset = *c->buffer_offset;
}

/* count is the bytes moved or a negated error. */
static CUfileError_t deliver(const struct call *c, ssize_t count)
{
	bool from_system = count < 0 && !IS_CUFILE_ERR(count);

	*c->done = from_system ? -1 : count;
	if (count >= 0)
		return ANSWER(CU_FILE_SUCCESS);
	errno = -count;
	return ANSWER(from_system ? CU_FILE_IO_ERROR : (CUfileOpError)-count);
}

static void begin(void *context, struct peerlane_request *request)
{
	struct call *c = context;
	struct transfer *t = &c->transfer;

	read_arguments(c, c->late);
	c->refusal = transfer_settle(t);
	*request = t->request;
}

static void end(void *context, const struct peerlane_result *result)
{
	struct call *c = context;
	ssize_t count = c->refusal ? -c->refusal : transfer_end(&c->transfer, result);

	/* A program that has been told of its stream's failure may have freed the count. */
	if (result->status != PEERLANE_ERR_CUDA)
		deliver(c, count);
	free(c);
	count_deferred(-1);
}

/* Returns NULL, or why the call cannot be queued. It sets *error if waiting would not help either. */
static const char *defer(struct call *given, CUstream stream, int *error)
{
	struct transfer *t = &given->transfer;
	struct peerlane_request request;
	struct call *c;
	int status;

	if (!t->size || t->request.length != t->size)
		return "its size is 0, or more than its memory holds";
	if (!transfer_refresh(t))
		return peerlane_last_error();
	if (!cuda_is_stream_of(stream, t->origin + t->request.buffer_offset, t->gpu))
		return "its default stream is not that of the memory's context";
	if (!(c = malloc(sizeof(*c))))
		return "memory is short";
	*c = *given;
	c->transfer.wrapped = false; /* the hooks may not close a buffer, so the caller does */
	request = t->request;
	request.stream = stream;
	count_deferred(+1);
	if (!(status = peerlane_defer(&request, &(struct peerlane_hooks){ .begin = c->late ? begin : NULL, .end = end, .context = c })))
		return NULL;
	free(c);
	count_deferred(-1);
	*error = status == PEERLANE_ERR_NO_P2P ? code_of(status) : 0;
	return peerlane_last_error();
}

/* Could other values of the late arguments mend it? */
static bool may_pass(const struct call *c, int error)
{
	return c->late && (error == CU_FILE_INVALID_VALUE || error == CU_FILE_INVALID_MAPPING_RANGE ||
			   error == CU_FILE_CUDA_POINTER_RANGE_ERROR);
}

static CUfileError_t run(struct call c, CUstream stream)
{
	struct transfer *t = &c.transfer;
	CUfileError_t answer;
	const char *why;
	int error;

	if (!t->handle || !t->base || !c.size || !c.file_offset || !c.buffer_offset || !c.done) {
		report_failure("a stream-ordered call was given a null pointer");
		return c.done ? deliver(&c, -CU_FILE_INVALID_VALUE) : ANSWER(CU_FILE_INVALID_VALUE);
	}
	c.late = ARGUMENTS & ~stream_flags(stream);
	read_arguments(&c, ARGUMENTS);
	t->roaming = c.late & CU_FILE_STREAM_FIXED_BUF_OFFSET;
	if (!(error = transfer_prepare(t, &why)))
		why = defer(&c, stream, &error);
	transfer_release(t);
	if (!why)
		return ANSWER(CU_FILE_SUCCESS);
	if (error && !may_pass(&c, error)) {
		report_refusal(t, why);
		return deliver(&c, -error);
	}

	if ((answer = cuda_drain(stream, why)).err) {
		*c.done = -(ssize_t)answer.err;
		return answer;
	}
	read_arguments(&c, c.late);
	t->roaming = false;
	/* A default stream is the thread's, and the memory may belong to another context. */
	t->wait = cuda_is_default(stream) ? FOR_LEGACY_STREAM : FOR_NOTHING;
	return deliver(&c, transfer_run(t));
}

CUfileError_t cuFileReadAsync(CUfileHandle_t handle, void *base, size_t *size, off_t *file_offset, off_t *buffer_offset,
			      ssize_t *done, CUstream stream)
{
	return run((struct call){ { .handle = handle, .base = base }, size, file_offset, buffer_offset, .done = done }, stream);
}

CUfileError_t cuFileWriteAsync(CUfileHandle_t handle, void *base, size_t *size, off_t *file_offset, off_t *buffer_offset,
			       ssize_t *done, CUstream stream)
{
	return run((struct call){ { .write = true, .handle = handle, .base = base }, size, file_offset, buffer_offset, .done = done },
		   stream);
}
