package cufile

import (
	"testing"

	"github.com/peerlane/peerlane/tests/standin"
)

func TestMain(m *testing.M) { standin.Main(m) }

func TestHostMemoryNeedsNoCUDA(t *testing.T) {
	out := Run(t, t.TempDir(), []string{"LD_LIBRARY_PATH="}, "fork_after_open", "host", "own")
	out.CheckRoutes(t, out.Expected(t))
	out.CheckLogged(t, `took the`, 0)
	out.CheckLogged(t, `a write of 4096 bytes at file offset 0 failed: the file is not open for that`, 1)
	out.CheckLogged(t, `met the end of the file`, 1)
	out.CheckLogged(t, `cuFileExportPCIeTopology is not supported`, 1)
	out.CheckLogged(t, `cuFileBufRegister: this process was forked`, 1)
}

func TestGPUMemoryIsStagedAndSaysSoOnce(t *testing.T) {
	out := Run(t, t.TempDir(), []string{"PEERLANE_ROUTE=staged"}, "consumers", "gpu")
	want := out.Expected(t)
	for _, r := range []*Routes{&want.Reads, &want.Writes} {
		*r = Routes{Staged: r.Direct + r.Relay + r.Staged, Host: r.Host}
	}
	out.CheckRoutes(t, want)
	out.CheckLogged(t, `took the staged route \(policy\): the policy is staged`, 1)
	out.CheckLogged(t, `reason policy: \d\d+ transfers`, 1)
	// A batch's entry, whose status NIXL would not read.
	out.CheckLogged(t, `a read of 5242880 bytes at file offset 0 failed: .*allocation`, 1)
}

func TestNoSummaryUnlessAsked(t *testing.T) {
	out := Run(t, t.TempDir(), []string{"PEERLANE_CUFILE_SUMMARY="}, "driver")
	out.CheckLogged(t, ``, 0)
}

func TestCancelEndsEveryEntry(t *testing.T) {
	Run(t, t.TempDir(), nil, "cancel").CheckLogged(t, `reads: .* in 2304 transfers; failed=0`, 1)
}

func TestTheLogNeverLandsInARegisteredFile(t *testing.T) {
	Run(t, t.TempDir(), nil, "closed_stderr").CheckLogged(t, `reads: .* failed=1`, 1)
}

func TestPolicyP2PRefusesAndSaysWhy(t *testing.T) {
	Run(t, t.TempDir(), []string{"PEERLANE_ROUTE=p2p"}, "refused_by_policy").CheckLogged(t, `failed: .*managed memory`, 1)
}

func TestCapturingStreamIsRefused(t *testing.T) {
	out := Run(t, t.TempDir(), nil, "capturing")
	out.CheckLogged(t, `cannot be captured`, 1)
	out.CheckLogged(t, `waits for its stream`, 0)
}

func TestNoCallSpoilsAnotherThreadsCapture(t *testing.T) {
	Run(t, t.TempDir(), shortWait, "beside_capture").CheckLogged(t, `waits for its stream: its size is 0`, 1)
}

var shortWait = []string{"PEERLANE_CUFILE_WRITE_WAIT=stream"}

func TestAVariableShortensAWritesWait(t *testing.T) {
	Run(t, t.TempDir(), shortWait, "short_write_wait")
}

func TestCompatibilityModeIsAPolicy(t *testing.T) {
	out := Run(t, t.TempDir(), nil, "compatibility_mode")
	out.CheckLogged(t, `failed: .*managed memory`, 4)
	out.CheckLogged(t, `took the staged route \(policy\)`, 1)
}

func TestStreamsThatShareAHardwareQueue(t *testing.T) {
	out := Run(t, t.TempDir(), []string{"STANDIN_ONE_QUEUE=1"}, "stream_order", "stream_chain", "stream_refusals")
	out.CheckLogged(t, `waits for its stream: its size is 0`, 1)
}

func TestACallThatCannotBeQueuedWaitsAndSaysSo(t *testing.T) {
	for _, knob := range []string{"STANDIN_NO_HOST_PINS=1", "STANDIN_FAIL_COPY=1"} {
		Run(t, t.TempDir(), []string{knob}, "unqueued").CheckLogged(t, `could not be queued, and waits for its stream`, 1)
	}
}

func TestCallsReturnAtOnceInOddMemory(t *testing.T) {
	Run(t, t.TempDir(), []string{"STANDIN_ONE_QUEUE=1"}, "own_context")
	Run(t, t.TempDir(), nil, "growing_segment")
}

func TestGreenStreamsTakeTransfers(t *testing.T) { Run(t, t.TempDir(), nil, "green_stream") }

func TestABufferIDOfZeroIsNoIdentity(t *testing.T) {
	Run(t, t.TempDir(), []string{"STANDIN_NO_BUFFER_ID=1"}, "no_identity")
}
