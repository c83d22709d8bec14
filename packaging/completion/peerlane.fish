# fish completion for peerlane. The tool prints the choices, or fails if a file's name is due.
function __peerlane_offers
    set -l words (commandline -opc)
    set -l word (commandline -ct)
    peerlane __complete $words[2..] "$word" 2>/dev/null
end

complete -c peerlane -n '__peerlane_offers >/dev/null' -f -a '(__peerlane_offers)'
