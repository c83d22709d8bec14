package main

import (
	"bufio"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"os"
	"strconv"
	"time"

	"github.com/peerlane/peerlane/internal/display"
	"github.com/peerlane/peerlane/rdma/roce"
)

// captureJSON writes each packet as it comes. Transfers and pauses belong further down, and wait in spools.
type captureJSON struct {
	packets, transfers, pauses jsonArray
	transferSpool, pauseSpool  spool
	object                     jsonObject
}

func newCaptureJSON(out *bufio.Writer) *captureJSON {
	j := &captureJSON{packets: jsonArray{out: out, opening: `{"packets":[`}}
	j.transfers = jsonArray{out: bufio.NewWriterSize(&j.transferSpool, 1<<20), opening: `"transfers":[`}
	j.pauses = jsonArray{out: bufio.NewWriterSize(&j.pauseSpool, 1<<20), opening: `"pauses":[`}
	return j
}

func (j *captureJSON) packet(p *roce.Packet) {
	o := j.object.reset()
	o.number(`"frame":`, p.Frame).seconds(`"time":`, p.Time).address(`"source":`, p.Source).address(`"destination":`, p.Destination)
	if len(p.VLANs) > 0 {
		o.open(`"vlans":[`)
		for _, v := range p.VLANs {
			o.open(`{`).number(`"id":`, int64(v.ID)).number(`"priority":`, int64(v.Priority)).close('}')
		}
		o.close(']')
	}
	o.number(`"dscp":`, int64(p.DSCP)).number(`"ecn":`, int64(p.ECN)).number(`"source_port":`, int64(p.SourcePort))
	o.number(`"opcode":`, int64(p.Opcode)).word(`"name":`, p.Opcode.String()).number(`"qp":`, int64(p.QP)).number(`"psn":`, int64(p.PSN))
	o.number(`"pkey":`, int64(p.PKey)).number(`"pad":`, int64(p.Pad)).number(`"version":`, int64(p.Version))
	o.truth(`"solicited":`, p.Solicited).truth(`"migrated":`, p.Migrated).truth(`"ack_request":`, p.AckRequest)
	o.truth(`"fecn":`, p.FECN).truth(`"becn":`, p.BECN)
	if h := p.DETH; h != nil {
		o.open(`"deth":{`).number(`"qkey":`, int64(h.QKey)).number(`"source_qp":`, int64(h.SourceQP)).close('}')
	}
	if h := p.RETH; h != nil {
		o.open(`"reth":{`).hex(`"address":`, h.Address).number(`"rkey":`, int64(h.RKey)).number(`"length":`, int64(h.Length)).close('}')
	}
	if h := p.AtomicETH; h != nil {
		o.open(`"atomic":{`).hex(`"address":`, h.Address).number(`"rkey":`, int64(h.RKey))
		o.hex(`"swap_add":`, h.SwapAdd).hex(`"compare":`, h.Compare).close('}')
	}
	if h := p.AETH; h != nil {
		o.open(`"aeth":{`).number(`"syndrome":`, int64(h.Syndrome)).word(`"meaning":`, h.Syndrome.String()).number(`"msn":`, int64(h.MSN)).close('}')
	}
	if p.Original != nil {
		o.hex(`"original":`, *p.Original)
	}
	o.optional(`"immediate":`, p.Immediate).optional(`"invalidate":`, p.Invalidate).rpc(p.RPC).number(`"bytes":`, int64(p.PayloadBytes))
	if p.ICRC != nil {
		o.optional(`"icrc":`, p.ICRC).truth(`"icrc_ok":`, p.ICRCOK)
	} else {
		o.open(`"icrc":null,"icrc_ok":null,`)
	}
	if p.Missing > 0 {
		o.number(`"missing":`, p.Missing)
	}
	j.packets.add(o.word(`"order":`, string(p.Order)).word(`"malformed":`, p.Malformed))
}

func (j *captureJSON) transfer(t *roce.Transfer) {
	o, qp := j.object.reset(), t.QueuePair
	o.address(`"source":`, qp.Source).address(`"destination":`, qp.Destination).number(`"qp":`, int64(qp.QP))
	o.word(`"transport":`, string(qp.Transport)).word(`"operation":`, string(t.Operation)).word(`"outcome":`, string(t.Outcome))
	if t.Outcome == roce.Refused {
		o.word(`"refusal":`, t.Refusal.String())
	}
	o.number(`"frame":`, t.Frame).number(`"end_frame":`, t.EndFrame).seconds(`"time":`, t.Start).seconds(`"seconds":`, t.Duration)
	o.number(`"psn":`, int64(t.PSN)).number(`"last_psn":`, int64(t.LastPSN)).number(`"bytes":`, t.Bytes).number(`"packets":`, t.Packets)
	o.number(`"missing":`, t.Missing).number(`"retransmitted":`, t.Retransmitted).number(`"naks":`, t.NAKs)
	j.transfers.add(o.optional(`"immediate":`, t.Immediate).rpc(t.RPC))
}

