package sys

import "testing"

func TestUringMatchesHeader(t *testing.T) {
	matchHeader(t, map[string]uintptr{
		"IORING_SETUP_SUBMIT_ALL":        UringSetupSubmitAll,
		"IORING_SETUP_COOP_TASKRUN":      UringSetupCoopTaskrun,
		"IORING_SETUP_TASKRUN_FLAG":      UringSetupTaskrunFlag,
		"IORING_FEAT_SINGLE_MMAP":        UringFeatSingleMmap,
		"IORING_FEAT_RW_CUR_POS":         UringFeatRWCurPos,
		"IORING_OFF_SQ_RING":             UringOffSQRing,
		"IORING_OFF_SQES":                UringOffSQEs,
		"IORING_ENTER_GETEVENTS":         UringEnterGetEvents,
		"IORING_SQ_TASKRUN":              UringSQTaskrun,
		"IORING_OP_READV":                UringOpReadv,
		"IORING_OP_WRITEV":               UringOpWritev,
		"IORING_OP_READ_FIXED":           UringOpReadFixed,
		"IORING_OP_WRITE_FIXED":          UringOpWriteFixed,
		"IORING_OP_POLL_ADD":             UringOpPollAdd,
		"IORING_OP_READ":                 UringOpRead,
		"IORING_OP_WRITE":                UringOpWrite,
		"IOSQE_ASYNC":                    UringSQEAsync,
		"IORING_REGISTER_BUFFERS2":       UringRegisterBuffers2,
		"IORING_REGISTER_BUFFERS_UPDATE": UringRegisterBuffersUpdate,
		"IORING_RSRC_REGISTER_SPARSE":    UringRegisterSparse,
	}, map[string]any{
		"io_sqring_offsets":      UringSQOffsets{},
		"io_cqring_offsets":      UringCQOffsets{},
		"io_uring_params":        UringParams{},
		"io_uring_sqe":           UringSQE{},
		"io_uring_cqe":           UringCQE{},
		"io_uring_rsrc_register": UringRsrcRegister{},
		"io_uring_rsrc_update2":  UringRsrcUpdate{},
	}, "-include", "linux/io_uring.h")
}
