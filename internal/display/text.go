// Package display formats text, numbers and tables for people.
package display

import (
	"strconv"
	"strings"
)

var unquote = strings.NewReplacer(`\"`, `"`, `\\`, `\`)

// Printable escapes whatever a terminal would act on rather than show, and with
// that all that is illegal in XML. Applying it twice changes nothing more.
func Printable(text string) string {
	if !strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r > '~' }) {
		return text
	}
	quoted := strconv.QuoteToGraphic(text)
	return unquote.Replace(quoted[1 : len(quoted)-1])
}
