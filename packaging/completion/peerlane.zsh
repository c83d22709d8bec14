#compdef peerlane
# The tool prints the choices, or fails if a file's name is due.
local output
local -a offers
if output=$(peerlane __complete "${(@Q)words[2,CURRENT-1]}" "${(Q)PREFIX}" 2>/dev/null); then
	offers=(${${(f)output}/$'\t'/:})
	_describe peerlane offers
else
	compset -P 1 '-*='
	_files
fi
