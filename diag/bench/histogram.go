package bench

import (
	"math"
	"math/bits"
	"time"
)

// Each power of two is cut into 1<<fineBits buckets.
const fineBits = 6

// histogram counts latencies in constant space.
type histogram struct {
	buckets [(64 - fineBits) << fineBits]int64
	count   int64
	// sum is a float because deep queues add up far more time than passes.
	sum     float64
	longest time.Duration
}

func (h *histogram) add(d time.Duration) {
	n := uint64(max(d, 0))
	shift := max(bits.Len64(n)-fineBits-1, 0)
	h.buckets[shift<<fineBits+int(n>>shift)]++
	h.count++
	h.sum += float64(n)
	h.longest = max(h.longest, d)
}

func (h *histogram) merge(other *histogram) {
	for i, n := range other.buckets {
		h.buckets[i] += n
	}
	h.count += other.count
	h.sum += other.sum
	h.longest = max(h.longest, other.longest)
}

// edge returns the fewest nanoseconds that fall in a bucket.
func edge(bucket int) uint64 {
	shift := max(bucket>>fineBits-1, 0)
	return uint64(bucket-shift<<fineBits) << shift
}

// bins cuts each power of two in four, and leaves out what is empty.
func (h *histogram) bins() (bins []Bin) {
	const width = 1 << fineBits / 4
	for first := 0; first < len(h.buckets); first += width {
		bin := Bin{Least: float64(edge(first)) / 1e9, Below: float64(edge(first+width)) / 1e9}
		for _, n := range h.buckets[first : first+width] {
			bin.Count += n
		}
		if bin.Count > 0 {
			bins = append(bins, bin)
		}
	}
	return bins
}

// quantile returns the middle of the bucket that holds the given rank.
func (h *histogram) quantile(q float64) time.Duration {
	left := int64(math.Ceil(q * float64(h.count)))
	for i, n := range h.buckets {
		if left -= n; left <= 0 {
			return min(time.Duration(edge(i)+(edge(i+1)-edge(i))/2), h.longest)
		}
	}
	return h.longest
}

func (h *histogram) latency() Latency {
	return Latency{
		Mean: h.sum / float64(h.count) / 1e9, Max: h.longest.Seconds(),
		P50: h.quantile(0.5).Seconds(), P90: h.quantile(0.9).Seconds(),
		P99: h.quantile(0.99).Seconds(), P999: h.quantile(0.999).Seconds(), P9999: h.quantile(0.9999).Seconds(),
	}
}
