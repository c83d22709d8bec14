# bash completion for peerlane. The tool prints the choices, or fails if a file's name is due.
_peerlane() {
	local cur prev words cword split offers
	_init_completion -s -n : || return
	if offers=$(peerlane __complete "${words[@]:1:cword}" 2>/dev/null); then
		# bash replaces only what follows an equals sign.
		COMPREPLY=($(cut -f1 <<<"$offers" | cut -d= -f2))
	else
		_filedir
	fi
} && complete -F _peerlane peerlane
