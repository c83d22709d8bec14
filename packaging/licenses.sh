#!/bin/bash
# Prints the terms of peerlane, and of all that Go links into the tool and the core.
set -euo pipefail
shopt -s nullglob

cat <<'END'
peerlane is copyright its authors. The kernel module is under the GNU General Public
License, version 2, and the rest under the Apache License, version 2.0. Debian has both
texts: /usr/share/common-licenses/GPL-2 and /usr/share/common-licenses/Apache-2.0.

The tool and the library contain the following.
END
{
	echo "Go $(go env GOROOT)"
	go list -deps -f '{{with .Module}}{{if not .Main}}{{.Path}} {{.Dir}}{{end}}{{end}}' ./cli/peerlane ./cgo/core | sort -u
} | while read -r name dir; do
	for file in "$dir"/{LICEN[CS]E,UNLICENS[E],COPYIN[G],NOTIC[E]}*; do
		printf '\n==== %s\n\n' "$name"
		if grep -q 'TERMS AND CONDITIONS FOR USE, REPRODUCTION' "$file"; then echo "Under the Apache License, version 2.0."; else cat "$file"; fi
	done
done
