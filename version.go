package peerlane

import (
	_ "embed"
	"regexp"
	"strings"
)

// The C header is the one place that states the version.
//
//go:embed cgo/peerlane.h
var header string

// Version returns peerlane's version, such as "1.2.3".
func Version() string {
	var numbers []string
	for _, match := range regexp.MustCompile(`#define PEERLANE_VERSION_[A-Z]+ (\d+)`).FindAllStringSubmatch(header, 3) {
		numbers = append(numbers, match[1])
	}
	return strings.Join(numbers, ".")
}
