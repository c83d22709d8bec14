package roce

import (
	"bytes"
	"fmt"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func generate(t testing.TB, change func(*Traffic)) []byte {
	traffic := DefaultTraffic()
	traffic.Messages, traffic.Sizes, traffic.MTU = 3, []int64{600}, 256
	change(&traffic)
	var file bytes.Buffer
	must(Generate(t.Context(), &file, traffic))
	return file.Bytes()
}

// record is a frame, with its time in microseconds, and its length if it is cut short.
type record struct {
	data       []byte
	at, length int
}

func writePcap(link layers.LinkType, records ...record) []byte {
	var file bytes.Buffer
	w := pcapgo.NewWriter(&file)
	must(0, w.WriteFileHeader(65535, link))
	for _, r := range records {
		at := epoch.Add(time.Duration(r.at) * time.Microsecond)
		must(0, w.WritePacket(gopacket.CaptureInfo{Timestamp: at, CaptureLength: len(r.data), Length: max(r.length, len(r.data))}, r.data))
	}
	return file.Bytes()
}

// told is all that a capture decodes to.
type told struct {
	*Summary
	err       error
	transfers []string
	// packets holds what describe says of each.
	packets []string
}

func decode(t testing.TB, file []byte, describe func(*Packet) string) (got told) {
	got.Summary, got.err = Decode(t.Context(), bytes.NewReader(file), DecodeOptions{
		OnPacket: func(p *Packet) {
			if describe != nil {
				got.packets = append(got.packets, describe(p))
			}
		},
		OnTransfer: func(x *Transfer) {
			got.transfers = append(got.transfers, fmt.Sprintf("%s %d-%d %dB -%d +%d %s@%d",
				x.Operation, x.PSN, x.LastPSN, x.Bytes, x.Missing, x.Retransmitted, x.Outcome, x.EndFrame))
		},
	})
	return got
}

// script builds a capture by hand, a frame each microsecond.
type script struct {
	encoder
	records []record
}

func newScript() *script { return &script{encoder: encoder{Traffic: new(DefaultTraffic())}} }

func (s *script) add(frame []byte) []byte {
	s.records = append(s.records, record{data: frame, at: len(s.records)})
	return frame
}

// packet goes the way that its opcode does. size is its payload's, and length its RETH's.
func (s *script) packet(d draft, size, length int) []byte {
	if d.from, d.to = &s.Source, &s.Destination; opcodes[d.opcode].traits&responds != 0 {
		d.from, d.to = d.to, d.from
	}
	d.payload, d.reth.Length = pattern[:size], uint32(length)
	return s.add(s.appendPacket(nil, &d))
}

func (s *script) file() []byte { return writePcap(layers.LinkTypeEthernet, s.records...) }
