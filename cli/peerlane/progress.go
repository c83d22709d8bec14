package main

import (
	"io"
	"os"

	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"
	"golang.org/x/sys/unix"
)

// progressBar draws each stage's bar in turn, if its output is a terminal.
type progressBar struct {
	out     io.Writer
	display *mpb.Progress
	bar     *mpb.Bar // nil while none is drawn
}

// show is a [bulk.Progress].
func (p *progressBar) show(stage string, done, total int64) {
	if p.bar == nil && done < total && isTerminal(p.out) {
		p.display = mpb.New(mpb.WithOutput(p.out), mpb.WithWidth(40))
		p.bar = p.display.AddBar(total, mpb.BarRemoveOnComplete(),
			mpb.PrependDecorators(decor.Name(stage+" "), decor.CountersKibiByte("% .1f / % .1f")),
			mpb.AppendDecorators(decor.AverageSpeed(decor.SizeB1000(0), "% .2f")))
	}
	if done == total {
		p.clear()
	} else if p.bar != nil {
		p.bar.SetCurrent(done)
	}
}

// clear takes the bar away, which a stage that fails leaves drawn.
func (p *progressBar) clear() {
	if p.bar != nil {
		p.bar.Abort(true)
		p.display.Wait()
		p.bar = nil
	}
}

func isTerminal(out io.Writer) bool {
	file, ok := out.(*os.File)
	if !ok {
		return false
	}
	_, err := unix.IoctlGetTermios(int(file.Fd()), unix.TCGETS)
	return err == nil
}
