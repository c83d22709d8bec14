package doctor

import (
	"fmt"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/internal/route"
	"github.com/peerlane/peerlane/p2p"
	"github.com/peerlane/peerlane/rdma"
)

// nic adds a healthy RoCE NIC.
func (s *scene) nic() *nicFacts {
	i := len(s.nics)
	s.nics = append(s.nics, nicFacts{
		listed: true, node: fmt.Sprint("/dev/infiniband/uverbs", i), interfaces: map[int]string{1: fmt.Sprint("eth", i)},
		NIC: NIC{Device: rdma.Device{Name: fmt.Sprint("mlx5_", i), Address: &p2p.Address{Bus: 9}, Ports: []rdma.Port{{
			Number: 1, Active: true, Ethernet: true, MTU: 4096,
			GIDs: []rdma.GID{{Address: netip.MustParseAddr("fe80::1")}, {Address: netip.MustParseAddr("fe80::1"), RoCEv2: true}, {Address: netip.MustParseAddr("192.0.2.1"), RoCEv2: true}},
		}}}},
	})
	return &s.nics[i]
}

func (s *scene) port() *rdma.Port { return &s.nic().Ports[0] }

// hiddenNIC adds one that libibverbs does not show.
func (s *scene) hiddenNIC(nodeErr error) *nicFacts {
	n := s.nic()
	n.listed, n.Ports, n.nodeErr = false, nil, nodeErr
	return n
}

func (s *scene) registers(means peerlane.Means, code string, err error) *nicFacts {
	n, r := s.nic(), Registration{Address: s.gpu.Address}
	r.conclude(means, []peerlane.Reason{{Code: code, Text: "the cause"}}, err)
	n.Registrations = []Registration{r}
	return n
}

