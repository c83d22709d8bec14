package report

import (
	"bufio"
	"bytes"
	"cmp"
	"io"
	"iter"
	"regexp"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

var (
	xmlRoot = regexp.MustCompile(`^<(topology|system)[\s>]`)
	// Browsers drop the escape character or replace it, and leave the rest of
	// nvidia-smi's underlining.
	terminalCode = regexp.MustCompile(`\x1b\[[0-9;?]*[A-Za-z]|(?:\x{fffd}|\x{241b}|\^\[)?\[[04]m`)
)

// textBuffer is the longest line that is taken in one piece, and how far into a
// text its format is looked for.
const textBuffer = 1 << 16

// lines yields a text's lines, each ending in "\n" unless it is the last or a
// piece of a very long one. It undoes what web pages and terminal logs do to them.
func lines(r io.Reader) iter.Seq[string] {
	return func(yield func(string) bool) {
		scanner := bufio.NewScanner(r)
		scanner.Buffer(nil, 2*textBuffer)
		scanner.Split(splitLine)
		for scanner.Scan() {
			line := strings.ReplaceAll(scanner.Text(), "\u00a0", " ")
			if strings.HasSuffix(line, "\r") || strings.HasSuffix(line, "\r\n") {
				line = strings.TrimRight(line, "\r\n") + "\n"
			}
			if strings.Contains(line, "\x1b") || strings.Contains(line, "[0m") || strings.Contains(line, "[4m") {
				line = terminalCode.ReplaceAllString(line, "")
			}
			if !yield(line) {
				return
			}
		}
	}
}

func splitLine(data []byte, atEOF bool) (int, []byte, error) {
	end := bytes.IndexByte(data, '\n') + 1
	if cr := bytes.IndexByte(data[:cmp.Or(end, len(data))], '\r'); cr >= 0 {
		end = cr + 1
	}
	switch {
	case end > 0 && bytes.HasPrefix(data[end-1:], []byte("\r\n")):
		end++
	case end > 0 && (end < len(data) || data[end-1] == '\n'):
	case len(data) == 0 || !atEOF && len(data) < textBuffer:
		return 0, nil, nil
	default:
		end = len(data)
	}
	return end, data[:end], nil
}

// unquoted trims a line of its indentation, and of the ">" that mail quotes with.
func unquoted(line string) string { return strings.TrimSpace(strings.TrimLeft(line, "> \t")) }

// readText reads every format but archives.
func readText(r io.Reader) (*draft, error) {
	decoded := bufio.NewReaderSize(transform.NewReader(r, unicode.BOMOverride(unicode.UTF8.NewDecoder())), textBuffer)
	if head, _ := decoded.Peek(textBuffer); isBugReport(head) {
		return readBugReport(decoded)
	}
	var whole strings.Builder
	for line := range lines(decoded) {
		if whole.Len()+len(line) > MaxSize {
			return nil, ErrTooLarge
		}
		whole.WriteString(line)
	}
	text := whole.String()
	if strings.TrimSpace(text) == "" {
		return nil, errEmpty
	}
	for rest := text; strings.Contains(rest, "<"); rest = rest[1:] {
		// Starting at the root element skips a prompt or a fence before it.
		if rest = rest[strings.IndexByte(rest, '<'):]; xmlRoot.MatchString(rest[:min(len(rest), 16)]) {
			return parseXML(rest)
		}
	}
	d, err := parseLspci(text)
	if table := findGPUMatrix(text); table != nil && (err == nil || err == errNotAReport) {
		// A few lines of lspci beside the matrix say less than it does.
		if err != nil || len(d.nvidiaGPUs()) == 0 {
			d = newDraft()
		}
		d.matrix = table
		return d, nil
	}
	if err == errNotAReport {
		err = explain(text)
	}
	return d, err
}
