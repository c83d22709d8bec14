package capture

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
)

// Types of pcapng blocks.
const (
	sectionBlock    = 0x0a0d0d0a
	interfaceBlock  = 1
	oldPacketBlock  = 2
	simpleBlock     = 3
	statisticsBlock = 5
	packetBlock     = 6
)

const (
	maxInterfaces = 4096
	// maxBlock leaves a frame room for its options.
	maxBlock = 2 * MaxFrame
)

// blocks passes on the pcapng blocks that bear on frames, once their lengths are known to agree.
// gopacket trusts those lengths, and keeps every name and secret that a file holds.
type blocks struct {
	in    *bufio.Reader
	order binary.ByteOrder
	// left is what remains of the current block.
	left       int
	interfaces int
	// firstSnap cuts the frames of simple blocks, which hold no length of their own.
	firstSnap uint32
}

func (b *blocks) Read(p []byte) (int, error) {
	for b.left == 0 {
		if err := b.next(); err != nil {
			return 0, err
		}
	}
	n, err := b.in.Read(p[:min(len(p), b.left)])
	b.left -= n
	return n, err
}

func damaged(format string, args ...any) error {
	return fmt.Errorf("the capture is damaged: "+format, args...)
}

// midBlock keeps gopacket from taking the end of the file for a proper one.
func midBlock(err error) error {
	if cutOff(err) {
		return ErrCutOff
	}
	return err
}

// next skips a block, or checks one and leaves it to be read.
func (b *blocks) next() error {
	head, err := b.in.Peek(12)
	if len(head) == 0 && err == io.EOF {
		return io.EOF
	} else if err != nil {
		return midBlock(err)
	}
	if binary.BigEndian.Uint32(head) == sectionBlock {
		b.order, b.interfaces = binary.LittleEndian, 0
		if head[8] == 0x1a {
			b.order = binary.BigEndian
		}
	}
	kind, length := b.order.Uint32(head), int(b.order.Uint32(head[4:]))
	var fixed int
	switch kind {
	case sectionBlock:
		fixed = 24
	case interfaceBlock:
		fixed = 16
	case simpleBlock:
		fixed = 12
	case statisticsBlock:
		fixed = 20
	case packetBlock, oldPacketBlock:
		fixed = 28
	}
	if length%4 != 0 || length < max(fixed, 8)+4 || fixed > 0 && length > maxBlock {
		return damaged("a block of type %#x claims %d bytes", kind, length)
	}
	if fixed == 0 {
		_, err := b.in.Discard(length)
		return midBlock(err)
	}
	if length > b.in.Size() {
		b.in = bufio.NewReaderSize(b.in, maxBlock)
	}
	block, err := b.in.Peek(length)
	if err != nil {
		return midBlock(err)
	}
	if err := b.check(kind, block, fixed); err != nil {
		return err
	}
	b.left = length
	return nil
}

func (b *blocks) check(kind uint32, block []byte, fixed int) error {
	end := len(block) - 4
	if int(b.order.Uint32(block[end:])) != len(block) {
		return damaged("a block's two lengths differ")
	}
	var frame uint32
	switch kind {
	case interfaceBlock:
		if b.interfaces++; b.interfaces == 1 {
			b.firstSnap = b.order.Uint32(block[12:])
		} else if b.interfaces > maxInterfaces {
			return fmt.Errorf("the capture has more than %d interfaces", maxInterfaces)
		}
	case simpleBlock:
		if frame = b.order.Uint32(block[8:]); b.firstSnap != 0 {
			frame = min(frame, b.firstSnap)
		}
	case packetBlock, oldPacketBlock:
		frame = b.order.Uint32(block[20:])
	}
	if frame > MaxFrame {
		return tooLong(int64(frame))
	}
	at := fixed + padded(int(frame))
	for at < end && kind != simpleBlock && b.order.Uint16(block[at:]) != 0 {
		at += 4 + padded(int(b.order.Uint16(block[at+2:])))
	}
	if at > end {
		return damaged("a frame or an option reaches past the end of its block")
	}
	return nil
}

func padded(n int) int { return (n + 3) &^ 3 }
