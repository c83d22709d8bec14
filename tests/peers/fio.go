package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"
)

const (
	uring     = "--ioengine=io_uring --fixedbufs --registerfiles"
	hugePages = "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"
	// trials is how often each of a peer's settings is tried before the rounds.
	trials = 2
)

// readSettings are the ways of submitting and waiting that may be the best at a depth.
func readSettings(depth int) []string {
	const poll = " --iodepth_batch_complete_min=0"
	if depth == 1 {
		return []string{uring, uring + poll, uring + " --sqthread_poll=1" + poll, uring + " --hipri", "--ioengine=psync"}
	}
	batch := func(submit, least int) string {
		return fmt.Sprintf(" --iodepth_batch_submit=%d --iodepth_batch_complete_min=%d --iodepth_batch_complete_max=%d", submit, least, depth)
	}
	return []string{
		uring, uring + batch(depth, 1), uring + batch(depth/4, depth/4), uring + batch(1, 0),
		uring + " --sqthread_poll=1" + batch(1, 0), uring + " --hipri" + batch(depth, 1), "--ioengine=libaio",
	}
}

// fio runs a load with the settings that were the fastest in a trial.
func (c *contest) fio(l load) reader {
	run := func(settings string, duration time.Duration) (figures, error) {
		path, err := l.file()
		if err != nil {
			return nil, err
		}
		// fio keeps only the books that the row reads.
		books := "--gtod_reduce=1"
		if l.depth == 1 {
			books = "--disable_bw_measurement=1 --clat_percentiles=0"
		}
		return c.runFio(path, fmt.Sprintf("%s %s --readonly --direct=1 --norandommap --file_service_type=sequential --rw=%s --bs=%d --iodepth=%d --time_based --runtime=%dms",
			settings, books, map[bool]string{false: "read", true: "randread"}[l.random], l.block, l.depth, max(duration.Milliseconds(), 1)))
	}
	best := c.fastest("fio", l.String(), readSettings(l.depth), func(settings string) (figures, error) { return run(settings, c.duration/3) })
	return func(duration time.Duration) (figures, error) {
		settings, err := best()
		if err != nil {
			return nil, err
		}
		return run(settings, duration)
	}
}

// fastest tries the settings in turn, on first use. Those that the machine refuses drop out.
func (c *contest) fastest(peer, work string, settings []string, run func(string) (figures, error)) func() (string, error) {
	return sync.OnceValues(func() (string, error) {
		totals := map[string]float64{}
		var refusal error
		for range trials {
			settings = slices.DeleteFunc(settings, func(s string) bool {
				r, err := run(s)
				totals[s], refusal = totals[s]+r[speed], cmp.Or(refusal, err)
				return err != nil
			})
		}
		if len(settings) == 0 {
			return "", refusal
		}
		best := slices.MaxFunc(settings, func(a, b string) int { return cmp.Compare(totals[a], totals[b]) })
		c.notes = append(c.notes, fmt.Sprintf("%s: the best of %d settings for %s was `%s`", peer, len(settings), work, best))
		return best, nil
	})
}

// runFio runs one job on a file in the contest's directory, with its memory in huge pages as ours is.
func (c *contest) runFio(path, options string) (figures, error) {
	// The name is relative because fio splits one at each colon.
	p, err := c.executePeer([]string{hugePages}, "fio",
		append([]string{"--output-format=json", "--name=peer", "--filename=" + filepath.Base(path)}, strings.Fields(options)...)...)
	if err != nil {
		return nil, err
	}
	type direction struct {
		Bandwidth float64 `json:"bw_bytes"`
		IOPS      float64
		Requests  float64                `json:"total_ios"`
		Latency   struct{ Mean float64 } `json:"lat_ns"`
	}
	var report struct {
		Jobs []struct {
			Read, Write   direction
			Milliseconds  float64 `json:"job_runtime"`
			UserPercent   float64 `json:"usr_cpu"`
			SystemPercent float64 `json:"sys_cpu"`
		}
	}
	if err := json.Unmarshal([]byte(p.output), &report); err != nil || len(report.Jobs) != 1 {
		return nil, fmt.Errorf("fio printed %.200q", p.output)
	}
	job := report.Jobs[0]
	r, cores := cmp.Or(job.Read, job.Write), (job.UserPercent+job.SystemPercent)/100
	if r.Requests == 0 || r.Latency.Mean > job.Milliseconds*1e6 {
		return nil, fmt.Errorf("fio's figures make no sense: %+v", job)
	}
	// fio leaves out the kernel's thread, which spins throughout.
	if strings.Contains(options, "sqthread_poll") {
		cores++
	}
	return figures{speed: r.Bandwidth / 1e9, iops: r.IOPS, latency: r.Latency.Mean / 1e3, cpuPerRead: cores * job.Milliseconds * 1e3 / r.Requests}, nil
}
