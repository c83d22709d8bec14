// traffic sends every kind of message that Soft-RoCE has, and says what it sent.
//
//	traffic IPV4 IPV6 PEER-IPV4 PEER-IPV6 [CARD]
//
// Each end prints its card. The responder is given the requester's, and then waits to be killed. The requester reads
// the responder's from standard input, plays a clean round, prints "clean", reads a line, and plays the lossy rounds.
#include <arpa/inet.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(ok) ((ok) ? (void)0 : (fprintf(stderr, "line %d: %s: %m\n", __LINE__, #ok), exit(1)))

// Each family has these queue pairs. STARVED is given no receives, and DENIED a wrong key.
enum { RC, UC, UD, STARVED, DENIED, KINDS };
enum { FAMILIES = 2, RECEIVES = 64, LOSSY_ROUNDS = 24, QKEY = 0x1234abcd, MEMORY = 16384 };
// The sequence wraps within the first messages.
enum { FIRST_PSN = 0xfffff0 };

static struct ibv_pd *pd;
static struct ibv_cq *sends;
static struct ibv_mr *mr;
static struct ibv_qp *qps[FAMILIES][KINDS];
static struct ibv_ah *ahs[FAMILIES];
static uint64_t memory[MEMORY / 8], peer_address;
static uint32_t peer_qps[FAMILIES][KINDS], peer_key;
static int outstanding;

static union ibv_gid gid_of(int family, const char *text)
{
	union ibv_gid gid = { .raw = { [10] = 0xff, [11] = 0xff } };
	CHECK(family ? inet_pton(AF_INET6, text, gid.raw) : inet_pton(AF_INET, text, gid.raw + 12));
	return gid;
}

// The kernel adds an address to the table a little after it is assigned.
static int await_gid(union ibv_gid want)
{
	for (int tries = 0;; tries++, usleep(50000)) {
		CHECK(tries < 2000);
		union ibv_gid gid;
		for (int i = 0; i < 16; i++)
			if (!ibv_query_gid(pd->context, 1, i, &gid) && !memcmp(&gid, &want, sizeof(gid)))
				return i;
	}
}

static void connect_qp(int family, int kind, struct ibv_ah_attr path)
{
	struct ibv_qp *qp = qps[family][kind];
	struct ibv_qp_attr a = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY, .ah_attr = path, .path_mtu = IBV_MTU_1024,
		.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
		.dest_qp_num = peer_qps[family][kind], .rq_psn = FIRST_PSN, .sq_psn = FIRST_PSN,
		.max_rd_atomic = 8, .max_dest_rd_atomic = 8, .min_rnr_timer = 1, .timeout = 17, .retry_cnt = 7, .rnr_retry = 1,
	};
	int connected = kind != UD, reliable = connected && kind != UC;
	CHECK(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | (connected ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY)));
	a.qp_state = IBV_QPS_RTR;
	CHECK(!ibv_modify_qp(qp, &a, IBV_QP_STATE | connected * (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
				     reliable * (IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)));
	a.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_SQ_PSN |
				     reliable * (IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC)));

	struct ibv_sge sge = { (uintptr_t)memory, MEMORY, mr->lkey };
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 }, *bad;
	for (int i = 0; kind != STARVED && i < RECEIVES; i++)
		CHECK(!ibv_post_recv(qp, &wr, &bad));
}

static void post(int family, int kind, enum ibv_wr_opcode opcode, uint32_t length)
{
	static const char *const names[] = {
		[IBV_WR_RDMA_WRITE] = "write", [IBV_WR_RDMA_WRITE_WITH_IMM] = "write", [IBV_WR_SEND] = "send", [IBV_WR_SEND_WITH_IMM] = "send",
		[IBV_WR_RDMA_READ] = "read", [IBV_WR_ATOMIC_CMP_AND_SWP] = "compare-swap", [IBV_WR_ATOMIC_FETCH_AND_ADD] = "fetch-add",
	};
	static const char *const outcomes[] = { "acknowledged", "sent", "sent", "unacknowledged", "refused" };
	struct ibv_sge sge = { (uintptr_t)memory, length, mr->lkey };
	struct ibv_send_wr *bad, wr = {
		.wr_id = kind, .sg_list = &sge, .num_sge = length > 0, .opcode = opcode, .imm_data = htonl(0xa1b2c300 + outstanding),
		.send_flags = IBV_SEND_SIGNALED | (opcode == IBV_WR_SEND_WITH_IMM ? IBV_SEND_SOLICITED : 0),
	};
	if (kind == UD) {
		wr.wr.ud = (typeof(wr.wr.ud)){ ahs[family], peer_qps[family][kind], QKEY };
	} else if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		wr.wr.atomic = (typeof(wr.wr.atomic)){ peer_address + MEMORY - 8, 0x0102030405060708, 0xf1f2f3f4f5f6f7f8, peer_key };
	} else {
		wr.wr.rdma = (typeof(wr.wr.rdma)){ peer_address, kind == DENIED ? ~peer_key : peer_key };
	}
	CHECK(!ibv_post_send(qps[family][kind], &wr, &bad));
	outstanding++;
	printf("message %u %s %u %s\n", peer_qps[family][kind], names[opcode], length, outcomes[kind]);
}

