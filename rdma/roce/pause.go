package roce

import (
	"cmp"
	"maps"
	"math"
	"net"
	"slices"
	"time"
)

const (
	controlPause = 0x0001
	controlPFC   = 0x0101
	quantumBits  = 512
	maxQuanta    = math.MaxUint16
)

// Pause is a PFC frame, or an 802.3x frame that pauses the whole link.
type Pause struct {
	Frame int64
	Time  time.Duration
	// Sender is who asks for the pause.
	Sender net.HardwareAddr
	// WholeLink marks 802.3x, whose one timer is given as that of every priority.
	WholeLink bool
	// Priorities has a bit for each priority whose timer counts.
	Priorities uint8
	// Quanta are the timers, in units of 512 bit times. Zero resumes.
	Quanta [8]uint16

	_ struct{}
}

// Paused sums up the pauses that one sender asked for on one priority.
type Paused struct {
	Sender   string `json:"sender"`
	Priority int    `json:"priority"`
	// Frames counts those that pause, and Resumes those with a zero timer.
	Frames  int64 `json:"frames"`
	Resumes int64 `json:"resumes"`
	// Seconds counts time once however many frames cover it. LongestSeconds is the longest unbroken stretch.
	Seconds        float64 `json:"seconds"`
	LongestSeconds float64 `json:"longest_seconds"`

	_ struct{}
}

func (p *Pause) parse(sender, b []byte) frameKind {
	*p = Pause{Sender: sender}
	switch {
	case len(b) < 4 || be.Uint16(b) == controlPFC && len(b) < 20:
		return unreadableFrame
	case be.Uint16(b) == controlPFC:
		p.Priorities = b[3]
		for i := range p.Quanta {
			p.Quanta[i] = be.Uint16(b[4+2*i:])
		}
	case be.Uint16(b) == controlPause:
		p.WholeLink, p.Priorities = true, 0xff
		for i := range p.Quanta {
			p.Quanta[i] = be.Uint16(b[2:])
		}
	default:
		return otherFrame
	}
	return pauseFrame
}

// quantumNanoseconds takes a link's speed in Gb/s.
func quantumNanoseconds(speed float64) float64 { return quantumBits / speed }

type timerKey struct {
	sender   [6]byte
	priority int
}

// timer is one priority's, as the paused end would run it. Each frame replaces what was left.
type timer struct {
	frames, resumes int64
	set             time.Duration
	// In nanoseconds: what the last frame asked for, the stretch before that frame, and the stretches that have ended.
	asked, stretch, total, longest float64
}

// runUntil accounts for the time up to now. A clock that steps back stands still.
func (t *timer) runUntil(now time.Duration) {
	passed := max(float64(now)-float64(t.set), 0)
	t.stretch += min(passed, t.asked)
	if passed > t.asked {
		t.endStretch()
	}
	t.set, t.asked = max(now, t.set), 0
}

func (t *timer) endStretch() {
	t.total, t.longest, t.stretch = t.total+t.stretch, max(t.longest, t.stretch), 0
}

type timers map[timerKey]*timer

func (all timers) add(p *Pause, quantum float64) {
	for priority, quanta := range p.Quanta {
		if p.Priorities>>priority&1 == 0 {
			continue
		}
		key := timerKey{[6]byte(p.Sender), priority}
		t := all[key]
		if t == nil {
			t = &timer{set: p.Time}
			all[key] = t
		}
		t.runUntil(p.Time)
		if t.asked = float64(quanta) * quantum; quanta > 0 {
			t.frames++
		} else {
			t.resumes++
			t.endStretch()
		}
	}
}

// sum lets every timer run out.
func (all timers) sum() []Paused {
	sums := []Paused{}
	for _, key := range slices.SortedFunc(maps.Keys(all), func(a, b timerKey) int {
		return cmp.Or(a.priority-b.priority, slices.Compare(a.sender[:], b.sender[:]))
	}) {
		t := all[key]
		t.stretch += t.asked
		t.endStretch()
		sums = append(sums, Paused{
			Sender: net.HardwareAddr(key.sender[:]).String(), Priority: key.priority, Frames: t.frames, Resumes: t.resumes,
			Seconds: math.Round(t.total) / 1e9, LongestSeconds: math.Round(t.longest) / 1e9,
		})
	}
	return sums
}
