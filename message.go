package peerlane

import (
	"context"
	"time"

	"github.com/peerlane/peerlane/internal/nic"
)

// Op is a kind of request on a connection.
type Op uint8

const (
	// OpRead moves bytes from the peer's region to the local one.
	OpRead = Op(nic.OpRead)
	// OpWrite moves bytes from the local region to the peer's.
	OpWrite = Op(nic.OpWrite)
	// OpWriteImmediate is OpWrite that, once all its bytes have landed,
	// completes one of the peer's receives with [Message.Immediate].
	OpWriteImmediate = Op(nic.OpWriteImmediate)
	// OpSend moves bytes to the peer's next receive, which must be long enough.
	// It waits for as long as the peer has posted none.
	OpSend = Op(nic.OpSend)
	// OpReceive awaits one send or immediate.
	OpReceive = Op(nic.OpReceive)
)

// Message is one request on a connection.
//
// Reads and writes may have any length. A send cannot be split, so it is held
// to the NICs' limit, and a send or receive in a relayed or staged region to
// 2 MiB: [Conn.SendRange] has no limit.
type Message struct {
	Op Op
	// Region may be nil if Length is 0.
	Region *Region
	Offset int64
	Length int64
	// Remote and RemoteOffset are the peer's side of a read or write.
	Remote       RemoteRegion
	RemoteOffset int64
	Immediate    uint32
	// Stream is as in [Request].
	Stream uintptr
	// Tag comes back in the request's [MessageCompletion].
	Tag uint64

	_ struct{}
}

// MessageCompletion is the end of a [Message].
type MessageCompletion struct {
	Tag uint64
	Op  Op
	// Result counts the bytes that left or reached the local region. For a
	// receive that met an immediate, that is none.
	Result
	// HasImmediate is set if a receive met an immediate rather than a send.
	HasImmediate bool
	Immediate    uint32
	Err          error
	// Latency runs from the call to Post.
	Latency time.Duration

	_ struct{}
}

// Post starts requests. It returns once earlier GPU work has ended, and does not
// keep messages. It fails only if the connection has ended; otherwise each
// request, good or bad, gets exactly one completion. Once the connection has
// grown to its load, nothing is allocated.
//
// Sends and immediates meet the peer's receives in the order in which each were
// posted. Reads and plain writes run in any order, also against those.
func (c *Conn) Post(messages []Message) error {
	return c.conn.Post(len(messages), func(i int, into *nic.Message) {
		m := &messages[i]
		*into = nic.Message{
			Op: nic.Op(m.Op), Offset: m.Offset, Length: m.Length, RemoteOffset: m.RemoteOffset,
			Remote:    nic.Remote{Address: m.Remote.Address, Length: m.Remote.Length, Key: m.Remote.Key},
			Immediate: m.Immediate, Stream: m.Stream, Tag: m.Tag,
		}
		if m.Region != nil {
			into.Region = m.Region.region
		}
	})
}

// Wait fills done with the completions that are ready, waiting for the first,
// and returns their number. That is zero only if no request is outstanding, done
// is empty, or ctx has ended, which ends the wait and cancels nothing. It polls
// for a moment before it sleeps.
func (c *Conn) Wait(ctx context.Context, done []MessageCompletion) (int, error) {
	return c.collect(ctx, true, done)
}

// Poll is Wait without the waiting.
func (c *Conn) Poll(done []MessageCompletion) int {
	n, _ := c.collect(context.Background(), false, done)
	return n
}

func (c *Conn) collect(ctx context.Context, wait bool, done []MessageCompletion) (int, error) {
	return c.conn.Collect(ctx, wait, len(done), func(i int, d *nic.Delivery) {
		done[i] = MessageCompletion{
			Tag: d.Tag, Op: Op(d.Op), Result: resultOf(&d.Tally), Err: d.Err, Latency: d.Latency,
			HasImmediate: d.HasImmediate, Immediate: d.Immediate,
		}
	})
}

// Outstanding returns the number of requests whose completion has not been collected.
func (c *Conn) Outstanding() int { return c.conn.Outstanding() }

// Range is one end's part in [Conn.SendRange] and [Conn.ReceiveRange].
type Range struct {
	// Region needs no Access, and may be nil if Length is 0.
	Region *Region
	Offset int64
	// Length is what to send, or the most to receive.
	Length int64
	// Stream is as in [Request].
	Stream uintptr
	// Progress, if set, is called by the calling goroutine with the bytes moved so far.
	Progress func(bytes int64)

	_ struct{}
}

func (c *Conn) moveRange(ctx context.Context, op nic.Op, q *Range) (Result, error) {
	m := nic.Message{Op: op, Offset: q.Offset, Length: q.Length, Stream: q.Stream}
	if q.Region != nil {
		m.Region = q.Region.region
	}
	tally, err := c.conn.MoveRange(ctx, m, q.Progress)
	return resultOf(&tally), err
}

// SendRange moves a range of any length to the peer's next ReceiveRange, by
// whatever means each end's region has. No key changes hands. It returns when
// the peer has all of it. Ranges take turns in each direction, and do not
// disturb what has been posted.
//
// If ctx ends, or the range is longer than the peer takes, the connection ends.
func (c *Conn) SendRange(ctx context.Context, q Range) (Result, error) {
	return c.moveRange(ctx, nic.OpSend, &q)
}

// ReceiveRange is the other end of SendRange. Its result says how much came. If
// ctx ends after the sender has begun, the connection ends.
func (c *Conn) ReceiveRange(ctx context.Context, q Range) (Result, error) {
	return c.moveRange(ctx, nic.OpReceive, &q)
}
