package model

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/peerlane/peerlane"
)

// margin is how far on each side of a step its bytes are compared at once. The rest waits for the round's end.
const margin = 8 << 10

// judgeResults checks each transfer's error, count, routes and reasons.
func (m *model) judgeResults(s *step) error {
	for _, call := range s.calls {
		moved := make([]int64, len(call))
		for i, t := range call {
			if err := m.judgeEnding(s, t); err != nil {
				return fmt.Errorf("the %v %w", t, err)
			}
			moved[i] = t.done.Bytes
		}
		err := m.judgeRoutes(s, call, moved, m.file.size())
		// The call may have found the file lengthened by another, or by the neighbour.
		if err != nil && s.end > m.file.size() && (len(s.calls) > 1 || s.job.lengthens()) {
			if m.judgeRoutes(s, call, moved, 0) == nil || s.rival != nil && m.judgeRoutes(s, call, moved, s.rival.to) == nil {
				err = nil
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// judgeRoutes checks a call that found the file at some size.
func (m *model) judgeRoutes(s *step, call []*transfer, moved []int64, size int64) error {
	rule := RuleFor(m.file.volume, size, call[0].write, m.file.draft)
	for i, share := range rule.Shares(m.requestsOf(call), moved, s.batch != nil && !s.batch.noMerge) {
		var summary peerlane.Summary
		summary.Add(call[i].done.Result)
		if err := share.Judge(m.Route, summary); err != nil {
			return fmt.Errorf("the %v: %w", call[i], err)
		}
	}
	return nil
}

func (m *model) judgeEnding(s *step, t *transfer) error {
	c, want := &t.done, int64(len(t.data))
	var wantErr error
	if want < t.length() {
		wantErr = io.EOF
	}
	m.report.Requests++
	switch {
	case s.stop != "" && errors.Is(c.Err, context.Canceled) && c.Bytes >= 0 && c.Bytes <= want:
		m.file.spoiled = m.file.spoiled || t.write
		if m.report.Cancelled++; c.Bytes > 0 {
			m.report.Cut++
		}
	case c.Err != nil && c.Err != io.EOF:
		return fmt.Errorf("failed after %d bytes: %w", c.Bytes, c.Err)
	case c.Err != wantErr || c.Bytes != want:
		return fmt.Errorf("ended with %d bytes and the error %v, not %d and %v", c.Bytes, c.Err, want, wantErr)
	case c.Err == io.EOF:
		m.report.Short++
	}
	if t.write {
		m.report.Write.Add(c.Routes)
	} else {
		m.report.Read.Add(c.Routes)
	}
	return nil
}

// judgeBytes brings the mirrors up to date with a step, and compares the bytes
// in and around its ranges. mark is what the neighbour last wrote.
func (m *model) judgeBytes(s *step, mark byte) error {
	f := m.file
	before := f.size()
	if err := m.judgeSize(s); err != nil {
		return err
	}
	touched := map[*mirror]span{}
	touch := func(side *mirror, at, length int64) {
		if cover, ok := touched[side]; ok {
			touched[side] = span{min(cover.from, at), max(cover.to, at+length)}
		} else {
			touched[side] = span{at, at + length}
		}
	}
	for t := range s.transfers {
		side, at, counted := m.buffers[t.buffer], t.bufferAt, t.done.Bytes
		if t.write {
			side, at = &f.mirror, t.from
		}
		if t == s.rival {
			counted = 0 // either write may have been the last
		}
		if counted > 0 {
			copy(side.want[at:], t.data[:counted])
		}
		if err := side.admit(at+counted, t.data[counted:]); err != nil {
			return fmt.Errorf("past the %d bytes that the %v counted: %w", counted, t, err)
		}
		if !t.write || !s.unseen {
			touch(side, at, t.length())
		}
	}
	if f.size() > before && !f.draft {
		if err := m.judgeGrowth(s, before); err != nil {
			return err
		}
	}
	for spot := range s.job.spots {
		copy(f.want[spot.from:], bytes.Repeat([]byte{mark}, int(spot.length())))
		if err := f.compare(spot); err != nil {
			return fmt.Errorf("where the neighbour wrote: %w", err)
		}
	}
	for _, side := range append([]*mirror{&f.mirror}, m.buffers...) {
		if cover, ok := touched[side]; ok {
			if err := side.compare(span{cover.from - margin, cover.to + margin}); err != nil {
				return err
			}
		}
	}
	return nil
}

// judgeSize checks the file's length, which is in doubt only after a cancelled write.
func (m *model) judgeSize(s *step) error {
	least := m.file.size()
	for t := range s.transfers {
		if t.write && t.done.Bytes > 0 {
			least = max(least, t.from+t.done.Bytes)
		}
	}
	for spot := range s.job.spots {
		least = max(least, spot.to)
	}
	most := max(least, s.end)
	size, err := m.file.realSize()
	switch {
	case err != nil:
		return err
	case least == most && size != least:
		return fmt.Errorf("the file has %d bytes, not %d", size, least)
	case size < least || size > most:
		return fmt.Errorf("the file has %d bytes, not from %d to %d", size, least, most)
	case size > m.file.size():
		m.report.Grown++
	}
	m.file.resize(size)
	return nil
}

// judgeGrowth checks that a cancelled step lengthened the file only over bytes that it wrote.
func (m *model) judgeGrowth(s *step, before int64) error {
	if s.stop == "" {
		return nil
	}
	grown := span{before, m.file.size()}
	if m.file.want[grown.to-1] == 0 {
		return fmt.Errorf("the file grew from %d to %d bytes, and nobody wrote the last", grown.from, grown.to)
	}
	for t := range s.transfers {
		part := t.within(grown)
		if !t.write || part.length() == 0 || !s.ordered() && part.to < grown.to {
			continue
		}
		if i := bytes.IndexByte(m.file.want[part.from:part.to], 0); i >= 0 {
			return fmt.Errorf("the file grew from %d to %d bytes, over byte %d, which nobody wrote", grown.from, grown.to, part.from+int64(i))
		}
	}
	return nil
}
