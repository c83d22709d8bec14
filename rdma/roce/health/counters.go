package health

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// A Counter has one name whatever the NIC calls it. docs/fabric.md lists them.
type Counter struct {
	Name string `json:"name"`
	// Kind is "traffic", "loss", "receiver", "pause" or "congestion".
	Kind string `json:"kind"`
	// Unit is "bytes", "packets", "events", "microseconds" or "ticks".
	Unit string `json:"unit"`
	// State is "measured", or says why there is no rate: the counter is "absent" from
	// the NIC, is "unreadable", was "reset" meanwhile, or is "saturated" at its ceiling.
	State string `json:"state"`
	// Total is its value at the end of the interval, and Increase what it gained.
	Total     *uint64  `json:"total"`
	Increase  *uint64  `json:"increase"`
	PerSecond *float64 `json:"per_second"`
	// Sources are the kernel's counters that it sums, as "hw_counters/NAME",
	// "counters/NAME" or, from ethtool, "LINK:NAME".
	Sources []string `json:"sources"`

	// rising lists those that rose.
	rising []string
	vital  bool
}

const (
	measured   = "measured"
	absent     = "absent"
	unreadable = "unreadable"
	reset      = "reset"
	saturated  = "saturated"
)

// A value is one reading of one of the kernel's counters.
type value struct {
	*source
	n      uint64
	failed bool
}

// A sample holds, for each entry of the catalog, the values by their names.
type sample struct {
	at     time.Time
	values []map[string]value
}

// longestLifespan is the most milliseconds for which the kernel caches hw_counters, and
// tick what its clock may add.
const (
	longestLifespan = 10_000
	tick            = 20 * time.Millisecond
)

func (h *host) watch(ctx context.Context, ports []Port, interval time.Duration) error {
	before := make([]sample, len(ports))
	for i := range ports {
		before[i] = h.sample(&ports[i])
		// A reading from the same cache would show a false zero.
		if lifespan := number(ports[i].dir, "hw_counters/lifespan"); lifespan != nil {
			interval = max(interval, time.Duration(min(*lifespan, longestLifespan))*time.Millisecond+tick)
		}
	}
	if err := h.sleep(ctx, interval); err != nil {
		return err
	}
	for i := range ports {
		ports[i].compare(before[i], h.sample(&ports[i]))
		ports[i].readState()
	}
	return nil
}

func (h *host) sample(p *Port) sample {
	s := sample{at: h.now(), values: make([]map[string]value, len(catalog))}
	// A link whose statistics could not be read has none here.
	statistics := map[string]map[string]uint64{}
	for _, l := range p.Links {
		if all, err := h.statistics(l.Name); err == nil || errors.Is(err, unix.EOPNOTSUPP) {
			statistics[l.Name] = all
		}
	}
	for i, e := range catalog {
		s.values[i] = p.collect(e.sources, statistics)
	}
	return s
}

// collect reads the first source that the port has or, of ethtool's, the first that each link has.
func (p *Port) collect(sources []source, statistics map[string]map[string]uint64) map[string]value {
	values, doubts, done := map[string]value{}, map[string]value{}, map[string]bool{}
	for i := range sources {
		s := &sources[i]
		if s.place == hardware || s.place == standard {
			if len(values) > 0 {
				break
			} else if files := p.readFiles(s); len(files) > 0 {
				return files
			}
			continue
		}
		for _, l := range p.Links {
			all, told := statistics[l.Name]
			if !told {
				doubts[l.Name+":*"] = value{source: s, failed: true}
			} else if done[l.Name] {
				continue
			}
			for _, name := range p.spell(s, &l) {
				if n, ok := all[name]; ok {
					values[l.Name+":"+name], done[l.Name] = value{source: s, n: n}, true
				}
			}
		}
	}
	maps.Copy(values, doubts)
	return values
}

func (p *Port) readFiles(s *source) map[string]value {
	values, dir := map[string]value{}, "counters/"
	if s.place == hardware {
		dir = "hw_counters/"
	}
	for _, name := range s.names {
		content, err := readText(p.dir, dir+name)
		if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.EOPNOTSUPP) || strings.HasPrefix(content, "N/A") {
			continue
		}
		n, err := strconv.ParseUint(content, 10, 64)
		values[dir+name] = value{s, n, err != nil}
	}
	return values
}

// spell returns the names that a source has on a link. The priorities that matter
// are those with PFC, which other programs' RoCE may use, and those of peerlane's flows.
func (p *Port) spell(s *source, l *Link) (names []string) {
	if s.place == wholeLink && len(l.PFC) > 0 {
		return nil
	} else if s.place != perPriority {
		return s.names
	}
	set := setOf(l.PFC...)
	for _, f := range p.Flows {
		if f.Sender == ours && f.Link == l.Name {
			if set |= setOf(f.Priorities...); f.Priorities == nil {
				set = anyPriority
			}
		}
	}
	for _, priority := range set.members() {
		names = append(names, fmt.Sprintf(s.names[0], priority))
	}
	return names
}

// wrapped tells a counter that passed 32 bits from one that was set to zero, as well as two readings can.
func wrapped(before, after value) bool {
	return after.wraps && before.n <= math.MaxUint32 && before.n >= 3<<30 && after.n < 1<<30
}

func (p *Port) compare(before, after sample) {
	p.Seconds = after.at.Sub(before.at).Seconds()
	// A reset takes the driver's counters together, so one that is certain settles the doubtful.
	cleared := false
	for i := range catalog {
		for name, now := range after.values[i] {
			then := before.values[i][name]
			cleared = cleared || now.place == hardware && !now.failed && now.n < then.n && !wrapped(then, now)
		}
	}
	for i, e := range catalog {
		if e.only == "" || e.only == p.Transport {
			c := Counter{Name: e.name, Kind: e.kind, Unit: e.unit, vital: e.vital == p.Transport}
			c.measure(before.values[i], after.values[i], p.Seconds, cleared)
			p.Counters = append(p.Counters, c)
		}
	}
}

func (c *Counter) measure(before, after map[string]value, seconds float64, cleared bool) {
	c.State, c.Sources = measured, append([]string{}, slices.Sorted(maps.Keys(after))...)
	failed := func(v value) bool { return v.failed }
	switch {
	case len(before) == 0 && len(after) == 0:
		c.State = absent
		return
	case !slices.Equal(c.Sources, slices.Sorted(maps.Keys(before))),
		slices.ContainsFunc(slices.AppendSeq(slices.Collect(maps.Values(before)), maps.Values(after)), failed):
		c.State = unreadable
		return
	}
	var total, increase uint64
	for _, name := range c.Sources {
		then, now := before[name], after[name]
		gain := now.n - then.n
		switch {
		case now.n < then.n && wrapped(then, now) && !cleared:
			gain &= math.MaxUint32
		case now.n < then.n:
			c.State, gain = reset, 0
		case now.ceiling != 0 && now.n == now.ceiling:
			c.State = saturated
		}
		if total, increase = total+now.n*now.scale, increase+gain*now.scale; gain > 0 {
			c.rising = append(c.rising, name)
		}
	}
	if c.Total = &total; c.State == measured {
		c.Increase, c.PerSecond = &increase, new(float64(increase)/seconds)
	}
}
