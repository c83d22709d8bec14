package route

import (
	"context"
	"slices"
	"sync"
)

// signal wakes one goroutine, now or when it next waits. It has room for one.
type signal chan struct{}

func (s signal) Wake() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// sleepers is a condition variable whose waits a context can end, and which
// reuses its signals. Its owner's mutex guards it.
type sleepers struct{ asleep, spare []signal }

func (s *sleepers) wake() {
	for _, bell := range s.asleep {
		bell.Wake()
	}
}

// join counts the caller as asleep from now until leave.
func (s *sleepers) join() signal {
	if len(s.spare) == 0 {
		s.spare = append(s.spare, make(signal, 1))
	}
	bell := s.spare[len(s.spare)-1]
	s.spare, s.asleep = s.spare[:len(s.spare)-1], append(s.asleep, bell)
	return bell
}

func (s *sleepers) leave(bell signal) {
	i := slices.Index(s.asleep, bell)
	s.spare, s.asleep = append(s.spare, bell), slices.Delete(s.asleep, i, i+1)
}

// sleep lets go of a mutex until the signal is woken or ctx ends. An earlier wake may end it at once.
func (s signal) sleep(ctx context.Context, held *sync.Mutex) {
	held.Unlock()
	defer held.Lock()
	select {
	case <-s:
	case <-ctx.Done():
	}
}
