package peer

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode"
	"unicode/utf8"

	encodings "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	// Whoever poses as a listener gets one proof, and can try guesses on it at leisure.
	minToken = 16
	maxToken = 4096
)

// Token is the secret that two ends share. Printing it shows nothing of it.
type Token struct{ secret *string }

// ParseToken takes a token as it was pasted. Its errors never quote the text.
func ParseToken(text string) (Token, error) {
	text = strings.TrimFunc(text, func(r rune) bool { return unicode.IsSpace(r) || unicode.Is(unicode.Cf, r) })
	switch {
	case text == "":
		return Token{}, errors.New("the token is empty")
	case len(text) > maxToken:
		return Token{}, fmt.Errorf("the token is longer than %d bytes", maxToken)
	case strings.ContainsFunc(text, func(r rune) bool { return r == utf8.RuneError || !unicode.IsGraphic(r) && !unicode.IsSpace(r) }):
		return Token{}, errors.New("the token is not text")
	case strings.ContainsAny(text, "\r\n"):
		return Token{}, errors.New("the token has more than one line")
	case utf8.RuneCountInString(text) < minToken:
		return Token{}, fmt.Errorf("the token is shorter than %d characters, which invites guessing", minToken)
	}
	return Token{&text}, nil
}

// ReadToken reads a token from a file or a pipe.
func ReadToken(path string) (Token, error) {
	file, err := os.Open(path)
	if err != nil {
		return Token{}, err
	}
	defer file.Close()
	const limit = 4 * maxToken
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(file, encodings.BOMOverride(transform.Nop)), limit))
	if err != nil {
		return Token{}, err
	}
	if len(text) == limit {
		return Token{}, fmt.Errorf("%s: the token is longer than %d bytes", path, maxToken)
	}
	token, err := ParseToken(string(text))
	if err != nil {
		return Token{}, fmt.Errorf("%s: %w", path, err)
	}
	return token, nil
}
