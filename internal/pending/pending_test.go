package pending

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func check(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func save(t *testing.T, path, text string) {
	t.Helper()
	f, err := Create(path, 0o666)
	check(t, err)
	_, err = f.WriteString(text)
	check(t, err, f.Publish(), f.Close())
}

// acl lets one more user read, in the kernel's own format.
func acl(user uint32) []byte {
	data := binary.LittleEndian.AppendUint32(nil, 2)
	for _, e := range [][3]uint32{{1, 6, ^uint32(0)}, {2, 4, user}, {4, 0, ^uint32(0)}, {0x10, 4, ^uint32(0)}, {0x20, 0, ^uint32(0)}} {
		data = binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint32(data, e[0]|e[1]<<16), e[2])
	}
	return data
}

// attributes describes all that a replacement must keep.
func attributes(t *testing.T, path string) (kept [5]any) {
	var stat unix.Stat_t
	check(t, unix.Stat(path, &stat))
	kept[0], kept[1], kept[2] = stat.Uid, stat.Gid, stat.Mode
	for i, name := range []string{"user.origin", "system.posix_acl_access"} {
		value := make([]byte, 100)
		n, _ := unix.Getxattr(path, name, value)
		kept[3+i] = string(value[:max(n, 0)])
	}
	return kept
}

func TestAReplacedFileKeepsItsAttributes(t *testing.T) {
	dir := t.TempDir()
	rich, plain := filepath.Join(dir, "rich"), filepath.Join(dir, "plain")
	check(t, os.WriteFile(rich, nil, 0o600), os.WriteFile(plain, nil, 0o640), unix.Setxattr(rich, "user.origin", []byte("run 7"), 0))
	// A directory's default ACL must not open the replacement to somebody new.
	for path, name := range map[string]string{rich: "system.posix_acl_access", dir: "system.posix_acl_default"} {
		if err := unix.Setxattr(path, name, acl(uint32(len(path))), 0); err != unix.EOPNOTSUPP {
			check(t, err)
		}
	}
	if os.Geteuid() == 0 {
		check(t, os.Chown(rich, 1234, 5678))
	}
	for _, path := range []string{rich, plain} {
		before := attributes(t, path)
		if save(t, path, "new"); attributes(t, path) != before {
			t.Errorf("%s had %q, and has %q", path, before, attributes(t, path))
		}
	}
}

func TestAnOwnerThatCannotBeKeptIsRefused(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can make another user's file")
	}
	dir, err := os.MkdirTemp("", "pending")
	check(t, err)
	defer os.RemoveAll(dir)
	path := filepath.Join(dir, "theirs")
	check(t, os.WriteFile(path, []byte("old"), 0), os.Chmod(path, 0o666), os.Chmod(dir, 0o777))
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	unix.Setfsuid(65534)
	defer unix.Setfsuid(0)
	if _, err := Create(path, 0o666); !errors.Is(err, fs.ErrPermission) || !strings.Contains(err.Error(), "cannot keep its owner") {
		t.Error(err)
	}
}

func TestNamesMeanWhatTheyDoToOpen(t *testing.T) {
	t.Chdir(t.TempDir())
	check(t, os.MkdirAll("a/b", 0o755), os.Symlink("a/b", "deep"), os.Symlink("b/absent", "a/dangling"), os.Symlink("loop", "loop"))
	for name, want := range map[string]string{"bare": "bare", "deep/../up": "a/up", "a/dangling": "a/b/absent"} {
		save(t, name, name)
		if text, err := os.ReadFile(want); string(text) != name {
			t.Errorf("%s: %s reads %q, %v", name, want, text, err)
		}
	}
	for name, want := range map[string]error{"": unix.ENOENT, "a": fs.ErrInvalid, "a/": unix.EISDIR, "absent/x": unix.ENOENT, "loop": unix.ELOOP, "/dev/null": fs.ErrInvalid} {
		if _, err := Create(name, 0o666); !errors.Is(err, want) {
			t.Errorf("%q: %v, want %v", name, err, want)
		}
	}
}

func TestALinkThatAnotherUserPlantedIsNotFollowed(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can make another user's link")
	}
	t.Chdir(t.TempDir())
	check(t, os.Mkdir("public", 0), os.Chmod("public", fs.ModeSticky|0o777), os.Symlink("../victim", "public/out"))
	save(t, "public/out", "through our own link")
	check(t, os.Lchown("public/out", 1234, 1234))
	if _, err := Create("public/out", 0o666); !errors.Is(err, fs.ErrPermission) {
		t.Error(err)
	}
}

// /dev/stdout is such a name.
func TestADescriptorsNameIsNotTakenForAFiles(t *testing.T) {
	deleted, err := os.Create(filepath.Join(t.TempDir(), "deleted"))
	check(t, err, os.Remove(deleted.Name()))
	r, w, err := os.Pipe()
	check(t, err)
	for _, f := range []*os.File{deleted, r, w} {
		defer f.Close()
		if _, err := Create(fmt.Sprintf("/proc/self/fd/%d", f.Fd()), 0o666); !errors.Is(err, fs.ErrInvalid) {
			t.Errorf("%s: %v", f.Name(), err)
		}
	}
}

func TestAFileThatIsMadePrivateMeanwhileStaysSo(t *testing.T) {
	path := filepath.Join(t.TempDir(), "secret")
	check(t, os.WriteFile(path, nil, 0o644))
	f, err := Create(path, 0o666)
	check(t, err, os.Chmod(path, 0o600))
	before := attributes(t, path)
	if check(t, f.Publish(), f.Close()); attributes(t, path) != before {
		t.Errorf("it had %q, and has %q", before, attributes(t, path))
	}
}
