package roce

import (
	"bufio"
	"fmt"
	"io"
	"os"
)

// spool keeps what overflows a buffer in a temporary file without a name.
type spool struct {
	file *os.File
	// to takes the buffer's last bytes directly.
	to io.Writer
}

func (s *spool) Write(b []byte) (n int, err error) {
	if s.to != nil {
		return s.to.Write(b)
	} else if s.file == nil {
		if s.file, err = os.CreateTemp("", "peerlane-decode-"); err != nil {
			return 0, fmt.Errorf("JSON needs a temporary file; set TMPDIR: %w", err)
		}
		os.Remove(s.file.Name())
	}
	return s.file.Write(b)
}

func (s *spool) drain(buffer *bufio.Writer, to io.Writer) error {
	if s.to = to; s.file != nil {
		defer s.file.Close()
		if _, err := io.Copy(to, io.NewSectionReader(s.file, 0, 1<<62)); err != nil {
			return err
		}
	}
	return buffer.Flush()
}
