// SPDX-License-Identifier: Apache-2.0
/*
 * server COMMAND FILE: like PostgreSQL's postmaster, it links the library and leaves the core
 * to its workers. The command upgrades peerlane; a worker that starts afterwards must work.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include <peerlane.h>

int main(int argc, char **argv)
{
	peerlane_manager manager;
	peerlane_file file;
	int status = 1;

	if (argc != 3 || peerlane_manager_create(NULL, &manager) || system(argv[1]))
		return 1;
	if (fork())
		return wait(&status) < 0 || status;
	if (!peerlane_file_open(manager, argv[2], O_RDONLY, 0, &file))
		return 0;
	fprintf(stderr, "after the upgrade: %s\n", peerlane_last_error());
	return 1;
}
