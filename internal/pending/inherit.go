package pending

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// maxAttribute is Linux's limit for one extended attribute, and for the list of their names.
const maxAttribute = 64 << 10

// ofContent names the attributes that vouch for a file's bytes. Writing to it ends them too.
var ofContent = []string{"security.capability", "security.ima", "security.evm"}

// inherit gives a new file the owner, permissions and extended attributes, ACLs
// among them, of the one that it will replace. What cannot be kept is an error,
// since it would change who may read the data.
func inherit(fd int, path string, old *unix.Stat_t) error {
	var now unix.Stat_t
	if err := unix.Fstat(fd, &now); err != nil {
		return err
	}
	if now.Uid != old.Uid || now.Gid != old.Gid {
		if err := unix.Fchown(fd, int(old.Uid), int(old.Gid)); err != nil {
			return fmt.Errorf("cannot keep its owner, %d:%d; remove it first, or save under another name: %w", old.Uid, old.Gid, err)
		}
	}
	// The directory's default ACL is for new files.
	_ = unix.Fremovexattr(fd, "system.posix_acl_access")

	value, present := make([]byte, maxAttribute), make([]byte, maxAttribute)
	n, err := unix.Listxattr(path, value)
	if err == unix.EOPNOTSUPP {
		n = 0
	} else if err != nil {
		return fmt.Errorf("list its extended attributes: %w", err)
	}
	names := strings.FieldsFunc(string(value[:n]), func(r rune) bool { return r == 0 })
	// An ACL may take away the right to set a user's attributes, so "user." goes before "system.".
	slices.Sort(names)
	for _, name := range slices.Backward(names) {
		if slices.Contains(ofContent, name) {
			continue
		}
		if n, err = unix.Getxattr(path, name, value); err == nil {
			// Setting a security label takes a right, even if it changes nothing.
			if m, absent := unix.Fgetxattr(fd, name, present); absent != nil || !bytes.Equal(present[:m], value[:n]) {
				err = unix.Fsetxattr(fd, name, value[:n], 0)
			}
		}
		if err != nil {
			return fmt.Errorf("cannot keep its extended attribute %q: %w", name, err)
		}
	}
	return unix.Fchmod(fd, old.Mode&0o777)
}
