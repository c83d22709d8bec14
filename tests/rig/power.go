package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/peerlane/peerlane/tests/rig/wire"
)

// QEMU's drives claim to have a volatile cache, and write straight to their images. To lose that
// cache, a bay logs the writes and flushes, and rebuilds the image from those that a flush covered.

const sectorBytes = 512

func (b *bay) watchPower(m *monitor) error {
	if err := errors.Join(b.setFilter(m, nil), b.log.Truncate(0)); err != nil {
		return err
	}
	log := object{"driver": "file", "filename": b.logPath, "locking": "off", "cache": object{"no-flush": true}}
	if err := b.setFilter(m, object{"driver": "blklogwrites", "log": log, "log-sector-size": sectorBytes}); err != nil {
		return err
	}
	return copySparse(procPath(b.image), procPath(b.before))
}

func (b *bay) restorePower(m *monitor, forced []wire.Sectors) error {
	if err := b.setFilter(m, nil); err != nil {
		return err
	}
	if err := copySparse(procPath(b.before), procPath(b.image)); err != nil {
		return err
	}
	return replay(b.image, b.log, b.cutAt, forced)
}

// logEntry begins a sector of the log, as in Linux's dm-log-writes. A write's data follows that sector.
type logEntry struct {
	wire.Sectors
	Flags uint64
}

const logFlush, logDiscard = 1 << 0, 1 << 2

// replay applies the writes that begin before end in the log, and that were either forced to the
// medium or followed by a flush there. QEMU ignores the FUA bit, so the guest must say which had it.
func replay(image io.WriterAt, log io.ReaderAt, end int64, forced []wire.Sectors) error {
	type write struct {
		wire.Sectors
		data int64
	}
	var writes []write
	var flushed int
	for at := int64(sectorBytes); at < end; {
		var e logEntry
		if err := binary.Read(io.NewSectionReader(log, at, sectorBytes), binary.LittleEndian, &e); err != nil {
			return fmt.Errorf("the log of writes, at %d: %w", at, err)
		}
		switch at += sectorBytes; {
		case e.Flags&logFlush != 0:
			flushed = len(writes)
		case e.Flags&logDiscard == 0:
			writes = append(writes, write{e.Sectors, at})
			at += e.Count * sectorBytes
		}
	}
	for i, w := range writes {
		if i < flushed || slices.Contains(forced, w.Sectors) {
			if _, err := io.CopyN(io.NewOffsetWriter(image, w.Start*sectorBytes), io.NewSectionReader(log, w.data, w.Count*sectorBytes), w.Count*sectorBytes); err != nil {
				return err
			}
		}
	}
	return nil
}
