// SPDX-License-Identifier: Apache-2.0
/* The host keeps its locks on a file, and its descriptor's position and flags. */
#include <sys/stat.h>

#include "cases.h"

enum { POSITION = 777 };

static peerlane_manager manager;
static struct peerlane_request request;
static int own, own_flags;

static void lock(const char *path, int flags)
{
	CHECK((own = open(path, flags)) >= 0);
	own_flags = fcntl(own, F_GETFL);
	EQUAL(lseek(own, POSITION, SEEK_SET), POSITION);
	EQUAL(fcntl(own, F_SETLK, &(struct flock){ .l_type = flags & O_RDWR ? F_WRLCK : F_RDLCK, .l_len = 100 }), 0);
}

static void expect_no_change(void)
{
	struct flock found = { .l_type = F_WRLCK };

	EQUAL(fcntl(own, F_OFD_GETLK, &found), 0);
	CHECK(found.l_type != F_UNLCK && found.l_pid == getpid() && found.l_len == 100);
	EQUAL(lseek(own, 0, SEEK_CUR), POSITION);
	EQUAL(fcntl(own, F_GETFL), own_flags);
	EQUAL(fcntl(own, F_GETFD), 0);
}

/* Direct and cached, whole and ragged. */
static void transfer_and_close(bool write)
{
	expect_no_change();
	for (int i = 0; i < 2; i++) {
		request.flags = i ? PEERLANE_BYPASS_CACHE : 0;
		OK(peerlane_read(&request, NULL));
		if (write)
			OK(peerlane_write(&request, NULL));
		expect_no_change();
	}
	OK(peerlane_file_close(request.file));
	expect_no_change();
}

static void prepare(void)
{
	request = whole_file(manager = new_manager(PEERLANE_POLICY_AUTO), PEERLANE_HOST);
	OK(peerlane_file_close(request.file));
}

CASE(host_adopting_leaves_the_descriptor)
{
	static const int flags[] = { O_RDONLY, O_RDWR, O_RDWR | O_NONBLOCK, O_RDONLY | O_DIRECT, O_RDWR | O_DIRECT | O_DSYNC };

	prepare();
	for (size_t i = 0; i < COUNT(flags); i++) {
		int probe = open("data", flags[i]);

		if (probe < 0 && errno == EINVAL)
			continue; /* the file system has no O_DIRECT */
		close(probe);
		lock("data", flags[i]);
		OK(peerlane_file_adopt(manager, own, &request.file));
		transfer_and_close(flags[i] & O_RDWR);
	}
	OK(peerlane_file_adopt(manager, own, &request.file));
	OK(peerlane_manager_close(manager));
	expect_no_change();
}

CASE(host_opening_leaves_locks)
{
	struct stat now;
	int descriptors;

	prepare();
	lock("data", O_RDWR);
	for (int i = 0; i < 2; i++) {
		OK(peerlane_file_open(manager, "data", i ? O_RDWR : O_RDONLY, 0, &request.file));
		transfer_and_close(i);
	}
	descriptors = count_entries("/proc/self/fd");
	for (int i = 0; i < 100; i++) {
		OK(peerlane_file_open(manager, "data", i % 2 ? O_RDWR | O_CREAT | O_TRUNC : O_RDONLY, 0, &request.file));
		OK(peerlane_file_close(request.file));
	}
	CHECK(count_entries("/proc/self/fd") < descriptors + 10);
	CHECK(!fstat(own, &now) && now.st_size == 0);

	/* A descriptor that is used again opens nothing that open() would refuse. */
	EQUAL(symlink("data", "link"), 0);
	FAILS(peerlane_file_open(manager, "link", O_RDWR | O_NOFOLLOW, 0, &request.file), SYSTEM);
	FAILS(peerlane_file_open(manager, "data", O_RDWR | O_CREAT | O_EXCL, 0, &request.file), SYSTEM);
	EQUAL(chmod(".", 0755) || chmod("data", 0444) || (!geteuid() && seteuid(65534)), 0);
	FAILS(peerlane_file_open(manager, "data", O_RDWR, 0, &request.file), SYSTEM);
	EQUAL(errno, EACCES);
	expect_no_change();
}

CASE(host_publishing_leaves_locks)
{
	prepare();
	OK(peerlane_file_create(manager, "saved", 0600, &request.file));
	OK(peerlane_buffer_copy_in(request.buffer, 0, data, SIZE));
	OK(peerlane_write(&request, NULL));
	OK(peerlane_file_publish(request.file));
	lock("saved", O_RDWR);
	transfer_and_close(true);
}
