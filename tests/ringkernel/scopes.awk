# Holds each kernel in a PTX file to the ring's memory model, which no run on a CPU can show.

function refuse(why) { print FILENAME ": " kernel ": " why; failed = 1 }

function finish() {
	if (kernel != "" && !(acquires && releases))
		refuse("it does not both acquire and release 64 bits at system scope")
	acquires = releases = 0
}

/\.entry / { finish(); kernel = $NF }
/ld\.acquire\.sys\.[bu]64/ { acquires++ }
/st\.release\.sys\.[bu]64/ { releases++ }
/(ld|st)\.(acquire|release|relaxed)\.(cta|cluster|gpu)/ { refuse("a scope that leaves out the host:" $0) }
/ld\.global(\.[a-z]+)?\.nc|ldu\./ { refuse("a load through the read-only cache:" $0) }

END {
	finish()
	if (kernel == "")
		refuse("no kernel")
	exit failed
}
