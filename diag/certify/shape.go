package certify

import (
	"math/rand/v2"

	"github.com/peerlane/peerlane"
)

const (
	// guard is the least that is left untouched at each end of a check's span.
	// It is also a multiple of every sector and page size.
	guard = 64 << 10
	// windowBlock is where a buffer's bus addresses can jump.
	windowBlock = 2 << 20
	// grain is the least, aligned in the file, that a write moves peer-to-peer.
	grain = 2 << 20
)

// shape is what one check moves. Its ranges do not overlap where they land.
type shape struct {
	name string
	// Bytes fileStart to fileSize of the file are watched, and that is its length beforehand.
	fileStart, fileSize int64
	// Bytes start to end of the buffer are watched.
	start, end int64
	ranges     []peerlane.Request
	batched    bool
}

// at moves a shape that was laid out from zero to its place in the file and in the buffer.
func (sh shape) at(inFile, inBuffer int64) shape {
	for i := range sh.ranges {
		sh.ranges[i].FileOffset += inFile
		sh.ranges[i].BufferOffset += inBuffer
	}
	sh.fileStart, sh.fileSize, sh.start, sh.end = inFile, inFile+sh.fileSize, inBuffer, inBuffer+sh.end
	return sh
}

// shapes returns the checks for a buffer of size bytes, the largest last. The
// small ones straddle a block boundary in the middle of the buffer, since its two
// ends are what may lack a window.
func shapes(direction Direction, size, unit int64) []shape {
	middle, block := size/2&^(windowBlock-1), max(8<<10, unit)
	aligned := shape{name: "aligned", fileSize: size, end: size, ranges: []peerlane.Request{stretch(guard, 2*guard, size-3*guard)}}
	if direction == Write {
		return append(smallWrites(middle, block), aligned.at(grain-guard, 0))
	}
	return append(smallReads(middle, min(size/4, 16<<20)&^(1<<20-1), block), aligned)
}

func smallReads(middle, span, block int64) []shape {
	half := span / 2
	return []shape{
		shape{name: "unaligned", fileSize: span, end: span,
			ranges: append(slivers(), stretch(half-2*guard-333, half-2*guard-333, half+1001))}.at(0, middle-half),
		shape{name: "end-of-file", fileSize: half + 3*guard + 777, end: span,
			ranges: []peerlane.Request{stretch(guard, guard, half+3*guard+1235)}}.at(0, middle-half),
		shape{name: "batch", fileSize: span, end: span, ranges: blocks(span, block, 0, 0), batched: true}.at(0, middle-half),
	}
}

// smallWrites each hold a whole grain, lead bytes into their span. Without one
// they would go through the page cache, and show nothing of the route.
func smallWrites(middle, block int64) []shape {
	const lead, span = 512 << 10, grain + 1<<20
	inFile, inBuffer := int64(grain-lead), middle-span/2
	return []shape{
		shape{name: "unaligned", fileSize: span + grain, end: span, ranges: append(slivers(),
			stretch(lead-333, lead-333, grain+333),
			stretch(lead+grain, guard+1, grain+1001), // out of step
		)}.at(inFile, inBuffer),
		shape{name: "end-of-file", fileSize: 3*guard + 777, end: span,
			ranges: []peerlane.Request{stretch(guard, guard, lead-guard+grain+1235)}}.at(inFile, inBuffer),
		shape{name: "batch", fileSize: span, end: span, ranges: blocks(span, block, lead, lead+grain), batched: true}.at(inFile, inBuffer),
	}
}

// slivers lists short ranges, none of them aligned.
func slivers() []peerlane.Request {
	return []peerlane.Request{
		stretch(guard+1, guard+7, 1),
		stretch(guard+101, guard+203, 309),      // inside one sector
		stretch(guard+4093, guard+4095, 7),      // across two
		stretch(guard+8195, guard+8192, 100003), // out of step, so that none can go in place
	}
}

func stretch(fileOffset, bufferOffset, length int64) peerlane.Request {
	return peerlane.Request{FileOffset: fileOffset, BufferOffset: bufferOffset, Length: length}
}

// blocks lists runs of blocks with gaps between, as a database would, but for
// none in the bytes from solid up to solidEnd. Every other run lies backwards in
// the buffer, which takes a vectored transfer.
func blocks(span, block, solid, solidEnd int64) (ranges []peerlane.Request) {
	random := rand.New(rand.NewPCG(1, 1))
	for at, run := int64(guard), 0; at < span-guard; run++ {
		count := min(1+random.Int64N(16), (span-guard-at)/block)
		for i := range count {
			place := i
			if run%2 == 1 {
				place = count - 1 - i
			}
			ranges = append(ranges, stretch(at+i*block, at+place*block, block))
		}
		at += count * block
		if gap := (1 + random.Int64N(3)) * block; at+gap <= solid || at >= solidEnd {
			at += gap
		}
	}
	random.Shuffle(len(ranges), func(i, j int) { ranges[i], ranges[j] = ranges[j], ranges[i] })
	return ranges
}
