package roce

import (
	"bufio"
	"cmp"
	"context"
	"io"
	"math"
	"math/rand/v2"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/peerlane/peerlane/rdma/roce/internal/capture"
)

// turnaround is how many nanoseconds either end takes to answer.
const turnaround = 1000

// epoch is when every generated capture begins, so that one seed gives one file.
var epoch = time.Unix(1e9, 0)

// Generated says what a generated capture holds. [Decode] finds the same, given the same link speed.
type Generated struct {
	Frames int64 `json:"frames"`
	// Packets are the frames that are RoCE.
	Packets int64   `json:"packets"`
	Seconds float64 `json:"seconds"`
	// Missing counts the packets that were lost, and Gaps their unbroken runs.
	Missing       int64   `json:"missing"`
	Gaps          int64   `json:"gaps"`
	Retransmitted int64   `json:"retransmitted"`
	NAKs          int64   `json:"naks"`
	ECNMarked     int64   `json:"ecn_marked"`
	CNPs          int64   `json:"cnps"`
	PauseFrames   int64   `json:"pause_frames"`
	PausedSeconds float64 `json:"paused_seconds"`

	_ struct{}
}

// Generate writes a capture of the traffic, as a tap would see it downstream of any loss. It sends nothing.
func Generate(ctx context.Context, w io.Writer, traffic Traffic) (*Generated, error) {
	if err := traffic.Check(); err != nil {
		return nil, err
	}
	out := bufio.NewWriterSize(w, 256<<10)
	g := &generator{ctx: ctx, encoder: encoder{Traffic: &traffic}, random: rand.New(rand.NewPCG(traffic.Seed, 0))}
	finish := func() error { return nil }
	if traffic.PcapNG {
		file, err := pcapgo.NewNgWriterInterface(out, pcapgo.NgInterface{LinkType: layers.LinkTypeEthernet},
			pcapgo.NgWriterOptions{SectionInfo: pcapgo.NgSectionInfo{Application: "peerlane"}})
		if err != nil {
			return nil, err
		}
		g.write, finish = file.WritePacket, file.Flush
	} else {
		file := pcapgo.NewWriterNanos(out)
		g.write, g.err = file.WritePacket, file.WriteFileHeader(capture.MaxFrame, layers.LinkTypeEthernet)
	}
	g.run()
	if err := cmp.Or(g.err, finish(), out.Flush()); err != nil {
		return nil, err
	}
	return new(g.made), nil
}

// generator plays both ends of one link. Its times are in nanoseconds.
type generator struct {
	encoder
	ctx    context.Context
	random *rand.Rand
	write  func(gopacket.CaptureInfo, []byte) error
	err    error
	made   Generated

	now float64
	// replies are those that the receiver has yet to send, in order.
	replies        []reply
	frame, payload []byte
	paused         float64
}

type reply struct {
	due float64
	draft
}

func (g *generator) run() {
	connections := make([]connection, g.QueuePairs)
	for i := range connections {
		start := position{message: int64(i), psn: int64(g.PSN)}
		connections[i] = connection{generator: g, number: uint32(i), at: start, fresh: start.psn, seen: start.psn}
	}
	var pauses int64
	for message := int64(0); g.err == nil; message++ {
		for ; pauses < g.Pauses && (pauses+1)*g.Messages/(g.Pauses+1) <= message && g.err == nil; pauses++ {
			g.pause()
		}
		if message == g.Messages {
			break
		}
		if g.Rate > 0 {
			g.now = max(g.now, float64(message)*1e9/g.Rate)
		}
		connections[message%int64(g.QueuePairs)].sendThrough(message)
	}
	g.reply(math.Inf(1))
	g.made.PausedSeconds = math.Round(g.paused) / 1e9
}

// record writes the frame that has been built.
func (g *generator) record(at float64) {
	if g.err == nil {
		info := gopacket.CaptureInfo{Timestamp: epoch.Add(time.Duration(at)), CaptureLength: len(g.frame), Length: len(g.frame)}
		g.err = cmp.Or(context.Cause(g.ctx), g.write(info, g.frame))
		g.made.Frames++
		g.made.Seconds = seconds(time.Duration(at))
	}
}

// reply writes the replies that are due by a time.
func (g *generator) reply(until float64) {
	for ; len(g.replies) > 0 && g.replies[0].due <= until; g.replies = g.replies[1:] {
		g.frame = g.appendPacket(g.frame[:0], &g.replies[0].draft)
		g.made.Packets++
		g.record(g.replies[0].due)
	}
}

// transmit puts a packet on the wire, where it takes its time even if it is lost.
func (g *generator) transmit(d *draft, lost bool) {
	g.reply(g.now)
	if g.frame = g.appendPacket(g.frame[:0], d); !lost {
		g.made.Packets++
		g.record(g.now)
	}
	g.now += float64(len(g.frame)+frameOverhead) * 8 / g.LinkSpeed
}

// pause halts the traffic. If one timer is too short, it is renewed at half time and then cleared, as a switch does.
func (g *generator) pause() {
	send := func(at float64, quanta uint16) {
		g.reply(at)
		g.frame = g.appendPause(g.frame[:0], quanta)
		g.made.PauseFrames++
		g.record(at)
	}
	quantum, start, length := quantumNanoseconds(g.LinkSpeed), math.Ceil(g.now), float64(g.PauseTime)
	if quanta := math.Ceil(length / quantum); quanta <= maxQuanta {
		send(start, uint16(quanta))
		length = quanta * quantum
	} else {
		for at := 0.0; at < length && g.err == nil; at += math.Floor(maxQuanta * quantum / 2) {
			send(start+at, maxQuanta)
		}
		send(start+length, 0)
	}
	g.now, g.paused = start+length, g.paused+length
}

func (g *generator) chance(p float64) bool { return p > 0 && g.random.Float64() < p }
