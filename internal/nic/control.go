package nic

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"time"
	"unicode"
)

// A frame on the control stream is the magic, a byte each for the version and
// the kind, a big-endian length in two, and the body.
const (
	frameMagic   = "PLNC"
	frameVersion = 1
	frameHeader  = len(frameMagic) + 4
	maxFrame     = 32 << 10
)

type frameKind uint8

const (
	frameHello      frameKind = iota + 1 // JSON: the endpoints on offer
	framePairs                           // JSON: the queue pairs' numbers
	frameReady                           // they are connected
	frameBye                             // text: why the connection ends; empty if it was just closed
	frameBeat                            // the sender is alive
	frameNote                            // the caller's bytes
	frameOffer                           // number: a range of so many bytes is coming
	frameCredit                          // number: so many of its chunks may be sent, in all
	frameArrived                         // number: so many bytes, the whole range, have arrived
	frameRing                            // JSON: one round of opening a ring
	frameRingClosed                      // number: the sender has closed its end of that ring, counting from 0
)

const (
	beatEvery = 500 * time.Millisecond
	// parting bounds the wait for the peer to take our last frame.
	parting = time.Second
)

var errPeerClosed = fmt.Errorf("%w: the peer closed it", ErrDisconnected)

func breach(format string, args ...any) error {
	return fmt.Errorf("%w: the peer broke the protocol: %s", ErrDisconnected, fmt.Sprintf(format, args...))
}

// control is the stream beside a connection. One goroutine at a time reads it.
type control struct {
	net.Conn
	timeout time.Duration
	reader  *bufio.Reader

	writing sync.Mutex
	frame   []byte
}

func newControl(stream net.Conn, timeout time.Duration) *control {
	return &control{Conn: stream, timeout: timeout, reader: bufio.NewReaderSize(stream, frameHeader+maxFrame)}
}

func (c *control) write(kind frameKind, body []byte) error {
	c.writing.Lock()
	defer c.writing.Unlock()
	c.frame = append(append(c.frame[:0], frameMagic...), frameVersion, byte(kind))
	c.frame = append(binary.BigEndian.AppendUint16(c.frame, uint16(len(body))), body...)
	_ = c.SetWriteDeadline(time.Now().Add(c.timeout))
	_, err := c.Write(c.frame)
	return c.explain(err)
}

func (c *control) writeNumber(kind frameKind, n int64) error {
	var body [8]byte
	binary.BigEndian.PutUint64(body[:], uint64(n))
	return c.write(kind, body[:])
}

// read returns the next frame, whose body lasts until the one after. A bye is an error.
func (c *control) read(deadline time.Time) (frameKind, []byte, error) {
	_ = c.SetReadDeadline(deadline)
	header, err := c.reader.Peek(frameHeader)
	if err != nil {
		return 0, nil, c.explain(err)
	}
	fields := header[len(frameMagic):]
	version, kind, length := fields[0], frameKind(fields[1]), int(binary.BigEndian.Uint16(fields[2:]))
	switch {
	case string(header[:len(frameMagic)]) != frameMagic:
		return 0, nil, breach("it sent %q, which is no peerlane frame", header)
	case version != frameVersion:
		return 0, nil, fmt.Errorf("%w: the peer speaks version %d of the protocol, and this end version %d", ErrDisconnected, version, frameVersion)
	case length > maxFrame:
		return 0, nil, breach("a frame of %d bytes", length)
	}
	frame, err := c.reader.Peek(frameHeader + length)
	if err != nil {
		return 0, nil, c.explain(err)
	}
	_, _ = c.reader.Discard(len(frame))
	switch body := frame[frameHeader:]; {
	case kind != frameBye:
		return kind, body, nil
	case length == 0:
		return 0, nil, errPeerClosed
	default:
		return 0, nil, fmt.Errorf("%w: the peer says: %s", ErrDisconnected, printable(body))
	}
}

// printable keeps a peer's text short, and from steering a terminal.
func printable(text []byte) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return '?'
	}, string(text[:min(len(text), 512)]))
}

func (c *control) explain(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, os.ErrDeadlineExceeded):
		return fmt.Errorf("%w: the peer has not answered for %v", ErrDisconnected, c.timeout)
	case err == io.EOF:
		return fmt.Errorf("%w: the peer has gone without closing it", ErrDisconnected)
	}
	return fmt.Errorf("%w: the peer has gone: %v", ErrDisconnected, err)
}

// leave says why, unless cause is nil, and closes the stream. Closing it with
// bytes unread could cost the peer our last ones, so it first waits a moment for
// the reader, which sees the peer's answer, to stop.
func (c *control) leave(cause error, readerStopped <-chan struct{}) {
	defer c.Close()
	defer time.AfterFunc(parting, func() { c.Close() }).Stop()
	var text string
	if cause != nil {
		text = printable([]byte(strings.TrimPrefix(cause.Error(), ErrDisconnected.Error()+": ")))
	}
	_ = c.write(frameBye, []byte(text))
	<-readerStopped
}

// discard reads until the peer has left, and then closes the returned channel.
func (c *control) discard() <-chan struct{} {
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		for deadline := time.Now().Add(parting); ; {
			if _, _, err := c.read(deadline); err != nil {
				return
			}
		}
	}()
	return stopped
}
