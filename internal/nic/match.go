package nic

// matchBytes is the length of a frameMatch.
const matchBytes = 4 * 8

// matching lets a send and its receive find each other before either takes a slab.
//
// A send that has been given to the NIC waits for the peer's receive, and a
// receive for the peer's send, perhaps for ever. So only part of a pool is lent to
// them unmatched. One that gets none of that part asks the peer, which answers when
// it has the other half. A receive is told once its send has been posted by the
// caller, and a send once its receive is with the NIC. If both have to ask, the
// receive therefore gets its slab first, and the send's then waits only for the wire.
//
// While slabs are plentiful nobody asks, and nothing is sent.
type matching struct {
	// enabled is false if the peer is too old to be asked.
	enabled bool
	// By kind: this end's counts, those that the peer has been told, and the peer's.
	own, told, peer [receives + 1]counts
}

// counts number one end's sends, or its receives, from 1.
type counts struct {
	have  int64 // so far
	asked int64 // the newest whose other half has been asked for
}

// found reports whether the other half of a send or a receive is known to be there.
func (m *matching) found(k kind, number int64) bool {
	return !m.enabled || number <= m.peer[receives-k].have
}

func (m *matching) ask(k kind, number int64) { m.own[k].asked = number }

// tell sends this end's counts, if they hold a new question or an answer.
func (m *matching) tell(c *control, sendsPosted, receivesWithNIC int64) {
	m.own[sends].have, m.own[receives].have = sendsPosted, receivesWithNIC
	for k := range receives + 1 {
		own, told, wanted := &m.own[k], &m.told[k], m.peer[receives-k].asked
		if own.asked > told.asked || told.have < wanted && wanted <= own.have {
			m.told = m.own
			c.post(frameMatch, sendsPosted, m.own[sends].asked, receivesWithNIC, m.own[receives].asked)
		}
	}
}

func (m *matching) take(body []byte) {
	for k := range m.peer {
		m.peer[k] = counts{have: numberAt(body, 2*k), asked: numberAt(body, 2*k+1)}
	}
}
