package lifetime

import (
	"context"
	"errors"
	"io/fs"
	"testing"
	"time"
)

func TestShuttingEndsCallsAndRefusesNewOnes(t *testing.T) {
	s, entered, result := NewScope(), make(chan bool), make(chan error)
	go func() {
		result <- s.Run(t.Context(), func(ctx context.Context) error {
			close(entered)
			<-ctx.Done()
			return ctx.Err()
		})
	}()
	<-entered
	if !s.Shut() || s.Shut() {
		t.Error("only the first Shut finds the scope open")
	}
	s.Wait()
	if err := <-result; !errors.Is(err, fs.ErrClosed) || s.Enter() != fs.ErrClosed {
		t.Error(err)
	}
}

type slowMember struct {
	set            Set[*slowMember]
	closing        Once
	begun, release chan bool
}

func (m *slowMember) Close() error {
	return m.closing.Close(func() error {
		defer m.set.Remove(m)
		close(m.begun)
		<-m.release
		return nil
	})
}

func TestASetWaitsForAMemberThatAnotherGoroutineCloses(t *testing.T) {
	m := &slowMember{set: NewSet[*slowMember](NewScope()), begun: make(chan bool), release: make(chan bool)}
	m.set.Add(m)
	go m.Close()
	<-m.begun
	closed := make(chan error)
	go func() { closed <- m.set.Close() }()
	select {
	case <-closed:
		t.Fatal("the set closed while its member was still being released")
	case <-time.After(50 * time.Millisecond):
	}
	close(m.release)
	if err := <-closed; err != nil || len(m.set.Members(nil)) > 0 {
		t.Error(err)
	}
}
