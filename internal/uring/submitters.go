package uring

// #include <stdbool.h>
// bool pl_may_submit(int most);
import "C"

// Linux gives each thread that submits to a ring kernel workers of its own, and keeps
// one of them until that thread ends. So only this many of a program's threads may submit.
const maxSubmitters = 64

// maySubmit reports whether the calling thread has a place among them, or could take one.
// It is in C, which knows a thread without a system call and learns of its end.
func maySubmit() bool { return bool(C.pl_may_submit(maxSubmitters)) }
