package main

import (
	"errors"
	"math"
	"strings"
	"testing"

	"github.com/peerlane/peerlane/gpu"
)

func TestSidesAlternateAndAreJudgedByRound(t *testing.T) {
	var order string
	replay := func(name string, values ...float64) side {
		return func() (figures, error) {
			order += name
			return figures{speed: values[strings.Count(order, name)-1]}, nil
		}
	}
	o := row{ours: replay("o", 2, 30, 4), peer: replay("p", 1, 10, 8), peerName: "fio"}.measure(3)
	if order != "pooppo" {
		t.Errorf("order %s", order)
	}
	for target, want := range map[target]string{
		{speed, "≥", 2, false}:   "4 (2–30);fio: 8 (1–10);2 (0.5–3);≥ 2 ×;met",
		{speed, ">", 2, false}:   "4 (2–30);fio: 8 (1–10);2 (0.5–3);> 2 ×;missed",
		{speed, "≤", 1.9, false}: "4 (2–30);fio: 8 (1–10);2 (0.5–3);≤ 1.9 ×;missed",
		{unit: speed}:            "4 (2–30);fio: 8 (1–10);2 (0.5–3);;no target",
		{speed, "<", 4, true}:    "4 (2–30);;;< 4;missed",
		{speed, "≤", 4, true}:    "4 (2–30);;;≤ 4;met",
	} {
		if got := strings.Join(o.cells(target)[3:], ";"); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestRowWithoutFiguresIsNeverMet(t *testing.T) {
	for want, err := range map[string]error{
		"not run: no GPU":            gpu.ErrNoGPU,
		`not run: no \| fio`:         notRun{errors.New("no |\nfio")},
		"failed: broken":             errors.New("broken"),
		"failed: a run gave no GB/s": nil,
	} {
		r := row{ours: func() (figures, error) { return nil, err }, targets: []target{{speed, "<", 1, true}}}
		o := r.measure(1)
		if got := o.cells(r.targets[0]); got[7] != want || got[3] != "" || o.failed() != strings.HasPrefix(want, "failed") {
			t.Errorf("got %q, want %s", got, want)
		}
	}
}

func TestOnlyGPUDirectCountsForGDSIO(t *testing.T) {
	const line = "IoType: RANDREAD XferType: GPUD Threads: 32 DataSetSize: 8388608/1048576(KiB) IOSize: 64(KiB) " +
		"Throughput: 2.000000 GiB/sec, Avg_Latency: 976.562500 usecs ops: 131072 total_time 4.000000 secs\n"
	if got, err := parseGDSIO(line); err != nil || math.Abs(got[speed]-2.147483648) > 1e-9 {
		t.Error(got, err)
	}
	for _, output := range []string{"", strings.Replace(line, "GPUD", "CPU_GPU", 1), strings.Replace(line, "2.000000", "0.000000", 1)} {
		if got, err := parseGDSIO(output); err == nil {
			t.Errorf("%q gave %v", output, got)
		}
	}
}
