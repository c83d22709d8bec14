package peer

import (
	"bytes"
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"syscall"
)

// protocol is the version of all that this package and its users say.
//
// It is TLS 1.3 with a throw-away certificate. Each end then sends an HMAC, keyed
// with the token, of keying material exported from that TLS session (RFC 8446,
// section 7.5). A proof is thus worthless in any other session, so it can be
// neither replayed nor relayed, and all that follows is bound to it. The client
// goes first, so that a stranger learns nothing from a listener.
const protocol = "peerlane/1"

// ErrWrongToken means that the two ends hold different tokens.
var ErrWrongToken = errors.New("wrong token")

var errWrongService = errors.New("wrong command")

type proof [sha256.Size]byte

// refusal takes the place of the listener's proof for a client with a wrong token.
var refusal proof

func (t Token) prove(conn *tls.Conn, role string) (proof, error) {
	state := conn.ConnectionState()
	if state.NegotiatedProtocol != protocol {
		return proof{}, errors.New("it speaks TLS, but not " + protocol)
	}
	binding, err := state.ExportKeyingMaterial("EXPORTER-peerlane-"+role, nil, sha256.Size)
	if err != nil {
		return proof{}, err
	}
	mac := hmac.New(sha256.New, []byte(*t.secret))
	mac.Write(binding)
	return proof(mac.Sum(nil)), nil
}

func (t Token) send(conn *tls.Conn, role string) error {
	ours, err := t.prove(conn, role)
	if err == nil {
		_, err = conn.Write(ours[:])
	}
	return err
}

func (t Token) check(conn *tls.Conn, role string) error {
	want, err := t.prove(conn, role)
	if err != nil {
		return err
	}
	var theirs proof
	if _, err := io.ReadFull(conn, theirs[:]); err != nil {
		return err
	}
	if !hmac.Equal(theirs[:], want[:]) {
		return ErrWrongToken
	}
	return nil
}

func clientConfig() *tls.Config {
	// The token vouches for the listener, and its certificate for nothing.
	return &tls.Config{MinVersion: tls.VersionTLS13, NextProtos: []string{protocol}, InsecureSkipVerify: true}
}

func serverConfig() (*tls.Config, error) {
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	certificate, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, public, private)
	return &tls.Config{
		MinVersion: tls.VersionTLS13, NextProtos: []string{protocol}, SessionTicketsDisabled: true,
		Certificates: []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: private}},
	}, err
}

func (m Meeting) asClient(conn *tls.Conn) error {
	if err := m.Token.send(conn, "client"); err != nil {
		return err
	}
	if err := m.Token.check(conn, "server"); err != nil {
		return err
	}
	return m.agree(conn)
}

func (m Meeting) asServer(conn *tls.Conn) error {
	err := m.Token.check(conn, "client")
	if errors.Is(err, ErrWrongToken) {
		conn.Write(refusal[:])
	}
	if err != nil {
		return err
	}
	if err := m.Token.send(conn, "server"); err != nil {
		return err
	}
	return m.agree(conn)
}

// agree keeps a client of one command from using up the listener of another.
func (m Meeting) agree(conn *tls.Conn) error {
	service := cmp.Or(m.Service, FileService)
	var ours, theirs [maxService]byte
	copy(ours[:], service)
	if _, err := conn.Write(ours[:]); err != nil {
		return err
	}
	if _, err := io.ReadFull(conn, theirs[:]); err != nil {
		return err
	}
	if theirs != ours {
		return fmt.Errorf("%w: it is there for %s, not %s", errWrongService, bytes.TrimRight(theirs[:], "\x00"), service)
	}
	return nil
}

// handshake runs one end's part until ctx ends. It closes conn if it fails.
func handshake(ctx context.Context, conn *tls.Conn, part func(*tls.Conn) error) error {
	stop := context.AfterFunc(ctx, func() { conn.NetConn().Close() })
	err := conn.Handshake()
	if err == nil {
		err = part(conn)
	}
	if !stop() {
		return context.Cause(ctx)
	}
	if err == nil {
		return nil
	}
	conn.NetConn().Close()
	switch {
	case errors.Is(err, ErrWrongToken), errors.Is(err, errWrongService):
		return err
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, syscall.ECONNRESET), errors.Is(err, syscall.EPIPE):
		return errors.New("it hung up during the handshake")
	}
	return fmt.Errorf("garbled handshake: %w", err)
}
