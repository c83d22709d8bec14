package doctor

import (
	"os"
	"regexp"
	"testing"

	"github.com/peerlane/peerlane/p2p"
)

func TestTooOldIsWhatDKMSPassesOver(t *testing.T) {
	conf, err := os.ReadFile("../../kmod/dkms.conf")
	rule := regexp.MustCompile(`BUILD_EXCLUSIVE_KERNEL='(.*)'`).FindSubmatch(conf)
	if rule == nil {
		t.Fatal("dkms.conf has no rule: ", err)
	}
	for _, name := range []string{
		"4.18.0-553.el8_10.x86_64", "5.10.0-30-amd64", "5.14.21-150500.55.65-default", rhel94, rhel96, "5.15.0-130-generic",
		"5.15.0-300.163.18.el9uek.x86_64", "6.0.19", "6.1.0-59-amd64", ubuntu68, "6.12.0-55.9.1.el10_0.x86_64", "7.0.0", "10.1.0",
	} {
		if built := regexp.MustCompile(string(rule[1])).MatchString(name); parseRelease(p2p.Host{Kernel: name}).tooOld() == built {
			t.Errorf("%s: DKMS builds for it: %t, but doctor disagrees", name, built)
		}
	}
}
