#include <stdlib.h>
#include <string.h>

#include "soak.h"

static unsigned long number(const char *text)
{
	char *end;
	unsigned long value = strtoul(text, &end, 10);

	if (*text < '0' || *text > '9' || *end)
		errx(2, "\"%s\" is not a number", text);
	return value;
}

int main(int argc, char **argv)
{
	setlinebuf(stdout);
	gpu_init();
	if (argc == 4 && !strcmp(argv[1], "cycles"))
		run_cycles(number(argv[2]), number(argv[3]));
	else if (argc == 3 && !strcmp(argv[1], "sweep"))
		run_sweep(argv[2]);
	else
		errx(2, "usage: soak cycles COUNT SEED | soak sweep PIN|mmap");
	return 0;
}
