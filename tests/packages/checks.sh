# What the scripts here share.
set -euo pipefail
export LC_ALL=C.UTF-8
unset MAKEFLAGS MAKELEVEL

fail() { echo "FAIL: $*" >&2 && exit 1; }
step() { printf '%4ds  %s\n' $SECONDS "$*"; }

# quietly COMMAND...: it must succeed. What it printed is in $output.
quietly() { output=$("$@" 2>&1) || fail "$* gave status $?:"$'\n'"$output"; }

# prints PATTERN COMMAND...: it must also print what matches the shell pattern, and no more.
prints() {
	quietly "${@:2}"
	[[ $output == $1 ]] || fail "${*:2} should print '$1', not:"$'\n'"$output"
}

# snapshot_repository DIRECTORY: makes a bare repository whose one commit is the working tree.
snapshot_repository() {
	local git=(env GIT_CONFIG_GLOBAL=/dev/null git -c user.name=test -c user.email=test@example.invalid)
	"${git[@]}" init -q --bare -b main "$1"
	"${git[@]}" --git-dir "$1" --work-tree . add -A
	"${git[@]}" --git-dir "$1" --work-tree . commit -qm snapshot
}
