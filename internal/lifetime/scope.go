// Package lifetime lets a manager close while other goroutines use and close
// what it has made. Its locks are leaves: nothing is called with one held,
// except the function given to [Once.Close].
package lifetime

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"maps"
	"slices"
	"sync"
)

// Scope is the life of one manager, or of one connection.
type Scope struct {
	closing      context.Context
	beginClosing func()
	calls        sync.WaitGroup

	mutex sync.Mutex // also guards the scope's sets
	shut  bool
}

// NewScope returns an open scope.
func NewScope() *Scope {
	s := &Scope{}
	s.closing, s.beginClosing = context.WithCancel(context.Background())
	return s
}

// Enter keeps Wait waiting until Leave. It fails once the scope is shut.
func (s *Scope) Enter() error {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.shut {
		return fs.ErrClosed
	}
	s.calls.Add(1)
	return nil
}

// Leave ends what Enter began.
func (s *Scope) Leave() { s.calls.Done() }

// Run calls do between Enter and Leave, with a context that also ends when the scope is shut.
func (s *Scope) Run(ctx context.Context, do func(context.Context) error) error {
	if err := s.Enter(); err != nil {
		return err
	}
	defer s.Leave()
	inner, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.closing, cancel)()
	err := do(inner)
	if errors.Is(err, context.Canceled) && ctx.Err() == nil && s.closing.Err() != nil {
		return errors.Join(fs.ErrClosed, err)
	}
	return err
}

// Shut refuses new calls and members, and reports whether the scope was open.
func (s *Scope) Shut() bool {
	s.mutex.Lock()
	open := !s.shut
	s.shut = true
	s.mutex.Unlock()
	s.beginClosing()
	return open
}

// Done returns a channel that is closed once the scope is shut.
func (s *Scope) Done() <-chan struct{} { return s.closing.Done() }

// Wait returns when every call has left a scope that is shut.
func (s *Scope) Wait() { s.calls.Wait() }

// Member is something that a scope closes. It leaves its set only when it has
// finished closing, and a second Close waits for that, as [Once] does. So
// [Set.Close] never returns while another goroutine is still releasing a member.
type Member interface {
	comparable
	io.Closer
}

// Set holds the open objects of one kind.
type Set[T Member] struct {
	scope   *Scope
	members map[T]struct{}
}

// NewSet returns an empty set in a scope.
func NewSet[T Member](scope *Scope) Set[T] { return Set[T]{scope, map[T]struct{}{}} }

// Add fails once the scope is shut.
func (s Set[T]) Add(member T) error {
	s.scope.mutex.Lock()
	defer s.scope.mutex.Unlock()
	if s.scope.shut {
		return fs.ErrClosed
	}
	s.members[member] = struct{}{}
	return nil
}

// Remove forgets a member.
func (s Set[T]) Remove(member T) {
	s.scope.mutex.Lock()
	defer s.scope.mutex.Unlock()
	delete(s.members, member)
}

// Members appends the present members to a list.
func (s Set[T]) Members(list []T) []T {
	s.scope.mutex.Lock()
	defer s.scope.mutex.Unlock()
	return slices.AppendSeq(list, maps.Keys(s.members))
}

// Close closes every member.
func (s Set[T]) Close() (err error) {
	for _, member := range s.Members(nil) {
		if failure := member.Close(); !errors.Is(failure, fs.ErrClosed) {
			err = errors.Join(err, failure)
		}
	}
	return err
}
