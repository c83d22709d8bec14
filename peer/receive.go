package peer

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/bulk"
)

// DefaultMaxSize is the largest file that [Receive] takes unless told otherwise.
const DefaultMaxSize = 16 << 30

// ReceiveOptions add what only the receiver chooses.
type ReceiveOptions struct {
	Options
	// MaxSize, if set, replaces [DefaultMaxSize]. A larger file fails both ends
	// before the receiver allocates anything.
	MaxSize *int64
	// Save, if set, is a path to write the file to. It appears, or is replaced, only
	// once it is whole and durable.
	Save string

	_ struct{}
}

// Receive takes one file from a peer that runs [Send]. The file is the first
// [Result].Bytes bytes of the buffer, which no NIC can reach any more and which is
// the caller's to close. After an error there is no buffer.
//
// Whatever can fail without the peer is done before meet is called.
func Receive(ctx context.Context, m *peerlane.Manager, meet Meet, o ReceiveOptions) (buffer *peerlane.Buffer, r *Result, err error) {
	var out *peerlane.File
	if o.Save != "" {
		if out, err = m.Create(o.Save, 0o666); err != nil {
			return nil, nil, err
		}
		defer out.Close()
	}
	err = Converse(ctx, m, meet, o.Conn, func(s *Session) error {
		terms, err := hearOffer(ctx, s, o)
		if err != nil {
			return err
		}
		if buffer, err = bulk.Alloc(ctx, m, o.Conn.GPU, terms.Bytes); err != nil {
			return err
		}
		if r, err = fill(ctx, s, buffer, terms, o.Progress); err != nil {
			return err
		}
		if err := r.hash(ctx, buffer, terms, o.Progress); err != nil {
			return err
		}
		if err := r.compare(ctx, s); err != nil {
			return err
		}
		if out != nil {
			if r.Save, err = bulk.Save(ctx, m, []peerlane.Request{{Buffer: buffer, Length: terms.Bytes}}, out, o.Progress); err != nil {
				return err
			}
		}
		// All is here. A sender that misses the receipt reports that itself.
		s.Tell(ctx, Receipt{Bytes: r.Bytes, Routes: r.Routes, Registration: r.Registration, Saved: out != nil})
		return nil
	})
	if err != nil {
		if buffer != nil {
			buffer.Close()
		}
		return nil, nil, err
	}
	return buffer, r, nil
}

// hearOffer returns the terms of the transfer, if they are acceptable.
func hearOffer(ctx context.Context, s *Session, o ReceiveOptions) (terms offer, err error) {
	if err := s.HearRequest(ctx, &terms); err != nil {
		return terms, err
	}
	limit := int64(DefaultMaxSize)
	if o.MaxSize != nil {
		limit = *o.MaxSize
	}
	if terms.Bytes < 0 || terms.Bytes > limit {
		return terms, fmt.Errorf("refused %d bytes: the receiver's max size is %d", terms.Bytes, limit)
	}
	terms.SHA256 = terms.SHA256 || o.SHA256
	return terms, nil
}

// fill accepts the terms and receives the file. It then takes the buffer from the
// NIC, which so cannot change what is hashed and saved.
func fill(ctx context.Context, s *Session, buffer *peerlane.Buffer, terms offer, progress bulk.Progress) (*Result, error) {
	region, err := s.Conn.Register(ctx, buffer, nil)
	if err != nil {
		return nil, err
	}
	if err := s.Tell(ctx, terms); err != nil {
		return nil, err
	}
	r := newResult(s, region, buffer)
	advance, start := progress.Begin("recv", terms.Bytes), time.Now()
	var got peerlane.Summary
	for got.Bytes < terms.Bytes {
		result, err := s.Conn.ReceiveRange(ctx, peerlane.Range{Region: region, Offset: got.Bytes, Length: terms.Bytes - got.Bytes, Progress: bySteps(advance)})
		if err != nil {
			return nil, err
		}
		got.Add(result)
	}
	r.Report = bulk.NewReport(got, time.Since(start))
	return r, region.Close()
}

// compare holds this end's hash, if it has one, against the sender's.
func (r *Result) compare(ctx context.Context, s *Session) error {
	var theirs digest
	switch err := s.Hear(ctx, &theirs); {
	case err != nil || r.SHA256 == nil:
		return err
	case theirs.SHA256 == nil:
		return errors.New("the sender gave no hash")
	case *theirs.SHA256 != *r.SHA256:
		return fmt.Errorf("the data changed on its way: its SHA-256 is %s at the sender and %s at the receiver", *theirs.SHA256, *r.SHA256)
	}
	return nil
}
