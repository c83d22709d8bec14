package memory

import "github.com/peerlane/peerlane/dmaplan"

// PlainHost returns where an offset lies, and a backing to be released, if the
// buffer is host memory that no GPU knows of. Otherwise the backing is nil.
func (b *Buffer) PlainHost(offset int64) (uintptr, *Backing) {
	backing, err := b.hold()
	if err != nil {
		return 0, nil
	}
	if backing.Site != b.Manager.Host || backing.GPU != nil {
		_ = backing.ReleaseAside()
		return 0, nil
	}
	return b.Pointer + uintptr(offset), backing
}

// Addresses returns a buffer in which each offset stands for that address: of
// host memory or, on a GPU's site, of a window. Without inPlace, drives do not
// reach it. It holds nothing, so its user must keep the memory alive.
func (s *Site) Addresses(inPlace bool) *Buffer {
	backing := &Backing{Site: s, manager: s.manager, pieces: make([]piece, 1)}
	if inPlace {
		backing.Windows = []dmaplan.Window{{Length: MaxSize}}
	}
	b := &Buffer{Size: MaxSize, Manager: s.manager, Serial: serials.Add(1)}
	b.backing.Store(backing)
	return b
}
