/* Gates are host functions that hold a stream until they are opened. They count from 1. */
#ifndef PEERLANE_GATE_H
#define PEERLANE_GATE_H

#include <stdbool.h>
#include <stdint.h>

struct pl_gates;

struct pl_gates *pl_gates_create(void);
/* The host function. */
void pl_gate(void *gates);
/* Returns whether the stream has reached a gate. */
bool pl_gates_await(struct pl_gates *g, uint64_t number, int64_t nanoseconds);
/* Opens all up to a number. */
void pl_gates_open(struct pl_gates *g, uint64_t number);
/* All must be open. Their memory stays if CUDA might still call one. */
void pl_gates_destroy(struct pl_gates *g, uint64_t added);

#endif
