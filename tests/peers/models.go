package main

import (
	"cmp"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

const (
	shareRead    = "share of the bytes"
	besideTensor = "MiB beside the tensors"
)

//go:embed models.py
var modelScript string

// modelRows hold the Python package against safetensors. Their sides are lines for models.py.
func (c *contest) modelRows() []row {
	interpreter := cmp.Or(c.modelPython, python())
	plain, huge, onGPU := c.modelRunner(interpreter), c.modelRunner(interpreter, hugePages), c.modelRunner(python())
	fio := c.fio(load{plain.files("model"), 1 << 20, 16, false})
	library := func(name, work, model string, runner *modelRunner, bound target) row {
		return row{
			name: name, work: work, peerName: "safetensors", targets: []target{bound},
			ours: plain.side("load " + model + " cpu peerlane"),
			peer: c.fasterBackEnd(work, runner, "load "+model+" cpu", "pread", "clone"),
		}
	}
	rows := []row{
		{
			name: "model-cold", work: "a sharded model, cold", peerName: "fio",
			ours: plain.side("load model cold cpu peerlane"), peer: c.timed(fio), targets: []target{{speed, "≥", 0.9, false}},
		},
		library("model-cold", "a sharded model, cold", "model cold", plain, target{speed, "≥", 1.5, false}),
		library("model-warm", "a sharded model, warm", "model warm", plain, target{speed, "≥", 1.2, false}),
		library("model-huge", "cold, the peer in huge pages", "model cold", huge, target{speed, "≥", 1.5, false}),
		library("model-huge", "warm, the peer in huge pages", "model warm", huge, target{speed, "≥", 1.2, false}),
		library("model-small", "20,000 tensors of 16 KiB, cold", "small cold", plain, target{speed, "≥", 1, false}),
		library("model-small", "20,000 tensors of 16 KiB, warm", "small warm", plain, target{speed, "≥", 1, false}),
		{
			name: "model-odd", work: "a cold shard with an odd header", peerName: "a padded one",
			ours: plain.side("load odd cold cpu peerlane"), peer: plain.side("load padded cold cpu peerlane"), targets: []target{{unit: speed}},
		}, {
			name: "model-rank", work: "one rank of four, by rows", slow: true,
			ours: plain.side("rank model cold 0"), targets: []target{{shareRead, "≤", 0.27, true}},
		}, {
			name: "model-rank", work: "one rank of four, by columns", slow: true,
			ours: plain.side("rank model cold 1"), targets: []target{{unit: shareRead, absolute: true}},
		}, {
			name: "model-save", work: "saving the model durably", peerName: "safetensors",
			ours: plain.side("save model cold peerlane"), peer: plain.side("save model cold safetensors"), targets: []target{{speed, "≥", 1.2, false}},
		}, {
			name: "model-memory", work: "loading the model", slow: true,
			ours: plain.side("memory model cold whole"), targets: []target{{besideTensor, "<", 64, true}},
		}, {
			name: "model-memory", work: "iterating over one ten times larger", slow: true,
			ours: plain.side("memory larger cold iterator"), targets: []target{{besideTensor, "<", 64, true}},
		},
	}
	limits := map[string]side{"warm": c.pinnedCopy, "cold": c.slowerOfLinkAnd(c.fio(load{onGPU.files("model"), 1 << 20, 32, false}))}
	for _, state := range []string{"warm", "cold"} {
		work, run := "the model into a GPU, "+state, fmt.Sprintf("load model %s cuda:%d", state, c.gpu)
		rows = append(rows, row{
			name: "model-gpu", work: work, needsGPU: true, peerName: "safetensors",
			ours: onGPU.side(run + " peerlane"), peer: onGPU.side(run + " default"), targets: []target{{speed, "≥", 3, false}},
		}, row{
			name: "model-limit", work: work, needsGPU: true, peerName: map[string]string{"warm": "a pinned copy", "cold": "fio or a pinned copy"}[state],
			ours: onGPU.side(run + " peerlane"), peer: limits[state], targets: []target{{speed, "≥", 0.9, false}},
		})
	}
	return rows
}

// modelSize is the least that the model has: 2 GiB by default.
func (c *contest) modelSize() int64 { return c.size * 4 / 5 }

func (c *contest) fasterBackEnd(work string, runner *modelRunner, run string, ways ...string) side {
	best := c.fastest("safetensors", work, ways, func(way string) (figures, error) { return runner.side(run + " " + way)() })
	return func() (figures, error) {
		way, err := best()
		if err != nil {
			return nil, err
		}
		return runner.side(run + " " + way)()
	}
}

// modelRunner is models.py, which starts at first use and stays, because importing PyTorch takes longer than a run.
type modelRunner struct {
	*contest
	program     string
	environment []string

	command   *exec.Cmd
	lines     io.WriteCloser
	answers   *json.Decoder
	complaint strings.Builder
}

func (c *contest) modelRunner(program string, environment ...string) *modelRunner {
	r := &modelRunner{contest: c, program: program, environment: environment}
	c.runners = append(c.runners, r)
	return r
}

func (r *modelRunner) start() (err error) {
	command := exec.Command(r.program, "-c", modelScript, r.dir, fmt.Sprint(r.modelSize()))
	command.Env = append(append(os.Environ(), r.environment...), "PYTHONPATH="+filepath.Join(r.programs, "..", "..", "python"))
	command.Stderr = &r.complaint
	if r.lines, err = command.StdinPipe(); err != nil {
		return err
	}
	output, err := command.StdoutPipe()
	if err != nil {
		return err
	} else if err := command.Start(); err != nil {
		return notRun{err}
	}
	r.command, r.answers = command, json.NewDecoder(output)
	return nil
}

func (r *modelRunner) stop() {
	if r.command != nil {
		r.lines.Close()
		_ = r.command.Wait()
		r.command = nil
	}
}

type modelAnswer struct {
	Figures       figures
	Files         []string
	Absent, Error string
}

func (r *modelRunner) ask(line string) (answer modelAnswer, err error) {
	if err = r.ctx.Err(); err == nil && r.command == nil {
		err = r.start()
	}
	if err != nil {
		return answer, err
	}
	fmt.Fprintln(r.lines, line)
	switch err := r.answers.Decode(&answer); {
	case err != nil:
		r.stop()
		said := strings.Split(strings.TrimSpace(r.complaint.String()), "\n")
		return answer, fmt.Errorf("models.py: %s (%w)", said[len(said)-1], err)
	case answer.Absent != "":
		return answer, notRun{errors.New(answer.Absent)}
	case answer.Error != "":
		return answer, errors.New(answer.Error)
	}
	return answer, nil
}

func (r *modelRunner) side(line string) side {
	return func() (figures, error) {
		answer, err := r.ask(line)
		return answer.Figures, err
	}
}

// files gives a model's shards, cold, as fio takes a list of files.
func (r *modelRunner) files(model string) source {
	return func() (string, error) {
		answer, err := r.ask("prepare " + model + " cold")
		return strings.Join(answer.Files, ":"), err
	}
}
