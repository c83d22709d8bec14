package route

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/internal/sys"
	"github.com/peerlane/peerlane/internal/verbs"
)

const (
	proofBytes = 64 << 10
	// proofPatience is longer than a queue pair takes to give up by itself.
	proofPatience = 40 * time.Second
)

// nicProofKey finds a NIC's proof among a site's. Each means has its own, since
// each hands the NIC its own addresses.
type nicProofKey struct {
	nic   string
	means Means
}

// prove has the NIC write to a block of the GPU and read from it, by a queue
// pair that is connected to itself, unless that has been done.
func (n *nic) prove(ctx context.Context, s *site, means Means) (*Reason, error) {
	stored, _ := s.proofs.LoadOrStore(nicProofKey{n.NIC, means}, &proof{})
	known := pair{proofs: []*proof{stored.(*proof)}}
	if failure, owed := known.standing(true); !owed {
		return failure, nil
	}
	t := nicTrial{trial: trial{site: s}, nic: n, means: means}
	err := t.run(ctx, stored.(*proof))
	if ctx.Err() != nil {
		return nil, ctx.Err()
	} else if err != nil {
		return reasonf(CodeUnproven, "the proof for %s by %v could not be run: %v", n.NIC, means, err), nil
	}
	failure, _ := known.standing(true)
	return failure, nil
}

// nicTrial works in a domain of its own, so that no peer can use its keys.
type nicTrial struct {
	trial
	nic   *nic
	means Means

	pointer       uintptr // of the GPU's block
	onGPU, onHost *verbs.Memory
	completions   *verbs.CompletionQueue
	pair          *verbs.QueuePair
}

func (t *nicTrial) run(ctx context.Context, p *proof) (err error) {
	defer t.end()
	device := t.site.device
	// The relay pool comes before the staging pool, as in a drive's trial.
	if t.means == MeansWindow {
		if t.gpu, err = t.site.relay.borrow(ctx); err != nil {
			return err
		}
		t.pointer = t.gpu.pointer
	} else {
		if t.pointer, err = device.Alloc(ctx, sys.BlockSize); err != nil {
			return err
		}
		defer device.Free(t.pointer)
	}
	if t.host, err = t.site.staging.borrow(ctx); err != nil {
		return err
	}
	domain, err := t.nic.device.NewDomain()
	if err != nil {
		return err
	}
	defer domain.Close()

	const access = verbs.RemoteRead | verbs.RemoteWrite
	switch t.means {
	case MeansDMABuf:
		t.onGPU, err = registerDMABuf(domain, device, t.pointer, proofBytes, t.pointer, access)
	case MeansPeermem:
		t.onGPU, err = domain.Register(t.pointer, proofBytes, access)
	default:
		t.onGPU, err = domain.Register(t.gpu.address, proofBytes, access)
	}
	if err != nil {
		return err
	}
	defer t.onGPU.Close()
	if t.onHost, err = domain.Register(t.host.address+gotAt, proofBytes, access); err != nil {
		return err
	}
	defer t.onHost.Close()
	if t.completions, err = t.nic.device.NewCompletionQueue(2); err != nil {
		return err
	}
	defer t.completions.Close()
	if t.pair, err = domain.NewQueuePair(t.completions, 1); err != nil {
		return err
	}
	defer t.pair.Close()
	if err := t.pair.Connect(t.nic.linkTo(t.nic.endpoint), t.pair.Number); err != nil {
		return err
	}

	known, err := t.judge(t.inward(ctx), "a test write by %s into GPU %d")
	if err != nil {
		return err
	}
	if p.read.Store(known); known != passed {
		return nil
	}
	if known, err = t.judge(t.outward(ctx), "a test read by %s from GPU %d"); err == nil {
		p.write.Store(known)
	}
	return err
}

var errWrongBytes = errors.New("it did not deliver the right bytes")

// judge tells a path's failure, which stands, from a trial's, which decides nothing.
func (t *nicTrial) judge(err error, what string) (*outcome, error) {
	status, refused := errors.AsType[verbs.Status](err)
	switch {
	case err == nil:
		return passed, nil
	case err == errWrongBytes || refused && status != verbs.Unanswered:
		what = fmt.Sprintf(what, t.nic.NIC, t.site.device.Ordinal)
		return &outcome{failedProof("%s, by %v: %v", what, t.means, err)}, nil
	}
	return nil, err
}

// inward has the NIC replace a pattern's complement in the GPU with the pattern.
func (t *nicTrial) inward(ctx context.Context) error {
	rand.Read(t.bytes(wantAt, proofBytes))
	t.complement(proofBytes)
	if err := t.site.copy(gpu.HostToDevice, t.pointer, t.host.pointer+gotAt, proofBytes); err != nil {
		return err
	}
	copy(t.bytes(gotAt, proofBytes), t.bytes(wantAt, proofBytes))
	if err := t.loop(ctx, t.onGPU, t.onHost); err != nil {
		return err
	}
	if err := t.site.device.FlushPeerWrites(); err != nil {
		return err
	}
	t.complement(proofBytes)
	if err := t.site.copy(gpu.DeviceToHost, t.host.pointer+gotAt, t.pointer, proofBytes); err != nil {
		return err
	}
	return t.compare()
}

// outward has the NIC fetch a new pattern, which the GPU's own engine has put there.
func (t *nicTrial) outward(ctx context.Context) error {
	rand.Read(t.bytes(wantAt, proofBytes))
	t.complement(proofBytes)
	if err := t.site.copy(gpu.HostToDevice, t.pointer, t.host.pointer+wantAt, proofBytes); err != nil {
		return err
	}
	if err := t.loop(ctx, t.onHost, t.onGPU); err != nil {
		return err
	}
	return t.compare()
}

func (t *nicTrial) compare() error {
	if !bytes.Equal(t.bytes(wantAt, proofBytes), t.bytes(gotAt, proofBytes)) {
		return errWrongBytes
	}
	return nil
}

// loop writes one block to the other. It then reads a byte of it back, because
// a write is acknowledged before it has crossed the bus, and a read pushes it.
func (t *nicTrial) loop(ctx context.Context, to, from *verbs.Memory) error {
	work := verbs.Work{
		Opcode: verbs.Write, Flags: verbs.Signaled, Length: proofBytes,
		Address: from.Address, Key: from.LocalKey, RemoteAddress: to.Address, RemoteKey: to.RemoteKey,
	}
	if err := t.perform(ctx, work); err != nil {
		return err
	}
	work.Opcode, work.Length = verbs.Read, 1
	return t.perform(ctx, work)
}

func (t *nicTrial) perform(ctx context.Context, work verbs.Work) error {
	if _, err := t.pair.Post([]verbs.Work{work}, false); err != nil {
		return err
	}
	var done [1]verbs.Completion
	for start := clock(); ctx.Err() == nil && clock()-start < proofPatience; nap() {
		if n, err := t.completions.Poll(done[:]); err != nil {
			return err
		} else if n > 0 {
			return done[0].Err()
		}
	}
	return errors.New("the NIC did not finish a write to itself")
}
