package display

import "testing"

func TestSizesAreRounded(t *testing.T) {
	for bytes, want := range map[int64]string{0: "0 B", 1023: "1023 B", 1536: "1.5 KiB", 64 << 20: "64 MiB", 1 << 62: "4096 PiB"} {
		if got := Size(bytes); got != want {
			t.Errorf("%d: %s", bytes, got)
		}
	}
}

func TestTableAlignsTextAndKeepsItText(t *testing.T) {
	table := NewTable("Name", "n", "Note")
	if got := table.String() + table.Markdown(); got != "" {
		t.Errorf("without rows: %q", got)
	}
	table.Right = []int{1}
	table.Add("\x1b[1m\t\r\n\xff", 1, Printable("\"é\\\u202e"))
	table.Add("名前", 100)
	const want = `Name                 n  Note
\x1b[1m\t\r\n\xff    1  "é\\u202e
名前               100
`
	if got := table.String(); got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
}
