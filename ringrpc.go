package peerlane

import (
	"encoding/binary"
	"fmt"
	"hash/fnv"
)

// RPCHeaderSize is the length of an encoded [RPCHeader].
const RPCHeaderSize = 24

const (
	rpcRequestMagic  = 0x43555152
	rpcResponseMagic = 0x43555153
)

// RPCHeader begins NVQLink's requests and responses. A [Ring] never reads it.
type RPCHeader struct {
	Response bool
	// Function is a request's [RPCFunction], and Status a response's outcome: 0 for success.
	Function uint32
	Status   int32
	// Length counts the arguments or results that follow the header.
	Length uint32
	// ID and Timestamp are the sender's to choose, and a response echoes them.
	ID        uint32
	Timestamp uint64

	_ struct{}
}

// RPCFunction returns the ID of the function with that name: its 32-bit FNV-1a hash.
func RPCFunction(name string) uint32 {
	hash := fnv.New32a()
	hash.Write([]byte(name))
	return hash.Sum32()
}

// Append appends the encoded header to b. To fill a slot in place, pass slot[:0].
func (h RPCHeader) Append(b []byte) []byte {
	words := [...]uint32{rpcRequestMagic, h.Function, h.Length, h.ID}
	if h.Response {
		words[0], words[1] = rpcResponseMagic, uint32(h.Status)
	}
	for _, word := range words {
		b = binary.LittleEndian.AppendUint32(b, word)
	}
	return binary.LittleEndian.AppendUint64(b, h.Timestamp)
}

// ParseRPCHeader decodes the start of b. It does not hold Length against the
// rest, which may be on a GPU. Its errors match [ErrInvalid].
func ParseRPCHeader(b []byte) (RPCHeader, error) {
	if len(b) < RPCHeaderSize {
		return RPCHeader{}, fmt.Errorf("%w: %d bytes, and an RPC header has %d", ErrInvalid, len(b), RPCHeaderSize)
	}
	word := binary.LittleEndian.Uint32
	h := RPCHeader{Length: word(b[8:]), ID: word(b[12:]), Timestamp: binary.LittleEndian.Uint64(b[16:])}
	switch word(b) {
	case rpcRequestMagic:
		h.Function = word(b[4:])
	case rpcResponseMagic:
		h.Response, h.Status = true, int32(word(b[4:]))
	default:
		return RPCHeader{}, fmt.Errorf("%w: %#08x begins no RPC request or response", ErrInvalid, word(b))
	}
	return h, nil
}
