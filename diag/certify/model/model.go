// Package model judges the file engine against a byte array. It draws reads,
// writes, batches and cancels from a seed, runs them through the public API
// beside a neighbour that uses plain system calls on the same file, and compares
// every result, route and byte with what pread(2) and pwrite(2) would have given.
//
// A seed fixes the steps. It cannot fix the scheduling, so a race may need
// several runs to show again.
//
// Structs in this package may gain fields: name the fields in literals.
package model

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"slices"

	"github.com/peerlane/peerlane"
)

const (
	// DefaultSize holds a few whole runs of 2 MiB.
	DefaultSize = 8 << 20
	// MinSize is the least for [Options.Size] and for each buffer.
	MinSize = 4 << 20
	// Round is the number of steps after which the whole file and the whole
	// buffers are compared. Each round has steps of every size.
	Round = 100
)

// Origin says how the file under test comes to peerlane.
type Origin string

const (
	// Opened is one file with a name, from [peerlane.Manager.OpenFile].
	Opened Origin = "opened"
	// Adopted is one file without a name, from [peerlane.Manager.Adopt].
	Adopted Origin = "adopted"
	// Temporary is a new file from [peerlane.Manager.CreateTemp] for each round.
	Temporary Origin = "temporary"
	// Created is a new file from [peerlane.Manager.Create] for each round of the
	// first half of a run. The second half goes on with the last one, published.
	Created Origin = "created"
)

// Options configure a run.
type Options struct {
	Manager *peerlane.Manager
	// Route is the one that transfers with Buffers must take.
	Route peerlane.Route
	// Buffers are overwritten, as far as Size.
	Buffers []*peerlane.Buffer
	// Witness is one more buffer, of any size and route. A file that nobody else
	// can open is read back through it, so [Temporary] and [Created] need it.
	Witness *peerlane.Buffer

	Dir    string
	Origin Origin
	// Size is the longest that the file gets, by default [DefaultSize].
	Size int64
	// ReadOnly leaves all writing to plain system calls. It suits [Opened] and [Adopted].
	ReadOnly bool
	// UseCache lets most reads take what is in the page cache. Otherwise all test the drive.
	UseCache bool
	// Neighbour starts a program that calls [Serve] on the file, and returns the
	// connection to it. The default is a goroutine.
	Neighbour func(*os.File) (io.ReadWriteCloser, error)

	Seed uint64
	// Steps is rounded up to whole rounds.
	Steps int
	// Progress, if set, is called before each step.
	Progress func(step int)

	_ struct{}
}

// Report says what a run did, as far as it got.
type Report struct {
	Read, Write peerlane.Routes
	// Cancelled counts the requests that were, and Cut those of them that had moved some bytes.
	Requests, Cancelled, Cut int
	// Grown counts the steps that lengthened the file, and Short the reads that met its end.
	Grown, Short int
	// Beside counts the neighbour's writes.
	Beside int

	_ struct{}
}

// model is one run.
type model struct {
	Options
	report Report
	random *rand.Rand
	step   int
	// noise is where all bytes come from. None is zero, so a hole always shows.
	noise []byte
	// room is how much of each buffer is used.
	room    int64
	buffers []*mirror
	file    *file
	batches map[batchKind]*peerlane.Batch
	// perform runs a step's calls, and notes how they ended.
	perform func(context.Context, *step) error
}

// Run returns the first difference from the byte array, in an error that names
// the seed and the step. It leaves no file behind.
func Run(ctx context.Context, options Options) (Report, error) {
	m, err := newModel(options)
	if err != nil {
		return Report{}, err
	}
	err = m.run(ctx)
	return m.report, err
}

