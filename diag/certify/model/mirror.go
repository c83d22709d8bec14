package model

import (
	"bytes"
	"fmt"
	"io"
)

// piece is how much is read back at a time.
const piece = 1 << 20

// mirror is what a file or a buffer should hold.
type mirror struct {
	name string
	real io.ReaderAt
	want []byte
	got  []byte
}

func (m *mirror) size() int64 { return int64(len(m.want)) }

// resize adds zeros, as a file does. It keeps the bytes where they are.
func (m *mirror) resize(size int64) {
	before := m.size()
	m.want = m.want[:size]
	clear(m.want[min(before, size):])
}

// differences calls each for every piece of a range that is not as it should be.
func (m *mirror) differences(s span, each func(at int64, got, want []byte) error) error {
	if m.got == nil {
		m.got = make([]byte, piece)
	}
	for s = s.within(span{0, m.size()}); s.length() > 0; s.from += piece {
		want := m.want[s.from:min(s.from+piece, s.to)]
		got := m.got[:len(want)]
		if _, err := m.real.ReadAt(got, s.from); err != nil {
			return fmt.Errorf("%s cannot be read back at %d: %w", m.name, s.from, err)
		}
		if !bytes.Equal(got, want) {
			if err := each(s.from, got, want); err != nil {
				return err
			}
		}
	}
	return nil
}

func (m *mirror) compare(s span) error {
	return m.differences(s, func(at int64, got, want []byte) error {
		first, last := 0, len(got)-1
		for got[first] == want[first] {
			first++
		}
		for got[last] == want[last] {
			last--
		}
		return fmt.Errorf("%s is wrong at %d (%#02x, not %#02x), and as far as %d", m.name, at+int64(first), got[first], want[first], at+int64(last))
	})
}

// admit learns which of some bytes have arrived. Each of the others must be as it was.
func (m *mirror) admit(from int64, data []byte) error {
	return m.differences(span{from, from + int64(len(data))}, func(at int64, got, old []byte) error {
		if arriving := data[at-from:][:len(got)]; !bytes.Equal(got, arriving) {
			for i, b := range got {
				if b != old[i] && b != arriving[i] {
					return fmt.Errorf("%s has %#02x at %d, neither the old %#02x nor the new %#02x", m.name, b, at+int64(i), old[i], arriving[i])
				}
			}
		}
		copy(old, got)
		return nil
	})
}
