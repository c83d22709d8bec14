package display

import (
	"strconv"
	"time"

	"github.com/docker/go-units"
)

// Size rounds bytes to four digits, as in "1.5 KiB".
func Size(bytes int64) string {
	return units.CustomSize("%.4g %s", float64(bytes), units.KiB, []string{"B", "KiB", "MiB", "GiB", "TiB", "PiB"})
}

// ThreeDigits rounds, and never to an exponent.
func ThreeDigits(value float64) string {
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(value, 'g', 3, 64), 64)
	return strconv.FormatFloat(rounded, 'f', -1, 64)
}

// Seconds rounds to three digits, as in "1.25 ms".
func Seconds(seconds float64) string {
	switch {
	case seconds < 1e-3:
		return ThreeDigits(seconds*1e6) + " µs"
	case seconds < 1:
		return ThreeDigits(seconds*1e3) + " ms"
	}
	return ThreeDigits(seconds) + " s"
}

// AppendExactSeconds appends d in seconds, with all nine decimals and no unit.
func AppendExactSeconds(b []byte, d time.Duration) []byte {
	n := uint64(d)
	if d < 0 {
		b, n = append(b, '-'), -n
	}
	b = strconv.AppendUint(strconv.AppendUint(b, n/1e9, 10), 1e9+n%1e9, 10)
	b[len(b)-10] = '.'
	return b
}
