package standin

/*
#include <errno.h>
#include <stdint.h>
#include <unistd.h>

static void occupy(void *fd) {
	char byte;
	while (read((uintptr_t)fd, &byte, 1) < 0 && errno == EINTR);
	close((uintptr_t)fd);
}

static uintptr_t occupy_address(void) { return (uintptr_t)occupy; }
*/
import "C"

import (
	"sync"

	"golang.org/x/sys/unix"
)

// Occupy holds up the stream, and so whatever waits for its context, like a
// persistent kernel: until release is called or the test ends.
func (s Stream) Occupy() (release func()) {
	s.t.Helper()
	var pipe [2]int
	if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC); err != nil {
		s.t.Fatal(err)
	}
	release = sync.OnceFunc(func() { unix.Close(pipe[1]) })
	s.t.Cleanup(release)
	on(s.t, s.gpu, "cuLaunchHostFunc", s.Handle, uintptr(C.occupy_address()), uintptr(pipe[0]))
	return release
}
