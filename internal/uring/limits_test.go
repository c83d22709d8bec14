package uring

import (
	"runtime"
	"testing"
	"time"
)

func TestWorkersWaitOnlyForTheirOwnDevice(t *testing.T) {
	_, file, memory := queueFixture(t, 4096)
	busy, other := newQueue(nil, 1, 1), newQueue(nil, 1, 2)
	defer busy.Close()
	defer other.Close()
	for range maxPerDevice {
		turnsOf(1) <- struct{}{}
	}
	for _, q := range []*Queue{busy, other} {
		op := &Op{File: file}
		op.AddMemory(memory, 1)
		q.Push(op)
	}
	other.Collect(nil, true)
	time.Sleep(20 * time.Millisecond)
	early := len(busy.Collect(nil, false)) > 0
	for range maxPerDevice {
		<-turnsOf(1)
	}
	if early {
		t.Fatal("an op ran while its device had no turn free")
	}
	busy.Collect(nil, true)
}

func TestThreadsThatEndGiveUpTheirPlaces(t *testing.T) {
	const places = maxSubmitters
	admitted := 0
	answers, end := make(chan bool), make(chan bool)
	ask := func() bool {
		go func() {
			runtime.LockOSThread() // so the thread ends with the goroutine
			answers <- maySubmit()
			<-end
		}()
		return <-answers
	}
	for range 2 * places {
		if ask() {
			admitted++
		}
	}
	if close(end); admitted == 0 || admitted > places {
		t.Errorf("%d threads got the %d places", admitted, places)
	}
	for admitted = 0; admitted < 2*places; {
		if ask() {
			admitted++
		}
	}
}
