package bulk

// Progress is told how many bytes of a stage are done: first 0, and at last, unless
// the stage fails, the total. The stages here are "load", "hash" and "save". It is
// called by the goroutine that passed it in, and may be nil.
type Progress func(stage string, done, total int64)

// Begin reports that a stage has started, and returns a function that reports
// that so many more of its bytes are done.
func (p Progress) Begin(stage string, total int64) (advance func(bytes int64)) {
	if p == nil {
		return func(int64) {}
	}
	var done int64
	p(stage, done, total)
	return func(bytes int64) {
		done += bytes
		p(stage, done, total)
	}
}
