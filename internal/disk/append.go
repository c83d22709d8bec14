package disk

import "slices"

// maxAppend bounds one write, which cannot be cancelled and must not need most of a pool.
const maxAppend = 64 << 20

// appends orders the chunks that end past the end of their file, so that a file
// grows only over bytes that have been written, however the process or the disk
// fails. Each file has one such write in flight. It takes along as many chunks
// as are ready, since the kernel splits a large write into many commands.
type appends struct {
	files    []appendingFile // storage beyond their number is kept for reuse
	maxBytes int64           // of one write
}

type appendingFile struct {
	file    *File
	chunks  []*chunk // in the order planned
	writing int      // so many are with the drive, in the first one's op
}

func (a *appends) of(f *File) *appendingFile {
	for i := len(a.files) - 1; i >= 0; i-- {
		if a.files[i].file == f {
			return &a.files[i]
		}
	}
	return nil
}

func (a *appends) join(c *chunk) {
	f := a.of(c.group.file)
	if f == nil {
		a.files = slices.Grow(a.files, 1)[:len(a.files)+1]
		f = &a.files[len(a.files)-1]
		f.file = c.group.file
	}
	f.chunks = append(f.chunks, c)
}

func (a *appends) leave(c *chunk) {
	f := a.of(c.group.file)
	i := slices.Index(f.chunks, c)
	if f.chunks = slices.Delete(f.chunks, i, i+1); len(f.chunks) == 0 {
		last := &a.files[len(a.files)-1]
		f.file = nil
		*f, *last, a.files = *last, *f, a.files[:len(a.files)-1]
	}
}

// startAppends gives the drive each file's next write, if it has none and one is ready.
func (q *queue) startAppends() {
	// Backwards, because a file that leaves is replaced by the last.
	for i := len(q.appends.files) - 1; i >= 0; i-- {
		for f, file := &q.appends.files[i], q.appends.files[i].file; f.file == file && f.writing == 0 && f.chunks[0].filled; {
			first := f.chunks[0]
			if _, err := q.mayStart(first.group, first.extent()); err != nil {
				q.fail(first, err)
			} else {
				for f.writing = 1; f.writing < len(f.chunks); f.writing++ {
					if next := f.chunks[f.writing]; next.group != first.group || !next.filled || q.barred(next) || !first.op.Join(&next.op, q.appends.maxBytes) {
						break
					}
				}
				q.submit(first)
			}
		}
	}
}

func (q *queue) barred(c *chunk) bool {
	_, err := c.group.mayAppend(c.FileOffset)
	return err != nil
}

// reapAppend ends the chunks that went in one's op. They are not tried again:
// the first byte that is missing fails all that follow.
func (q *queue) reapAppend(first *chunk) {
	file, op := first.group.file, first.op
	count := q.appends.of(file).writing
	q.appends.of(file).writing = 0
	for range count {
		c := q.appends.of(file).chunks[0]
		c.arrive(0, len(c.parts), &op)
		q.settle(c)
	}
}