func (j *captureJSON) pause(p *roce.Pause) {
	o := j.object.reset()
	o.number(`"frame":`, p.Frame).seconds(`"time":`, p.Time).word(`"sender":`, p.Sender.String()).truth(`"whole_link":`, p.WholeLink)
	o.open(`"quanta":[`)
	for priority, quanta := range p.Quanta {
		if p.Priorities>>priority&1 != 0 {
			o.number("", int64(quanta))
		} else {
			o.open("null,")
		}
	}
	j.pauses.add(o.close(']'))
}

func (j *captureJSON) end(summary *roce.Summary, cause error) error {
	out := j.packets.out
	j.packets.finish()
	j.transfers.finish()
	j.pauses.finish()
	if err := cmp.Or(j.transferSpool.drain(j.transfers.out, out), j.pauseSpool.drain(j.pauses.out, out)); err != nil {
		return err
	}
	rest := struct {
		Summary *roce.Summary `json:"summary"`
		Error   *string       `json:"error"`
	}{Summary: summary}
	if cause != nil {
		rest.Error = new(cause.Error())
	}
	text, err := json.MarshalIndent(rest, "", "  ")
	if err == nil {
		_, err = fmt.Fprintf(out, "%s\n", text[len("{\n"):])
	}
	return err
}

// jsonArray writes an element to a line. Its writer keeps any error.
type jsonArray struct {
	out     *bufio.Writer
	opening string
}

func (a *jsonArray) add(o *jsonObject) {
	a.out.WriteString(cmp.Or(a.opening, ","))
	a.opening, o.text[len(o.text)-1] = "", '}'
	a.out.Write(o.text)
}

func (a *jsonArray) finish() { a.out.WriteString(a.opening + "\n],\n") }

// spool keeps what overflows a buffer in a temporary file without a name.
type spool struct {
	file *os.File
	// to takes the buffer's last bytes directly.
	to io.Writer
}

func (s *spool) Write(b []byte) (n int, err error) {
	if s.to != nil {
		return s.to.Write(b)
	} else if s.file == nil {
		if s.file, err = os.CreateTemp("", "peerlane-decode-"); err != nil {
			return 0, fmt.Errorf("JSON needs a temporary file; set TMPDIR: %w", err)
		}
		os.Remove(s.file.Name())
	}
	return s.file.Write(b)
}

func (s *spool) drain(buffer *bufio.Writer, to io.Writer) error {
	if s.to = to; s.file != nil {
		defer s.file.Close()
		if _, err := io.Copy(to, io.NewSectionReader(s.file, 0, 1<<62)); err != nil {
			return err
		}
	}
	return buffer.Flush()
}

// jsonObject builds an object, several times as fast as encoding/json. Keys come with their quotes and colon,
// and each value is followed by a comma.
type jsonObject struct {
	text []byte
	// The two addresses that were printed last.
	addresses [2]struct {
		ip   netip.Addr
		text []byte
	}
}

func (o *jsonObject) reset() *jsonObject {
	o.text = append(o.text[:0], "\n{"...)
	return o
}

func (o *jsonObject) open(text string) *jsonObject {
	o.text = append(o.text, text...)
	return o
}

func (o *jsonObject) close(bracket byte) *jsonObject {
	o.text = append(o.text[:len(o.text)-1], bracket, ',')
	return o
}

func (o *jsonObject) number(key string, n int64) *jsonObject {
	o.text = append(strconv.AppendInt(append(o.text, key...), n, 10), ',')
	return o
}

func (o *jsonObject) optional(key string, n *uint32) *jsonObject {
	if n != nil {
		o.number(key, int64(*n))
	}
	return o
}

func (o *jsonObject) truth(key string, b bool) *jsonObject {
	o.text = append(strconv.AppendBool(append(o.text, key...), b), ',')
	return o
}

// word takes text of our own, which needs no escapes, and leaves an empty one out.
func (o *jsonObject) word(key, text string) *jsonObject {
	if text != "" {
		o.open(key).open(`"`).open(text).open(`",`)
	}
	return o
}

// hex is for 64 bits, which many readers of JSON would round as a number.
func (o *jsonObject) hex(key string, n uint64) *jsonObject {
	o.text = strconv.AppendUint(o.open(key).open(`"0x`).text, n, 16)
	return o.open(`",`)
}

func (o *jsonObject) seconds(key string, d time.Duration) *jsonObject {
	o.text = append(display.AppendExactSeconds(append(o.text, key...), d), ',')
	return o
}

func (o *jsonObject) address(key string, ip netip.Addr) *jsonObject {
	a := &o.addresses
	if a[0].ip != ip {
		if a[0], a[1] = a[1], a[0]; a[0].ip != ip {
			a[0].ip, a[0].text = ip, ip.AppendTo(a[0].text[:0])
		}
	}
	o.text = append(o.open(key).open(`"`).text, a[0].text...)
	return o.open(`",`)
}

func (o *jsonObject) rpc(h *roce.RPC) *jsonObject {
	if h == nil {
		return o
	}
	if o.open(`"rpc":{`).truth(`"response":`, h.Response); h.Response {
		o.number(`"status":`, int64(h.Status))
	} else {
		o.number(`"function":`, int64(h.Function))
	}
	return o.number(`"length":`, int64(h.Length)).number(`"request_id":`, int64(h.RequestID)).hex(`"timestamp":`, h.Timestamp).close('}')
}
