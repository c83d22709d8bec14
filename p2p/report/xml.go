package report

import (
	"encoding/xml"
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"strconv"
	"strings"
)

// maxNesting is several times what hwloc's deepest machine needs.
const maxNesting = 256

// An xmlFormat is told of each element as it opens and closes.
type xmlFormat interface {
	start(e element) error
	end(name, text string)
}

type element xml.StartElement

func (e element) get(name string) string {
	for _, a := range e.Attr {
		if a.Name.Local == name {
			return a.Value
		}
	}
	return ""
}

// number returns a decimal attribute, or -1.
func (e element) number(name string) int {
	n, err := strconv.ParseUint(e.get(name), 10, 31)
	if err != nil {
		return -1
	}
	return int(n)
}

// parseXML reads from a root element to its end, and ignores what follows.
func parseXML(data string) (*draft, error) {
	d := newDraft()
	d.Partial = true
	var format xmlFormat = &nccl{draft: d, linkedBy: map[ncclLinkKey]int{}}
	label := "NCCL"
	if strings.HasPrefix(data, "<topology") {
		format, label = newHwloc(d), "hwloc"
	}

	decoder := xml.NewDecoder(strings.NewReader(data))
	var text []byte
	var broken error
	for depth, started := 0, false; broken == nil && (depth > 0 || !started); started = true {
		var token xml.Token
		token, broken = decoder.Token()
		switch token := token.(type) {
		case xml.StartElement:
			if depth++; depth > maxNesting {
				return nil, fmt.Errorf("the XML nests more than %d deep", maxNesting)
			}
			if err := format.start(element(token)); err != nil {
				return nil, err
			}
			text = text[:0]
		case xml.CharData:
			text = append(text, token...)
		case xml.EndElement:
			depth--
			format.end(token.Name.Local, string(text))
			text = text[:0]
		}
	}
	switch {
	case len(d.functions) == 0 && broken != nil:
		return nil, fmt.Errorf("the %s XML is cut off or damaged before its first PCI device: %w", label, broken)
	case len(d.functions) == 0:
		return nil, errors.New("the " + label + " XML lists no PCI device")
	case broken != nil:
		d.damaged(label + " XML")
	}
	return d, nil
}

// parseMask lists the bits of a set such as "0x0000ffff,,0x0" or "00ff,ff000000":
// words of 32 bits, highest first.
func parseMask(mask string) (set []int) {
	if strings.Count(mask, ",") >= maxCPUs/32 {
		return nil
	}
	words := strings.Split(mask, ",")
	slices.Reverse(words)
	for i, word := range words {
		w, err := strconv.ParseUint(strings.TrimPrefix(word, "0x"), 16, 32)
		if err != nil && word != "" {
			return nil
		}
		for ; w != 0; w &= w - 1 {
			set = append(set, 32*i+bits.TrailingZeros64(w))
		}
	}
	return set
}
