package peer

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"
)

const secret = "correct horse battery staple"

var right, wrong = must(ParseToken(secret)), must(ParseToken(secret + "s"))

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want an error with %q", err, text)
	}
}

func listen(t *testing.T, timeout time.Duration) (*Listener, chan error) {
	refusals := make(chan error, 4*maxStrangers)
	l := must(meeting("127.0.0.1:0", right, timeout).Listen(func(_ net.Addr, err error) { refusals <- err }))
	t.Cleanup(func() { l.Close() })
	return l, refusals
}

func meeting(address string, token Token, timeout time.Duration) Meeting {
	return Meeting{Address: address, Token: token, Service: "tests", Timeout: timeout}
}

func dialRaw(t *testing.T, l *Listener) net.Conn {
	conn := must(net.Dial("tcp", l.Addr().String()))
	t.Cleanup(func() { conn.Close() })
	return conn
}

// mock serves one client, with TLS but without the token.
func mock(t *testing.T, serve func(*tls.Conn)) string {
	socket := must(tls.Listen("tcp", "127.0.0.1:0", must(serverConfig())))
	t.Cleanup(func() { socket.Close() })
	go func() {
		if conn, err := socket.Accept(); err == nil {
			serve(conn.(*tls.Conn))
			<-t.Context().Done()
			conn.Close()
		}
	}()
	return socket.Addr().String()
}

func TestTokenFilesAsPeopleSaveThem(t *testing.T) {
	path := filepath.Join(t.TempDir(), "token")
	utf16 := func(order unicode.Endianness, bom unicode.BOMPolicy) string {
		return must(unicode.UTF16(order, bom).NewEncoder().String(secret + "\r\n"))
	}
	for text, problem := range map[string]string{
		secret: "", secret + "\n": "", "\ufeff" + secret + "\r\n\r\n": "", "\n \t\u200b" + secret + "\u00a0\n": "",
		utf16(unicode.LittleEndian, unicode.UseBOM):    "",
		utf16(unicode.BigEndian, unicode.UseBOM):       "",
		utf16(unicode.LittleEndian, unicode.IgnoreBOM): "not text",
		secret + "\xff":              "not text",
		" \n":                        "empty",
		"correct horse":              "shorter than 16",
		"# ours\n" + secret:          "more than one line",
		strings.Repeat(secret, 200):  "longer than 4096",
		strings.Repeat(secret, 2000): "longer than 4096",
	} {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		token, err := ReadToken(path)
		if problem != "" {
			wantError(t, err, problem)
		} else if err != nil || *token.secret != secret {
			t.Errorf("%q is not read as the token: %v", text, err)
		}
		if shown := fmt.Sprintf("%v %+v %#v", err, token, token); strings.Contains(shown, "horse") {
			t.Errorf("the token shows in %s", shown)
		}
	}
}

func TestStrangersAreReportedAndKeepNobodyOut(t *testing.T) {
	l, refusals := listen(t, time.Minute)
	_, err := meeting(l.Addr().String(), wrong, time.Minute).Dial(t.Context())
	if logged := <-refusals; !errors.Is(err, ErrWrongToken) || !errors.Is(logged, ErrWrongToken) {
		t.Errorf("a wrong token gave %v and %v", err, logged)
	}
	other := meeting(l.Addr().String(), right, time.Minute)
	other.Service = "tea"
	_, err = other.Dial(t.Context())
	wantError(t, err, "it is there for tests, not tea")
	wantError(t, <-refusals, "it is there for tea, not tests")
	io.WriteString(dialRaw(t, l), "GET / HTTP/1.1\r\n\r\n")
	wantError(t, <-refusals, "garbled handshake")
	dialRaw(t, l).Close()
	wantError(t, <-refusals, "hung up")
	tls.Client(dialRaw(t, l), &tls.Config{InsecureSkipVerify: true}).Handshake()
	wantError(t, <-refusals, "not peerlane/1")

	for range maxStrangers + 1 {
		dialRaw(t, l)
	}
	wantError(t, <-refusals, "too many newer clients")
	client, server := must(meeting(l.Addr().String(), right, time.Minute).Dial(t.Context())), must(l.Accept(t.Context()))
	defer server.Close()
	io.WriteString(client, "hello")
	client.Close()
	if got, err := io.ReadAll(server); string(got) != "hello" {
		t.Errorf("the client that was admitted said %q, %v", got, err)
	}
}

func TestSilenceEndsInTime(t *testing.T) {
	const timeout = 50 * time.Millisecond
	l, refusals := listen(t, timeout)
	if told := must(io.ReadAll(dialRaw(t, l))); len(told) > 0 {
		t.Errorf("a silent client was told %q", told)
	}
	wantError(t, <-refusals, "no handshake within 50ms")
	_, err := meeting(mock(t, func(*tls.Conn) {}), right, timeout).Dial(t.Context())
	wantError(t, err, "within 50ms")
}

func TestProofsHoldForOneSessionAndOneRole(t *testing.T) {
	l, refusals := listen(t, time.Minute)
	onward := tls.Client(dialRaw(t, l), clientConfig())
	var seen proof
	_, err := meeting(mock(t, func(conn *tls.Conn) {
		io.ReadFull(conn, seen[:])
		onward.Write(seen[:])
		conn.Write(seen[:])
	}), right, time.Minute).Dial(t.Context())
	if !errors.Is(err, ErrWrongToken) {
		t.Errorf("a client shown its own proof: %v", err)
	}
	if err := <-refusals; !errors.Is(err, ErrWrongToken) {
		t.Errorf("a listener shown a proof from another session: %v", err)
	}
	if told, _ := io.ReadAll(onward); !bytes.Equal(told, refusal[:]) {
		t.Errorf("the listener told a stranger %x", told)
	}
}

func TestAnAddressAndATokenAreEnough(t *testing.T) {
	l := must(Meeting{Address: "127.0.0.1:0", Token: right}.Listen(nil))
	defer l.Close()
	if _, err := (Meeting{Address: l.Addr().String(), Token: wrong}).Dial(t.Context()); !errors.Is(err, ErrWrongToken) {
		t.Errorf("a wrong token gave %v", err)
	}
	defer must(Meeting{Address: l.Addr().String(), Token: right, Service: "send and recv"}.Dial(t.Context())).Close()
	must(l.Accept(t.Context())).Close()
}

func TestBadMeetingsAreRefused(t *testing.T) {
	for problem, m := range map[string]Meeting{
		"not a host and a port": {Address: "127.0.0.1", Token: right},
		"no token":              {Address: "127.0.0.1:0"},
		"longer than 32":        {Address: "127.0.0.1:0", Token: right, Service: strings.Repeat("s", 33)},
		"negative":              {Address: "127.0.0.1:0", Token: right, Timeout: -1},
	} {
		_, err := m.Listen(nil)
		wantError(t, err, problem)
		_, err = m.Dial(t.Context())
		wantError(t, err, problem)
	}
}
