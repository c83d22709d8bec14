// Package wire defines what the two sides of the rig say to each other. Both are built from one
// checkout, so the messages, which travel as gobs, carry no version.
package wire

import "syscall"

// Places in the guest.
const (
	// JobFile holds the Job, in the initramfs.
	JobFile = "/job"
	// Layer is the initramfs directory whose files are laid over the host's.
	Layer = "/layer"
	// ControlSocket takes one Request per connection and answers with a Reply.
	ControlSocket = "/run/rig.sock"
	// DriveLinks, followed by a drive's serial number, is a link to its block device.
	DriveLinks = "/dev/disk/by-serial/"
	// MachineVariable is the environment variable that names the machine.
	MachineVariable = "PEERLANE_RIG"
)

// Serial numbers of the drives, and the mount points of those that hold a file system.
const (
	SerialExt4  = "ext4"
	SerialRAID0 = "raid0"
	SerialRAID1 = "raid1"
	SerialSpare = "spare" // followed by a number
	SerialSlow  = "slow"

	MountExt4 = "/mnt/nvme"
	MountRAID = "/mnt/raid"
)

// The network of the machines that have one. The addresses are those reserved for documentation.
const (
	Link          = "roce0"
	RDMADevice    = "rxe0"
	FirstAddress  = "192.0.2.1"
	SecondAddress = "192.0.2.2"
)

// Role says which guest of which kind of machine this is.
type Role int

// The roles.
const (
	Offline Role = iota // has no network
	Alone               // has Soft-RoCE on a dummy interface
	First               // of a pair: runs the job's command
	Second              // of a pair: runs what the first asks for
)

// Job tells the guest what to set up and run.
type Job struct {
	Args    []string
	Env     []string
	Dir     string
	Release string   // of the kernel
	Modules []string // files to load, in order
	Serials []string // drives to wait for
	Keep    []string // host directories that must stay visible under the guest's own mounts
	Role    Role
	Blank   bool // the drives hold nothing yet and our modules are not wanted
}

// Event is a message from the guest. One stream carries them all, so that the output is complete
// when the exit status arrives.
type Event struct {
	Stdout, Stderr []byte
	Request        *Request
	Exit           *Exit
}

// Exit is the guest's last word.
type Exit struct {
	Status int
	Fault  string // why the run failed whatever Status says
}

// Op selects what a Request does.
type Op int

// The operations of the control port.
const (
	ReadGPU Op = iota
	HashGPU
	StartTrace
	StopTrace
	StartCapture // records a pair's link
	StopCapture  // returns the pcap file as Data, and what the host's tshark reads in it as Fields
	PullCable    // takes the carrier from this guest's end of a pair's link
	PlugCable    // gives it back

	// These act on the Drive in a bay.
	Throttle     // limits it to BytesPerSecond, or lifts the limit
	Damage       // gives it a Defect, in place of any other
	Repair       // takes the defect away
	Unplug       // presses its slot's button, upon which the guest lets it go
	Plug         // puts it back
	WatchPower   // starts to tell its medium, which is up to date now, from its cache
	CutPower     // marks the moment after which nothing reaches the medium
	RestorePower // leaves it with what the medium held then, given the Forced writes

	// The second guest of a pair answers these itself.
	Start  // runs Args in Dir with Env, and returns a Process
	Next   // waits for the next Event of a Process; the last holds its Exit
	Signal // signals a Process and its children
	Check  // fails if the kernel has reported a fault
)

// Request asks the host to look at the machine from outside, or a pair's second guest to act.
type Request struct {
	Op      Op
	Other   bool // meant for the second guest
	Extents []Extent

	Drive          string // a serial number
	BytesPerSecond int
	Defect         Defect
	Forced         []Sectors

	Args, Env []string
	Dir       string
	Process   int
	Signal    syscall.Signal
}

// Reply answers a Request.
type Reply struct {
	Err  string
	Data []byte
	DMA  DMA

	Fields []byte

	Process int
	Event   Event
}

// Extent is a range of one GPU's memory.
type Extent struct {
	GPU            int // index of the ivshmem device, in PCI address order
	Offset, Length int64
}

// Defect makes one kind of command fail with a media error.
type Defect struct {
	Command string  // "read", "write" or "flush"
	Offsets []int64 // of the bad sectors on the drive, in bytes; all are bad if there are none
	After   int     // commands of the kind that succeed first, wherever they go
}

// Sectors is a range of a drive, in units of 512 bytes.
type Sectors struct{ Start, Count int64 }

// DMA sums the data that NVMe drives moved for read and write commands.
type DMA struct {
	ToGPU, FromGPU   int64 // bytes at addresses inside a GPU's BAR
	ToHost, FromHost int64 // bytes at any other address
	Reads, Writes    int   // commands
}

// SkipForMachine, followed by machine names, is the message of a test that belongs on those machines.
const SkipForMachine = "needs machine: "
