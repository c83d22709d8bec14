package main

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/internal/control"
	"github.com/peerlane/peerlane/internal/display"
)

const (
	tokenVariable = "PEERLANE_TOKEN"
	// The bounds of --timeout, in seconds.
	minTimeout, maxTimeout = 2, 3600
)

// peerFlags are those of every command that meets a peer. The short names are perftest's.
func peerFlags(defaultQueuePairs string) []cli.Flag {
	return append(placementFlags(),
		&cli.StringFlag{Name: "token-file", Usage: "read the shared token from `FILE`", DefaultText: "$" + tokenVariable + " holds the token", TakesFile: true},
		&cli.IntFlag{Name: "timeout", Usage: "give up on a peer that is silent for `N` seconds", Value: 10},
		&cli.StringFlag{Name: "nic", Aliases: []string{"d"}, Usage: "use the RDMA device `NAME`", DefaultText: "the nearest to the GPU"},
		&cli.IntFlag{Name: "nic-port", Aliases: []string{"i"}, Usage: "use its port `N`", DefaultText: "an active one"},
		&cli.IntFlag{Name: "gid-index", Aliases: []string{"x"}, Usage: "use entry `N` of the port's GID table", DefaultText: "the one that suits the peer"},
		&cli.IntFlag{Name: "mtu", Aliases: []string{"m"}, Usage: "put up to `N` bytes in a packet", DefaultText: "the most that both ports take"},
		&cli.IntFlag{Name: "tclass", Usage: "set the traffic class to `N`: four times the DSCP, plus ECN", DefaultText: "$PEERLANE_TRAFFIC_CLASS, else 0"},
		&cli.IntFlag{Name: "queue-pairs", Aliases: []string{"q"}, Usage: "spread the work over `N` queue pairs", DefaultText: defaultQueuePairs},
	)
}

func listenFlag() cli.Flag {
	return &cli.StringFlag{Name: "listen", Usage: "wait for the peer at `ADDR`, a host and a TCP port"}
}

// meeting is what a command needs to meet its peer.
type meeting struct {
	c       *cli.Context
	manager *peerlane.Manager
	door    control.Door
	options peerlane.ConnOptions
}

// newMeeting checks the peer flags. The caller closes the manager.
func newMeeting(c *cli.Context, service, address string) (*meeting, error) {
	host, port, err := net.SplitHostPort(address)
	if _, badPort := strconv.ParseUint(port, 10, 16); err != nil || badPort != nil {
		return nil, usagef("%q is not a host and a port, such as 192.0.2.1:7471 or [2001:db8::1]:7471", address)
	} else if host == "" {
		return nil, usagef("%q names no host", address)
	}
	m := &meeting{c: c}
	if m.options, err = connOptions(c); err != nil {
		return nil, err
	}
	m.door = control.Door{Address: address, Service: service, Patience: m.options.Timeout}
	if m.door.Token, err = sharedToken(c); err != nil {
		return nil, usageError{err}
	}
	m.manager, err = newManager(c)
	return m, err
}

func connOptions(c *cli.Context) (o peerlane.ConnOptions, err error) {
	for _, limit := range []struct {
		flag        string
		least, most int
	}{
		{"timeout", minTimeout, maxTimeout}, {"nic-port", 1, 255}, {"gid-index", 0, 255}, {"tclass", 0, 255}, {"queue-pairs", 1, peerlane.MaxQueuePairs},
	} {
		if n := c.Int(limit.flag); c.IsSet(limit.flag) && (n < limit.least || n > limit.most) {
			return o, usagef("--%s %d is not between %d and %d", limit.flag, n, limit.least, limit.most)
		}
	}
	if c.IsSet("mtu") && !slices.Contains([]int{256, 512, 1024, 2048, 4096}, c.Int("mtu")) {
		return o, usagef("--mtu %d is not 256, 512, 1024, 2048 or 4096", c.Int("mtu"))
	}
	o = peerlane.ConnOptions{
		GPU: c.Int("gpu"), NIC: c.String("nic"), Port: c.Int("nic-port"), MTU: c.Int("mtu"), TrafficClass: c.Int("tclass"),
		QueuePairs: c.Int("queue-pairs"), Timeout: time.Duration(c.Int("timeout")) * time.Second,
	}
	if c.Bool("host") {
		o.GPU = -1
	}
	if c.IsSet("gid-index") {
		o.GIDIndex = new(c.Int("gid-index"))
	}
	return o, nil
}

// sharedToken is never a flag's value, which every user of the machine could read.
func sharedToken(c *cli.Context) (control.Token, error) {
	if c.IsSet("token-file") {
		return control.ReadToken(c.String("token-file"))
	}
	text, ok := os.LookupEnv(tokenVariable)
	if !ok {
		return control.Token{}, errors.New("both ends need the same token, in --token-file or " + tokenVariable + "; `openssl rand -hex 16` makes one")
	}
	token, err := control.ParseToken(text)
	if err != nil {
		err = fmt.Errorf("%s: %w", tokenVariable, err)
	}
	return token, err
}

// ready finds a missing NIC or GPU before a peer has been troubled.
func (m *meeting) ready() error {
	if _, err := m.manager.ChooseNIC(netip.Addr{}, &m.options); err != nil {
		return err
	}
	if m.options.GPU < 0 {
		if m.manager.Policy() == peerlane.PolicyP2P {
			return fmt.Errorf("%w: the buffer is host memory", peerlane.ErrNoPeerToPeer)
		}
		return nil
	}
	_, err := gpu.Describe(m.options.GPU)
	if errors.Is(err, peerlane.ErrNoGPU) {
		err = fmt.Errorf("%w; --host needs none", err)
	}
	return err
}

func (m *meeting) dial() (net.Conn, error) {
	if err := m.ready(); err != nil {
		return nil, err
	}
	return m.door.Dial(m.c.Context)
}

// accept listens until one peer has proved itself, and logs the others.
func (m *meeting) accept() (net.Conn, error) {
	if err := m.ready(); err != nil {
		return nil, err
	}
	log := m.c.App.ErrWriter
	listener, err := m.door.Listen(func(client net.Addr, err error) {
		fmt.Fprintf(log, "peerlane: refused %s: %s\n", client, display.Printable(err.Error()))
	})
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	fmt.Fprintln(log, "listening on", listener.Addr())
	conn, err := listener.Accept(m.c.Context)
	if err == nil {
		fmt.Fprintln(log, "accepted", conn.RemoteAddr())
	}
	return conn, err
}

// converse makes an RDMA connection over what meet returns, and ends it after work.
func (m *meeting) converse(meet func() (net.Conn, error), work func(conn *peerlane.Conn, peer string) error) error {
	stream, err := meet()
	if err != nil {
		return err
	}
	peer := stream.RemoteAddr().String()
	conn, err := m.manager.Connect(m.c.Context, stream, &m.options)
	if err == nil {
		err = control.End(conn, work(conn, peer))
	}
	if errors.Is(err, peerlane.ErrDisconnected) {
		err = fmt.Errorf("%s: %w", peer, err)
	}
	return err
}
