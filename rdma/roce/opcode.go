package roce

import "fmt"

// Opcode is the first byte of a packet's base transport header.
type Opcode uint8

// Transport is a kind of queue pair.
type Transport string

// The transports.
const (
	RC Transport = "RC" // reliable connection
	UC Transport = "UC" // unreliable connection
	UD Transport = "UD" // unreliable datagram
)

// Operation is what a transfer does.
type Operation string

// The operations.
const (
	Send        Operation = "send"
	Write       Operation = "write"
	Read        Operation = "read"
	CompareSwap Operation = "compare-swap"
	FetchAdd    Operation = "fetch-add"
)

// The opcodes that are named in the code. UC's and UD's are RC's plus a base.
const (
	opSendFirst    Opcode = 0x00
	opWriteFirst   Opcode = 0x06
	opReadRequest  Opcode = 0x0c
	opReadResponse Opcode = 0x0d // first; then middle, last and only
	opAck          Opcode = 0x11
	opAtomicAck    Opcode = 0x12
	opCompareSwap  Opcode = 0x13
	opFetchAdd     Opcode = 0x14
	opSendLastInv  Opcode = 0x16
	opSendOnlyInv  Opcode = 0x17
	opCNP          Opcode = 0x81

	baseUC Opcode = 0x20
	baseUD Opcode = 0x60
)

// traits say which extension headers follow the base header, in this order, and where a packet stands in its message.
type traits uint16

const (
	hasDETH traits = 1 << iota
	hasRETH
	hasAtomicETH
	hasAETH
	hasAtomicAck
	hasImmediate
	hasIETH
	hasCNP

	begins
	ends
	responds

	only = begins | ends
)

// extensionBytes is the length of the extension headers.
func (t traits) extensionBytes() (n int) {
	for i, size := range [...]int{8, 16, 28, 4, 8, 4, 4, 16} {
		n += size * int(t>>i&1)
	}
	return n
}

type opcodeInfo struct {
	name      string
	transport Transport
	operation Operation // empty for an acknowledgement, a CNP and an unknown opcode
	traits
	extensions int
}

var opcodes = func() (table [256]opcodeInfo) {
	rc := map[Opcode]opcodeInfo{
		0x00: {name: "SEND_FIRST", operation: Send, traits: begins},
		0x01: {name: "SEND_MIDDLE", operation: Send},
		0x02: {name: "SEND_LAST", operation: Send, traits: ends},
		0x03: {name: "SEND_LAST_IMM", operation: Send, traits: ends | hasImmediate},
		0x04: {name: "SEND_ONLY", operation: Send, traits: only},
		0x05: {name: "SEND_ONLY_IMM", operation: Send, traits: only | hasImmediate},
		0x06: {name: "WRITE_FIRST", operation: Write, traits: begins | hasRETH},
		0x07: {name: "WRITE_MIDDLE", operation: Write},
		0x08: {name: "WRITE_LAST", operation: Write, traits: ends},
		0x09: {name: "WRITE_LAST_IMM", operation: Write, traits: ends | hasImmediate},
		0x0a: {name: "WRITE_ONLY", operation: Write, traits: only | hasRETH},
		0x0b: {name: "WRITE_ONLY_IMM", operation: Write, traits: only | hasRETH | hasImmediate},
		0x0c: {name: "READ_REQUEST", operation: Read, traits: only | hasRETH},
		0x0d: {name: "READ_RESPONSE_FIRST", operation: Read, traits: responds | begins | hasAETH},
		0x0e: {name: "READ_RESPONSE_MIDDLE", operation: Read, traits: responds},
		0x0f: {name: "READ_RESPONSE_LAST", operation: Read, traits: responds | ends | hasAETH},
		0x10: {name: "READ_RESPONSE_ONLY", operation: Read, traits: responds | only | hasAETH},
		0x11: {name: "ACK", traits: responds | only | hasAETH},
		0x12: {name: "ATOMIC_ACK", traits: responds | only | hasAETH | hasAtomicAck},
		0x13: {name: "COMPARE_SWAP", operation: CompareSwap, traits: only | hasAtomicETH},
		0x14: {name: "FETCH_ADD", operation: FetchAdd, traits: only | hasAtomicETH},
		0x16: {name: "SEND_LAST_INV", operation: Send, traits: ends | hasIETH},
		0x17: {name: "SEND_ONLY_INV", operation: Send, traits: only | hasIETH},
	}
	for i := range table {
		code, transport := Opcode(i)&0x1f, [8]Transport{0: RC, 1: UC, 3: UD}[i>>5]
		info, known := rc[code]
		switch {
		case Opcode(i) == opCNP:
			info = opcodeInfo{name: "CNP", traits: hasCNP}
		case known && (transport == RC || transport == UC && code < opReadRequest):
			info.name = string(transport) + "_" + info.name
		case transport == UD && (code == 4 || code == 5):
			info.name, info.traits = "UD_"+info.name, info.traits|hasDETH
		default:
			info = opcodeInfo{name: fmt.Sprintf("UNKNOWN_%02X", i)}
		}
		info.transport, info.extensions = transport, info.extensionBytes()
		table[i] = info
	}
	return table
}()

// String returns a name such as RC_WRITE_FIRST, CNP or UNKNOWN_C0.
func (o Opcode) String() string { return opcodes[o].name }

// Syndrome is the verdict in an acknowledgement.
type Syndrome uint8

const (
	// This ACK says that the responder does not count credits.
	syndromeAck      Syndrome = 0x1f
	syndromeSequence Syndrome = 0x60
)

// IsAck is false for every kind of NAK.
func (s Syndrome) IsAck() bool { return s < 0x20 }

func (s Syndrome) notReady() bool { return s>>5 == 1 }

// String returns "ack", or a NAK's cause.
func (s Syndrome) String() string {
	switch {
	case s.IsAck():
		return "ack"
	case s.notReady():
		return "receiver-not-ready"
	case s >= syndromeSequence && s <= 0x63:
		return [...]string{"sequence-error", "invalid-request", "access-error", "operation-error"}[s-syndromeSequence]
	}
	return "reserved"
}
