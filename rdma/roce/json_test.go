package roce

import (
	"bytes"
	"encoding/json"
	"testing"
)

func TestJSONWriterNeedsNoFlush(t *testing.T) {
	var file, text bytes.Buffer
	traffic := DefaultTraffic()
	traffic.Pauses = 1
	made, err := Generate(t.Context(), &file, traffic)
	if err != nil {
		t.Fatal(err)
	}
	j := NewJSONWriter(&text)
	if err := j.End(Decode(t.Context(), &file, DecodeOptions{OnPacket: j.Packet, OnTransfer: j.Transfer, OnPause: j.Pause})); err != nil {
		t.Fatal(err)
	}
	var got struct{ Packets, Transfers, Pauses []any }
	if err := json.Unmarshal(text.Bytes(), &got); err != nil {
		t.Fatal(err)
	}
	if int64(len(got.Packets)) != made.Packets || int64(len(got.Transfers)) != traffic.Messages || int64(len(got.Pauses)) != made.PauseFrames {
		t.Errorf("%d packets, %d transfers and %d pauses of %+v", len(got.Packets), len(got.Transfers), len(got.Pauses), made)
	}
}
