package guest

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/tests/rig/wire"
)

// checkModes fails unless what the rig asked for is on. A kernel ignores arguments it does not know.
func checkModes() (err error) {
	if os.Getenv(wire.IOMMUVariable) != "" {
		err = checkTranslation()
	}
	if os.Getenv(wire.DebugVariable) != "" {
		err = errors.Join(err, checkSlabDebugging(), checkPagePoisoning())
	}
	return err
}

func checkTranslation() error {
	controllers, err := filepath.Glob("/sys/bus/pci/drivers/nvme/0*")
	if len(controllers) == 0 {
		return errors.Join(errors.New("no drive shows whether the IOMMU translates"), err)
	}
	for _, controller := range controllers {
		if domain := read(controller + "/iommu_group/type"); !strings.HasPrefix(domain, "DMA") {
			return fmt.Errorf("no IOMMU translates for %s: its domain is %q", filepath.Base(controller), domain)
		}
	}
	return nil
}

func checkSlabDebugging() error {
	for _, check := range []string{"sanity_checks", "red_zone", "poison"} {
		if read("/sys/kernel/slab/kmalloc-64/"+check) != "1" {
			return fmt.Errorf("slub_debug did not turn on %s", check)
		}
	}
	return nil
}

func checkPagePoisoning() error {
	log := make([]byte, 1<<20)
	n, err := unix.Klogctl(unix.SYSLOG_ACTION_READ_ALL, log)
	if err == nil && !bytes.Contains(log[:n], []byte("CONFIG_PAGE_POISONING is on")) {
		return errors.New("page poisoning is off")
	}
	return err
}
