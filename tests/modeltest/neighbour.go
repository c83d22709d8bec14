package modeltest

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"

	"github.com/peerlane/peerlane/diag/certify/model"
)

// process is a neighbour, which talks on its standard input and output.
type process struct {
	io.Reader
	io.WriteCloser
	cmd *exec.Cmd
}

func (p *process) Close() error { return errors.Join(p.WriteCloser.Close(), p.cmd.Wait()) }

func neighbourProcess(mapped bool) func(*os.File) (io.ReadWriteCloser, error) {
	return func(file *os.File) (_ io.ReadWriteCloser, err error) {
		p := &process{cmd: exec.Command("/proc/self/exe")}
		p.cmd.Env, p.cmd.ExtraFiles, p.cmd.Stderr = []string{fmt.Sprint(neighbourVariable, "=", mapped)}, []*os.File{file}, os.Stderr
		if p.WriteCloser, err = p.cmd.StdinPipe(); err != nil {
			return nil, err
		}
		if p.Reader, err = p.cmd.StdoutPipe(); err != nil {
			return nil, err
		}
		return p, p.cmd.Start()
	}
}

// playNeighbour opens the file for itself, so that it shares nothing else with the subject.
func playNeighbour(mapped bool) error {
	file, err := os.OpenFile("/proc/self/fd/3", os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	return model.Serve(struct {
		io.Reader
		io.Writer
	}{os.Stdin, os.Stdout}, file, mapped)
}