func newModel(o Options) (*model, error) {
	o.Size, o.Steps = cmp.Or(o.Size, DefaultSize), (o.Steps+Round-1)/Round*Round
	m := &model{Options: o, random: rand.New(rand.NewPCG(o.Seed, 0)), room: o.Size, batches: map[batchKind]*peerlane.Batch{}}
	for _, b := range o.Buffers {
		m.room = min(m.room, b.Size())
	}
	switch drafts := o.Origin == Temporary || o.Origin == Created; {
	case o.Manager == nil || len(o.Buffers) == 0 || m.room < MinSize || o.Steps <= 0:
		return nil, fmt.Errorf("%w: the model needs a manager, some steps, and buffers and a size of at least 4 MiB", peerlane.ErrInvalid)
	case !drafts && o.Origin != Opened && o.Origin != Adopted:
		return nil, fmt.Errorf("%w: no file has the origin %q", peerlane.ErrInvalid, o.Origin)
	case drafts && (o.Witness == nil || o.ReadOnly):
		return nil, fmt.Errorf("%w: a %s file needs writes and a witness", peerlane.ErrInvalid, o.Origin)
	}
	m.perform, m.noise = m.makeCalls, newNoise(m.random, o.Size+1<<20)
	return m, nil
}

func (m *model) run(ctx context.Context) (err error) {
	defer func() {
		for _, b := range m.batches {
			err = errors.Join(err, b.Close())
		}
		if err = errors.Join(err, m.file.close()); ctx.Err() != nil {
			err = ctx.Err()
		} else if err != nil {
			err = fmt.Errorf("seed %d, step %d: %w", m.Seed, m.step, err)
		}
	}()
	for i, b := range m.Buffers {
		m.buffers = append(m.buffers, &mirror{name: fmt.Sprint("buffer ", i), real: b, want: slices.Clone(m.fresh(m.room))})
		if _, err := b.WriteAt(m.buffers[i].want, 0); err != nil {
			return err
		}
	}
	if m.Origin == Opened || m.Origin == Adopted {
		return m.onOneFile(ctx)
	}
	return m.onDrafts(ctx)
}

// round takes a round's steps, and then compares everything.
func (m *model) round(ctx context.Context, cancels bool) error {
	for range Round {
		if m.step++; m.Progress != nil {
			m.Progress(m.step)
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		s := m.draw(cancels)
		if err := m.take(ctx, s); err != nil {
			return fmt.Errorf("%v: %w", s, err)
		}
	}
	for _, b := range m.buffers {
		if err := b.compare(span{0, m.room}); err != nil {
			return fmt.Errorf("at the end of the round: %w", err)
		}
	}
	if err := m.file.compareWhole(); err != nil {
		return fmt.Errorf("at the end of the round: %w", err)
	}
	return nil
}

// take runs one step and judges it.
func (m *model) take(ctx context.Context, s *step) error {
	if err := m.load(s); err != nil {
		return err
	}
	if err := m.file.neighbour.begin(s.job); err != nil {
		return err
	}
	err := m.perform(ctx, s)
	left, failure := m.file.neighbour.end(s.job)
	if err := cmp.Or(err, m.judgeResults(s), failure); err != nil {
		return err
	}
	m.report.Beside += left.Writes
	if err := m.judgeBytes(s, left.Mark); err != nil || m.file.size() >= s.end {
		return err
	}
	// How far a cancelled write gets is a matter of timing, and later steps must not depend on it.
	last := &transfer{write: true, span: span{s.end - 1, s.end}}
	return m.take(ctx, &step{calls: [][]*transfer{{last}}, end: s.end, fill: []byte{1}})
}

// load gives a step's part of the buffers new bytes, and notes what each transfer should deliver.
func (m *model) load(s *step) error {
	filled := make([]bool, len(m.buffers))
	for t := range s.transfers {
		buffer := m.buffers[t.buffer]
		if !filled[t.buffer] && len(s.fill) > 0 {
			filled[t.buffer] = true
			// Each buffer gets the bytes turned by its number, so that no two agree.
			part, turn := buffer.want[s.fillAt:][:len(s.fill)], t.buffer%len(s.fill)
			copy(part[copy(part, s.fill[turn:]):], s.fill)
			if _, err := m.Buffers[t.buffer].WriteAt(part, s.fillAt); err != nil {
				return err
			}
		}
		if t.data = buffer.want[t.bufferAt:][:t.length()]; !t.write {
			t.data = m.file.want[min(t.from, m.file.size()):min(t.to, m.file.size())]
		}
	}
	return nil
}
