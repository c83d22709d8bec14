// SPDX-License-Identifier: Apache-2.0
/* File handles. A handle is libpeerlane's number for the file, so a stale one is never mistaken for another. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "internal.h"

/* What a descriptor referred to when it was registered. The caller may have closed it since. */
struct descriptor {
	uintptr_t number;
	dev_t device;
	ino_t inode;
	int flags;
};

struct handle {
	uintptr_t file;
	struct descriptor descriptor;
};

static void *handles;
static void *descriptors; /* the latest registration of each number */

void handles_forget(void)
{
	table_clear(&descriptors, NULL);
	table_clear(&handles, free);
}

int handle_flags(CUfileHandle_t handle)
{
	struct handle *h;
	int flags;

	driver_lock();
	h = table_find(&handles, (uintptr_t)handle);
	flags = h ? h->descriptor.flags : -1;
	driver_unlock();
	return flags;
}

static int refuse(int code, int fd, const char *why)
{
	report_failure("cuFileHandleRegister: descriptor %d %s", fd, why);
	return code;
}

static int inspect(int fd, struct descriptor *descriptor)
{
	int flags = fcntl(fd, F_GETFL);
	struct stat stat;

	if (flags < 0 || fstat(fd, &stat))
		return refuse(CU_FILE_INVALID_VALUE, fd, "is not open");
	if (!S_ISREG(stat.st_mode) && !S_ISBLK(stat.st_mode))
		return refuse(CU_FILE_INVALID_FILE_TYPE, fd, "is not a regular file or block device");
	if (flags & (O_APPEND | O_PATH))
		return refuse(CU_FILE_INVALID_FILE_OPEN_FLAG, fd, "was opened with O_APPEND or O_PATH");
	*descriptor = (struct descriptor){ fd, stat.st_dev, stat.st_ino, flags };
	return CU_FILE_SUCCESS;
}

static int add(struct handle *h, peerlane_manager manager)
{
	struct descriptor *now = &h->descriptor, *before = table_find(&descriptors, now->number);

	if (!driver_still_has(manager))
		return CU_FILE_DRIVER_NOT_INITIALIZED;
	if (before && before->device == now->device && before->inode == now->inode && before->flags == now->flags)
		return CU_FILE_HANDLE_ALREADY_REGISTERED;
	if (before)
		table_remove(&descriptors, before);
	if (table_add(&descriptors, now) && table_add(&handles, h))
		return CU_FILE_SUCCESS;
	table_remove(&descriptors, now);
	return CU_FILE_NOMEM_ERROR;
}

static int adopt(struct handle *h, int fd, peerlane_file *file)
{
	peerlane_manager manager;
	int status, code = driver_manager(&manager) ?: inspect(fd, &h->descriptor);

	if (code)
		return code;
	status = peerlane_file_adopt(manager, fd, file);
	report_spare(h->descriptor.device, h->descriptor.inode);
	if (status) {
		code = report_status("cuFileHandleRegister", status);
		return errno == EMFILE || errno == ENFILE ? CU_FILE_GETNEWFD_FAILED : code;
	}
	h->file = *file;
	driver_lock();
	code = add(h, manager);
	driver_unlock();
	if (code)
		peerlane_file_close(*file);
	return code;
}

CUfileError_t cuFileHandleRegister(CUfileHandle_t *handle, CUfileDescr_t *description)
{
	peerlane_file file;
	struct handle *h;
	int code;

	if (!handle || !description)
		return ANSWER(CU_FILE_INVALID_VALUE);
	if (description->type != CU_FILE_HANDLE_TYPE_OPAQUE_FD) {
		report_failure("cuFileHandleRegister: only file descriptors are supported, not type %u", description->type);
		return ANSWER(CU_FILE_IO_NOT_SUPPORTED);
	}
	if (!(h = malloc(sizeof(*h))))
		return ANSWER(CU_FILE_NOMEM_ERROR);
	if ((code = adopt(h, description->handle.fd, &file)))
		free(h);
	else
		*handle = (CUfileHandle_t)file;
	COUNT(hdl_register_ops, !code);
	return ANSWER(code);
}

void cuFileHandleDeregister(CUfileHandle_t handle)
{
	struct handle *h;
	int status;

	driver_lock();
	if ((h = table_find(&handles, (uintptr_t)handle))) {
		table_remove(&handles, h);
		table_remove(&descriptors, &h->descriptor);
	}
	driver_unlock();
	if (h && (status = peerlane_file_close(h->file)) && status != PEERLANE_ERR_FORKED)
		report_status("cuFileHandleDeregister", status);
	COUNT(hdl_deregister_ops, h);
	free(h);
}