static void drain(void)
{
	while (outstanding > 0) {
		struct ibv_wc wc;
		if (ibv_poll_cq(sends, 1, &wc) != 1) {
			usleep(2000);
			continue;
		}
		outstanding--;
		if (wc.status != (wc.wr_id == STARVED ? IBV_WC_RNR_RETRY_EXC_ERR : wc.wr_id == DENIED ? IBV_WC_REM_ACCESS_ERR : IBV_WC_SUCCESS)) {
			fprintf(stderr, "queue pair %u: %s\n", wc.qp_num, ibv_wc_status_str(wc.status));
			exit(1);
		}
	}
}

static void clean_round(int family)
{
	static const uint32_t lengths[] = { 0, 41, 1024, 2500 };
	for (int i = 0; i < 4; i++) {
		for (int opcode = IBV_WR_RDMA_WRITE; opcode <= IBV_WR_SEND_WITH_IMM; opcode++) {
			post(family, RC, opcode, lengths[i]);
			post(family, UC, opcode, lengths[i]);
			if (opcode >= IBV_WR_SEND && lengths[i] <= 1024)
				post(family, UD, opcode, lengths[i]);
		}
		post(family, RC, IBV_WR_RDMA_READ, lengths[i]);
		drain();
	}
	post(family, RC, IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
	post(family, RC, IBV_WR_ATOMIC_CMP_AND_SWP, 8);
	drain();
	post(family, STARVED, IBV_WR_SEND, 100);
	drain();
	post(family, DENIED, IBV_WR_RDMA_WRITE, 100);
	drain();
}

static void lossy_round(int family)
{
	post(family, RC, IBV_WR_RDMA_WRITE, 6000);
	post(family, RC, IBV_WR_RDMA_READ, 3000);
	post(family, RC, IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
	post(family, RC, IBV_WR_SEND, 5001);
	post(family, RC, IBV_WR_RDMA_WRITE_WITH_IMM, 3000);
	drain();
}

int main(int argc, char **argv)
{
	CHECK(argc == 5 || argc == 6);
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context;
	struct ibv_cq *receives;
	CHECK(devices && devices[0] && (context = ibv_open_device(devices[0])) && (pd = ibv_alloc_pd(context)));
	CHECK((sends = ibv_create_cq(context, 256, NULL, NULL, 0)) && (receives = ibv_create_cq(context, 1024, NULL, NULL, 0)));
	memset(memory, 0x5a, MEMORY);
	CHECK(mr = ibv_reg_mr(pd, memory, MEMORY, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC));

	// The responder makes its queue pairs backwards, so that no pairing follows from their numbers.
	for (int n = 0; n < FAMILIES * KINDS; n++) {
		int i = argc == 6 ? FAMILIES * KINDS - 1 - n : n, kind = i % KINDS;
		struct ibv_qp_init_attr init = {
			.send_cq = sends, .recv_cq = receives, .cap = { 64, RECEIVES, 1, 1, 0 },
			.qp_type = kind == UC ? IBV_QPT_UC : kind == UD ? IBV_QPT_UD : IBV_QPT_RC,
		};
		CHECK(qps[i / KINDS][kind] = ibv_create_qp(pd, &init));
	}
	printf("%" PRIuPTR " %u", (uintptr_t)memory, mr->rkey);
	for (int i = 0; i < FAMILIES * KINDS; i++)
		printf(" %u", qps[i / KINDS][i % KINDS]->qp_num);
	puts("");
	fflush(stdout);

	char line[256], *card = argc == 6 ? argv[5] : fgets(line, sizeof(line), stdin);
	CHECK(card);
	peer_address = strtoull(card, &card, 10);
	peer_key = strtoul(card, &card, 10);
	for (int family = 0; family < FAMILIES; family++) {
		struct ibv_ah_attr path = { .is_global = 1, .port_num = 1, .grh = {
			.dgid = gid_of(family, argv[3 + family]), .sgid_index = await_gid(gid_of(family, argv[1 + family])),
			.hop_limit = 9, .traffic_class = 26 << 2 | 2,
		} };
		// The kernel gives up on the peer's Ethernet address before it would ask a second time.
		for (int tries = 0; !(ahs[family] = ibv_create_ah(pd, &path)); tries++)
			CHECK(errno == ETIMEDOUT && tries < 20);
		for (int kind = 0; kind < KINDS; kind++) {
			peer_qps[family][kind] = strtoul(card, &card, 10);
			connect_qp(family, kind, path);
		}
	}
	if (argc == 6) {
		puts("ready");
		fflush(stdout);
		return pause();
	}

	clean_round(0);
	clean_round(1);
	puts("clean");
	fflush(stdout);
	CHECK(fgets(line, sizeof(line), stdin));
	for (int round = 0; round < LOSSY_ROUNDS; round++)
		lossy_round(round % FAMILIES);
	return 0;
}
