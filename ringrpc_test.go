package peerlane_test

import (
	"errors"
	"net/netip"
	"strings"
	"testing"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/tests/promises"
)

func TestRPCHeaders(t *testing.T) {
	const rest = "\x08\x00\x00\x00\x04\x03\x02\x01\x09\x00\x00\x00\x00\x00\x00\x80"
	for wire, header := range map[string]peerlane.RPCHeader{
		// The hash of "foobar" is one of FNV's published test values.
		"RQUC\x68\xf9\x9c\xbf" + rest: {Function: peerlane.RPCFunction("foobar"), Length: 8, ID: 0x01020304, Timestamp: 1<<63 + 9},
		"SQUC\xfe\xff\xff\xff" + rest: {Response: true, Status: -2, Length: 8, ID: 0x01020304, Timestamp: 1<<63 + 9},
	} {
		if got := string(header.Append([]byte("x"))); got != "x"+wire {
			t.Errorf("%+v is %q, not %q", header, got[1:], wire)
		}
		if got, err := peerlane.ParseRPCHeader([]byte(wire + "more")); got != header || err != nil {
			t.Errorf("%q is %+v, %v", wire, got, err)
		}
		for _, bad := range []string{wire[:peerlane.RPCHeaderSize-1], "T" + wire[1:]} {
			if _, err := peerlane.ParseRPCHeader([]byte(bad)); !errors.Is(err, peerlane.ErrInvalid) {
				t.Errorf("%q: %v", bad, err)
			}
		}
	}
}

func TestBadRingsAreRefusedBeforeANICIsSought(t *testing.T) {
	m := promises.NewManager(t, peerlane.PolicyAuto)
	buffer := must(m.AllocHost(4096))
	for text, c := range map[string]struct {
		buffer  *peerlane.Buffer
		options peerlane.RingOptions
	}{
		"0 slots":         {buffer, peerlane.RingOptions{}},
		"needs a buffer":  {nil, peerlane.RingOptions{Slots: 2, SlotSize: 16}},
		"need 4128 bytes": {buffer, peerlane.RingOptions{Slots: 2, SlotSize: 2048, ReplySize: 16}},
		"must start":      {must(m.Wrap(buffer.Pointer()+8, 64)), peerlane.RingOptions{Slots: 2, SlotSize: 16}},
		"24 bits":         {buffer, peerlane.RingOptions{Slots: 2, SlotSize: 16, FirstSequence: 1 << 24}},
	} {
		if _, err := m.NewRing(t.Context(), c.buffer, netip.Addr{}, c.options); !errors.Is(err, peerlane.ErrInvalid) || !strings.Contains(err.Error(), text) {
			t.Errorf("%v, want %q", err, text)
		}
	}
}
