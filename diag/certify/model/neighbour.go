package model

import (
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
)

// job is what the neighbour does, again and again, while a step runs. Its ranges are pairs of offsets.
type job struct {
	// Size is the file's beforehand.
	Size int64
	// Spots are its own to write, with the byte after Mark and then with each next one.
	Spots [][2]int64
	Mark  byte
	// Warm is read, to keep it in the page cache.
	Warm [2]int64
	// Watch lists, in order, what the step writes past the end of the file.
	Watch [][2]int64
}

func (j *job) spots(yield func(span) bool) {
	for i := 0; j != nil && i < len(j.Spots) && yield(span{j.Spots[i][0], j.Spots[i][1]}); i++ {
	}
}

func (j *job) lengthens() bool {
	return j != nil && slices.ContainsFunc(j.Spots, func(spot [2]int64) bool { return spot[1] > j.Size })
}

// outcome answers a job twice: when it starts, and after an empty job has stopped it.
type outcome struct {
	// Mark is the byte that the spots now hold.
	Mark   byte
	Writes int
	Fault  string
}

// neighbour is the model's end of the connection to [Serve].
type neighbour struct {
	conn io.Closer
	out  *gob.Encoder
	in   *gob.Decoder
}

func newNeighbour(conn io.ReadWriteCloser) *neighbour {
	return &neighbour{conn, gob.NewEncoder(conn), gob.NewDecoder(conn)}
}

func (n *neighbour) ask(j *job) (o outcome, err error) {
	if err = n.out.Encode(j); err == nil {
		err = n.in.Decode(&o)
	}
	if err == nil && o.Fault != "" {
		err = errors.New(o.Fault)
	}
	if err != nil {
		err = fmt.Errorf("the neighbour: %w", err)
	}
	return o, err
}

func (n *neighbour) begin(j *job) (err error) {
	if j != nil {
		_, err = n.ask(j)
	}
	return err
}

func (n *neighbour) end(j *job) (outcome, error) {
	if j == nil {
		return outcome{}, nil
	}
	return n.ask(&job{})
}

func (n *neighbour) close() error {
	if n == nil {
		return nil
	}
	return n.conn.Close()
}

// goroutine is a neighbour in this process.
type goroutine struct {
	net.Conn
	ended chan error
}

func startGoroutine(file *os.File) (io.ReadWriteCloser, error) {
	ours, theirs := net.Pipe()
	g := goroutine{ours, make(chan error, 1)}
	go func() {
		defer theirs.Close()
		g.ended <- Serve(theirs, file, false)
	}()
	return g, nil
}

func (g goroutine) Close() error { return errors.Join(g.Conn.Close(), <-g.ended) }