func init() {
	noLibrary := reworded{"libnl-3.so.200: cannot open shared object file", rdma.ErrNoLibrary}
	for name, c := range map[string]ruleCase{
		"healthy":                 {"", func(s *scene) { s.registers(peerlane.MeansWindow, "other", nil) }, ""},
		"on InfiniBand":           {"", func(s *scene) { p := s.port(); p.Ethernet, p.GIDs = false, nil }, ""},
		"down":                    {"warning hardware nic-port-down", func(s *scene) { s.port().Active = false; s.port().Active = false }, "dev eth0 up\nsudo ip link set dev eth1 up"},
		"spare port down":         {"note hardware nic-port-down", func(s *scene) { s.nic(); s.port().Active = false }, "mlx5_1 port 1"},
		"down, with an odd name":  {"warning hardware nic-port-down", func(s *scene) { n := s.nic(); n.Ports[0].Active, n.interfaces[1] = false, "a;b'" }, `dev 'a;b'\''' up`},
		"down, with no interface": {"warning hardware nic-port-down", func(s *scene) { n := s.nic(); n.Ports[0].Active, n.interfaces = false, nil }, "rdma link show mlx5_0/1"},
		"no subnet manager":       {"warning hardware nic-port-down", func(s *scene) { p := s.port(); p.Active, p.Ethernet = false, false }, "opensm"},
		"only RoCE v1":            {"warning hardware nic-no-roce-v2", func(s *scene) { p := s.port(); p.GIDs = p.GIDs[:1] }, "only RoCE v1"},
		"no address":              {"warning software nic-no-roce-v2", func(s *scene) { p := s.port(); p.GIDs = p.GIDs[:2] }, "ip address add"},
		"no GID":                  {"warning software nic-no-roce-v2", func(s *scene) { s.port().GIDs = nil }, "ip address add"},
		"small MTU":               {"note software nic-small-mtu", func(s *scene) { s.port().MTU = 1024 }, "dev eth0 mtu 4200"},
		"small InfiniBand MTU":    {"note software nic-small-mtu", func(s *scene) { p := s.port(); p.MTU, p.Ethernet = 2048, false }, "subnet manager"},

		"no library":  {"warning software verbs-library", func(s *scene) { s.hiddenNIC(nil); s.verbsErr = noLibrary }, "apt install libibverbs1"},
		"no provider": {"warning software verbs-provider", func(s *scene) { s.nic(); s.hiddenNIC(nil) }, "mlx5_1\n"},
		"no uverbs":   {"warning software verbs-module", func(s *scene) { s.hiddenNIC(nil).node = "" }, "modprobe ib_uverbs"},
		"no provider, in the loader's words": {"warning software verbs-provider",
			func(s *scene) { s.hiddenNIC(nil); s.verbsErr = reworded{"libibverbs.so.1 shows none", rdma.ErrNoNIC} }, ""},
		"bare container": {"warning software verbs-library, warning software verbs-device-missing",
			func(s *scene) { s.hiddenNIC(unix.ENOENT); s.hiddenNIC(unix.ENOENT); s.verbsErr = noLibrary }, ""},
		"closed file":   {"warning software verbs-forbidden", func(s *scene) { n := s.nic(); n.nodeErr, n.Problem = unix.EACCES, "x" }, "chmod 0666"},
		"device cgroup": {"warning software verbs-forbidden", func(s *scene) { s.hiddenNIC(unix.EPERM) }, "--device /dev/infiniband"},
		"iWARP":         {"warning software nic-unusable", func(s *scene) { s.nic().Problem = "the cause" }, "the cause"},

		"memlock":                  {"warning software memlock", func(s *scene) { s.nic(); s.memlock = 8 << 20 }, "RDMA"},
		"memlock of root":          {"", func(s *scene) { s.nic(); s.uid, s.memlock, s.mayLock = 0, 8<<20, true }, ""},
		"memlock of confined root": {"warning software memlock", func(s *scene) { s.nic(); s.uid, s.user, s.memlock = 0, "root", 8<<20 }, "memlock=-1"},

		"far beside near": {"", func(s *scene) {
			s.registers(peerlane.MeansStaged, "topology", nil)
			s.registers(peerlane.MeansDMABuf, "", nil)
		}, ""},
		"staged": {"warning software nic-staged", func(s *scene) { s.registers(peerlane.MeansStaged, "topology", nil) }, "the cause"},
		"refused": {"warning software nic-staged", func(s *scene) {
			s.registers("", "", route.Refusal{Reason: &route.Reason{Code: route.CodeTopology, Text: "too far"}})
		}, "too far"},
		"software":         {"warning software nic-staged", func(s *scene) { s.registers(peerlane.MeansStaged, "topology", nil).Address = nil }, "PEERLANE_TRY_UNLISTED=1 peerlane doctor"},
		"staged by policy": {"warning software policy-staged", func(s *scene) { s.registers(peerlane.MeansStaged, "policy", nil); s.policy = peerlane.PolicyStaged }, ""},
		"unproven":         {"warning hardware nic-proof-failed", func(s *scene) { s.registers(peerlane.MeansStaged, "unproven", nil) }, "GPU 0 and mlx5_0"},
		"failed":           {"warning software nic-registration-failed", func(s *scene) { s.registers("", "", unix.ENOMEM) }, "cannot allocate memory"},
	} {
		ruleCases["NIC "+name] = c
	}
}

func TestNICsFromFiles(t *testing.T) {
	nics := tree(t, map[string]string{
		"sys/class/infiniband/mlx4_0/device/net/a/dev_port": "1\n",
		"sys/class/infiniband/mlx4_0/device/net/b/dev_port": "0\n",
		"sys/class/infiniband/other/node_type":              "",
		"sys/class/infiniband/rxe0/parent":                  "eth7\n",
		"sys/class/infiniband_verbs/abi_version":            "6\n",
		"sys/class/infiniband_verbs/uverbs0/ibdev":          "rxe0\n",
		"sys/class/infiniband_verbs/uverbs1/ibdev":          "mlx4_0\n",
		"dev/infiniband/uverbs1":                            "",
	}).nics()
	var got string
	for _, n := range nics {
		got += fmt.Sprintln(n.Name, n.node, n.nodeErr, n.interfaces)
	}
	const want = "mlx4_0 /dev/infiniband/uverbs1 <nil> map[1:b 2:a]\nother  <nil> map[]\nrxe0 /dev/infiniband/uverbs0 no such file or directory map[1:eth7]\n"
	if got != want {
		t.Error(got)
	}
}

// refusedUnproven is policy p2p's answer to a path whose proof failed, or could not be run.
func refusedUnproven(text string, failed bool) error {
	return route.Refusal{Reason: &route.Reason{Code: route.CodeUnproven, Text: text, ProofFailed: failed}}
}
