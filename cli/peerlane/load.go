package main

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/peerlane/peerlane"
)

const (
	// Each file starts on a page of the buffer, so that all can go direct.
	fileAlign = 4096
	// progressStep is how much of a file one request, and one move of the bar, covers.
	progressStep = 64 << 20
)

func loadCommand() *cli.Command {
	return &cli.Command{
		Name:      "load",
		Usage:     "read files into GPU memory, and say which way the bytes went",
		ArgsUsage: "FILE...",
		Flags: append(placementFlags(),
			sizeFlag("offset", "start `N` bytes into each file", "0", 0),
			sizeFlag("length", "read `N` bytes of each file", "to its end", 0),
			&cli.BoolFlag{Name: "sha256", Usage: "hash what the GPU holds", DisableDefaultText: true},
			&cli.StringFlag{Name: "save", Usage: "write what the GPU holds to `OUT`", TakesFile: true},
			&cli.BoolFlag{Name: "plan", Usage: "print the scatter list", DisableDefaultText: true},
		),
		Action: load,
	}
}

func load(c *cli.Context) error {
	if !c.Args().Present() {
		return usagef("name a file to load")
	}
	if c.IsSet("save") && c.String("save") == "" {
		return usagef("--save needs a file name")
	}
	m, err := newManager(c)
	if err != nil {
		return err
	}
	defer m.Close()

	ranges, end, err := openRanges(c, m)
	if err != nil {
		return err
	}
	var out *peerlane.File
	if c.IsSet("save") {
		if out, err = m.Create(c.String("save"), 0o666); err != nil {
			return err
		}
		defer out.Close()
	}
	buffer, err := allocate(c, m, max(end, 1))
	if err != nil {
		return err
	}

	report := loadReport{}
	if ordinal := buffer.GPU(); ordinal >= 0 {
		report.GPU = &ordinal
	}
	for i := range ranges {
		q := &ranges[i]
		q.Buffer = buffer
		file := loadedFile{Path: q.File.Name(), Bytes: q.Length, BufferOffset: q.BufferOffset}
		// Planning runs the proofs, which keeps them out of the time measured.
		plan, _, err := m.Plan(c.Context, *q)
		if err != nil {
			return err
		}
		if c.Bool("plan") {
			file.Plan = append([]peerlane.Segment{}, plan...)
		}
		report.Files = append(report.Files, file)
	}
	if report.transferReport, err = move(c, m, "load", ranges, (*peerlane.Batch).Read); err != nil {
		return err
	}
	if c.Bool("sha256") {
		if err := report.hash(c, buffer); err != nil {
			return err
		}
	}
	if out != nil {
		if report.Save, err = save(c, m, ranges, out); err != nil {
			return err
		}
	}
	return report.print(c)
}

// openRanges opens the files and lays their ranges out in a buffer of end bytes.
func openRanges(c *cli.Context, m *peerlane.Manager) (ranges []peerlane.Request, end int64, err error) {
	offset := sizeOf(c, "offset")
	for _, path := range c.Args().Slice() {
		file, err := m.Open(path)
		if err != nil {
			return nil, 0, err
		}
		size, err := file.Size()
		if err != nil {
			return nil, 0, err
		}
		if offset > size {
			return nil, 0, fmt.Errorf("%s: offset %d is past its end, at %d", path, offset, size)
		}
		length := size - offset
		if c.IsSet("length") {
			if length = sizeOf(c, "length"); length > size-offset {
				return nil, 0, fmt.Errorf("%s: %d bytes from offset %d reach past its end, at %d", path, length, offset, size)
			}
		}
		// The range keeps its place within a page, so that only its ends are unaligned.
		at := (end+fileAlign-1)&^(fileAlign-1) + offset%fileAlign
		ranges = append(ranges, peerlane.Request{File: file, FileOffset: offset, BufferOffset: at, Length: length})
		end = at + length
	}
	return ranges, end, nil
}

type submitFunc func(*peerlane.Batch, context.Context, []peerlane.Request) error

// move runs the ranges in one batch.
func move(c *cli.Context, m *peerlane.Manager, label string, ranges []peerlane.Request, submit submitFunc) (transferReport, error) {
	var requests []peerlane.Request
	var total int64
	for i, q := range ranges {
		total += q.Length
		for q.Length > 0 {
			step := q
			step.Length, step.Tag = min(q.Length, progressStep-q.FileOffset%progressStep), uint64(i)
			requests = append(requests, step)
			q.FileOffset, q.BufferOffset, q.Length = q.FileOffset+step.Length, q.BufferOffset+step.Length, q.Length-step.Length
		}
	}
	batch, err := m.NewBatch(nil)
	if err != nil {
		return transferReport{}, err
	}
	defer batch.Close()
	advance, finish := progress(c.App.ErrWriter, label, total)
	defer finish()

	start := time.Now()
	if err := submit(batch, c.Context, requests); err != nil {
		return transferReport{}, err
	}
	var summary peerlane.Summary
	done := make([]peerlane.Completion, 64)
	for batch.Outstanding() > 0 {
		n, err := batch.Wait(c.Context, done)
		if err != nil {
			return transferReport{}, err
		}
		for _, completion := range done[:n] {
			if completion.Err == io.EOF {
				return transferReport{}, fmt.Errorf("%s shrank while it was read", ranges[completion.Tag].File.Name())
			} else if completion.Err != nil {
				return transferReport{}, completion.Err
			}
			summary.Add(completion.Result)
			advance(completion.Bytes)
		}
	}
	return newTransferReport(summary, time.Since(start)), nil
}

// hash fills in the hash of each file's range and of all in a row.
func (r *loadReport) hash(c *cli.Context, buffer *peerlane.Buffer) error {
	advance, finish := progress(c.App.ErrWriter, "hash", r.Bytes)
	defer finish()
	all, chunk := sha256.New(), make([]byte, 2<<20)
	for i := range r.Files {
		file := &r.Files[i]
		one, both := all, io.Writer(all)
		if len(r.Files) > 1 {
			one = sha256.New()
			both = io.MultiWriter(one, all)
		}
		for at := int64(0); at < file.Bytes; at += int64(len(chunk)) {
			if err := c.Context.Err(); err != nil {
				return err
			}
			part := chunk[:min(int64(len(chunk)), file.Bytes-at)]
			if _, err := buffer.ReadAt(part, file.BufferOffset+at); err != nil {
				return err
			}
			both.Write(part)
			advance(int64(len(part)))
		}
		file.SHA256 = hex.EncodeToString(one.Sum(nil))
	}
	r.SHA256 = new(hex.EncodeToString(all.Sum(nil)))
	return nil
}

// save writes the ranges, in a row, to out.
func save(c *cli.Context, m *peerlane.Manager, ranges []peerlane.Request, out *peerlane.File) (*savedFile, error) {
	var writes []peerlane.Request
	var at int64
	for _, q := range ranges {
		q.File, q.FileOffset = out, at
		writes = append(writes, q)
		at += q.Length
	}
	report, err := move(c, m, "save", writes, (*peerlane.Batch).Write)
	if err != nil {
		return nil, err
	}
	return &savedFile{Path: c.String("save"), transferReport: report}, out.Publish()
}
