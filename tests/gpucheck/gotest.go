package main

import (
	"cmp"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/peerlane/peerlane/diag/certify"
	"github.com/peerlane/peerlane/tests/rig/wire"
)

// tests runs the test binaries under a directory of the bundle. The end-to-end ones
// insist on the direct route, so they get only the directories that have it.
func (c *checker) tests(root string) {
	dirs := c.dirs
	if root == "tests/e2e" {
		dirs = c.direct
	}
	err := fs.WalkDir(os.DirFS(c.bundle), root, func(path string, file fs.DirEntry, err error) error {
		if err != nil || file.IsDir() || strings.Contains(path, "/testdata/") {
			return err
		}
		switch name := filepath.Dir(path); {
		case file.Name() == "not-run":
			reason, err := os.ReadFile(filepath.Join(c.bundle, path))
			c.add(certify.NotRun, name, strings.TrimSpace(string(reason)))
			return err
		case file.Name() == "apart":
			// Each of these gets a process, so that a hang or a spoilt context takes no other with it.
			list, err := os.ReadFile(filepath.Join(c.bundle, path))
			for _, test := range strings.Fields(string(list)) {
				c.test(name, name+" "+test, "^"+test+"$", dirs)
			}
			return cmp.Or(err, fs.SkipDir)
		case file.Name() != "test":
		case len(dirs) == 0:
			c.add(certify.NotRun, name, c.noDirect)
		default:
			c.test(name, name, "", dirs)
		}
		return nil
	})
	if err != nil {
		c.add(certify.Failed, root, err.Error())
	}
}

func (c *checker) test(dir, name, pattern string, parents []string) {
	var output string
	dirs, remove, err := scratch(parents...)
	defer remove()
	if err == nil {
		// The binary's own limit comes first, since it shows where each goroutine stands.
		output, err = c.run(step{name, dir, []string{"PEERLANE_TEST_DIRS=" + strings.Join(dirs, ":")}, []string{
			filepath.Join(c.bundle, dir, "test"), "-test.v", "-test.run=" + pattern, fmt.Sprint("-test.timeout=", c.allowance()*19/20),
		}})
	}
	c.addTests(name, output, err)
}

var (
	testStart   = regexp.MustCompile(`^=== (?:RUN|CONT|NAME) +(\S+)`)
	testMessage = regexp.MustCompile(`^ +\S+\.go:\d+: (.*)`)
	testEnd     = regexp.MustCompile(`^ *--- (PASS|FAIL|SKIP): (\S+)`)
)

// addTests reads the output of -test.v, since test2json is part of the Go toolchain.
func (l *ledger) addTests(name, output string, runErr error) {
	var current string
	var ended [][]string
	messages, parents := map[string]string{}, map[string]bool{}
	for line := range strings.Lines(output) {
		if m := testStart.FindStringSubmatch(line); m != nil {
			current = m[1]
			parents[filepath.Dir(current)] = true
		} else if m := testMessage.FindStringSubmatch(line); m != nil {
			messages[current] = m[1]
		} else if m := testEnd.FindStringSubmatch(line); m != nil {
			ended = append(ended, m)
		}
	}
	failed := false
	for _, m := range ended {
		test, message := strings.Fields(name)[0]+": "+m[2], messages[m[2]]
		switch {
		case m[1] == "FAIL":
			failed = true
			l.add(certify.Failed, test, "see the output of "+name)
		case m[1] == "PASS" && parents[m[2]]: // it "passes" even if all its subtests skip
		case m[1] == "PASS":
			l.add(certify.Passed, test, "")
		case message == "needs the virtual rig" || strings.HasPrefix(message, wire.SkipForMachine):
			l.add(rigOnly, test, message)
		default:
			l.add(certify.NotRun, test, message)
		}
	}
	if strings.Contains(output, "panic: test timed out") {
		l.add(certify.Failed, name, "cut off in "+current)
	} else if runErr != nil && !failed {
		l.addFailure(name, output, runErr)
	} else if len(ended) == 0 {
		l.add(certify.Failed, name, "no test ran")
	}
}
