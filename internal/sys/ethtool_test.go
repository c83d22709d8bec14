package sys

import (
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

func TestEthtoolMatchesItsHeader(t *testing.T) {
	matchHeader(t, map[string]uintptr{
		"ETH_SS_STATS": ethtoolStatisticsSet, "ETH_GSTRING_LEN": ethtoolNameSize,
		"__builtin_offsetof(struct ethtool_gstrings, string_set)": 4,
		"__builtin_offsetof(struct ethtool_gstrings, len)":        ethtoolNamesHeader - 4,
		"__builtin_offsetof(struct ethtool_gstrings, data)":       ethtoolNamesHeader,
		"__builtin_offsetof(struct ethtool_stats, n_stats)":       ethtoolValuesHeader - 4,
		"__builtin_offsetof(struct ethtool_stats, data)":          ethtoolValuesHeader,
		"__builtin_offsetof(struct ifreq, ifr_data)":              unsafe.Offsetof(ethtoolRequest{}.Data),
		"sizeof(struct ifreq)":                                    unsafe.Sizeof(ethtoolRequest{}),
	}, map[string]any{"ethtool_pauseparam": Pause{}}, "-include", "linux/ethtool.h", "-include", "linux/if.h")
}

func TestEthtoolAnswersWhereverTheStackGrows(t *testing.T) {
	var descend func(int) bool
	descend = func(depth int) bool {
		if depth > 0 {
			return descend(depth - 1)
		}
		link := [2]uint32{unix.ETHTOOL_GLINK}
		return ethtool("lo", unsafe.Pointer(&link)) == nil && link[1] == 1
	}
	for depth := range 1000 {
		up := make(chan bool)
		go func() { up <- descend(depth) }()
		if !<-up {
			t.Fatal("the loopback interface has no link at depth", depth)
		}
	}
}
