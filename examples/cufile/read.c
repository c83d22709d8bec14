/*
 * Prints a file's first 64 KiB, read through cuFile. With CUDA, pass GPU memory in place of the array.
 *
 *   cc -o read read.c $(pkg-config --cflags --libs peerlane-cufile)
 */
#include <cufile.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv)
{
	static char memory[64 * 1024];
	CUfileDescr_t description = { .type = CU_FILE_HANDLE_TYPE_OPAQUE_FD };
	CUfileHandle_t file;
	CUfileError_t answer;
	ssize_t count;

	if (argc != 2) {
		fputs("usage: read FILE\n", stderr);
		return 2;
	}
	if ((description.handle.fd = open(argv[1], O_RDONLY)) < 0) {
		perror(argv[1]);
		return 1;
	}
	if ((answer = cuFileHandleRegister(&file, &description)).err) {
		fprintf(stderr, "%s: %s\n", argv[1], CUFILE_ERRSTR(answer.err));
		return 1;
	}
	if ((count = cuFileRead(file, memory, sizeof(memory), 0, 0)) < 0) {
		fprintf(stderr, "%s: %s\n", argv[1], IS_CUFILE_ERR(errno) ? CUFILE_ERRSTR(errno) : strerror(errno));
		return 1;
	}
	fwrite(memory, 1, count, stdout);
	cuFileHandleDeregister(file);
	cuFileDriverClose();
	return 0;
}
