package report

import (
	"bytes"
	"encoding/json"
	"reflect"
	"testing"

	"github.com/peerlane/peerlane/p2p"
)

// fuzz checks that whatever parses gives answers that are well formed, the same
// in both directions, and the same again from a saved manifest.
func fuzz(f *testing.F, parse func([]byte) (*draft, error), seeds ...[]byte) {
	for _, seed := range seeds {
		if _, err := parse(seed); err != nil {
			f.Fatal(err)
		}
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		d, err := parse(data)
		if err != nil {
			return
		}
		m := d.machine()
		content, err := json.Marshal(manifest{manifestVersion, m.Host, m.Devices()})
		if err != nil {
			t.Fatal(err)
		}
		d, err = parseManifest(content)
		if err != nil {
			t.Fatal(err)
		}
		again := d.machine()
		devices := m.Devices()
		devices = devices[:min(len(devices), 10)]
		for i, a := range devices {
			for _, b := range devices[:i] {
				p, back := m.Pair(a.Address, b.Address), m.Pair(b.Address, a.Address)
				if p.Verdict != back.Verdict || p.Distance != back.Distance || p.GBps != back.GBps || !(p.GBps >= 0) {
					t.Fatalf("one way %+v\nand back %+v", p, back)
				}
				if p.Verdict != p2p.Switch && len(p.Reasons) == 0 {
					t.Fatalf("no reason: %+v", p)
				}
				if q := again.Pair(a.Address, b.Address); !reflect.DeepEqual(p, q) {
					t.Fatalf("before saving %+v\nand after %+v", p, q)
				}
			}
		}
	})
}

func FuzzLspci(f *testing.F) {
	fuzz(f, parse, []byte(verboseSample), []byte(treeSample), []byte(hexSample(0x120)))
}

func FuzzPastes(f *testing.F) {
	fuzz(f, parse, []byte(matrixSample), []byte(scriptSample), []byte(bugReport(sampleLog)))
}

func FuzzXML(f *testing.F) {
	fuzz(f, parse, []byte(hwlocSample), []byte(ncclSample))
}

// FuzzArchive mutates a list of members as well as raw archives, because tar's
// checksums reject nearly every change to a name.
func FuzzArchive(f *testing.F) {
	listing := func(tree fakeTree) (out []byte) {
		for name, content := range tree {
			out = append(out, name+"\x01"+content+"\x02\x03"...)
		}
		return out
	}
	d, _ := parse([]byte(ncclSample))
	m := d.machine()
	saved, _ := json.Marshal(manifest{manifestVersion, m.Host, m.Devices()})
	fuzz(f, func(data []byte) (*draft, error) {
		if bytes.HasPrefix(data, []byte{0x1f, 0x8b}) {
			return parse(data)
		}
		tree := fakeTree{}
		for entry := range bytes.SplitSeq(data, []byte("\x02\x03")) {
			name, content, _ := bytes.Cut(entry, []byte{1})
			tree[string(name)] = string(content)
		}
		return parse(tree.tar())
	}, listing(sysfsSample()), listing(fakeTree{manifestName: string(saved)}), gzipped(sysfsSample().tar()))
}
