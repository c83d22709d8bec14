/* A list of copies, as the CPU writes it and the kernel of list.cu reads it. */
#ifndef PEERLANE_LIST_H
#define PEERLANE_LIST_H

/* The entries follow it. */
struct pl_list {
	unsigned long long serial, count;
};

struct pl_listed {
	unsigned long long to, from, length;
};

#endif
