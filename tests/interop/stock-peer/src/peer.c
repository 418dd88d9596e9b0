/*
 * One end of a connection, on nothing but stock libibverbs and librdmacm.
 *
 *     peer listen ADDRESS 0       prints its port, then accepts
 *     peer connect ADDRESS PORT
 *
 * The ends swap the places of their buffers. Then they take turns, the connecting one first, to
 * WRITE and SEND a pattern of each size in `sizes`. Off iWARP, they go on to WRITE with each of
 * `immediates`. Last, each of `sizes` is gathered from four spans, for a WRITE and for a SEND, which
 * off iWARP both carry an immediate. This program prints what it received, and leaves once its input
 * ends.
 */

#include <endian.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define REQUIRE(condition) \
	do { \
		if (!(condition)) { \
			fprintf(stderr, "peer.c:%d: not %s (errno: %m)\n", __LINE__, #condition); \
			exit(1); \
		} \
	} while (0)

enum { AREA = 1 << 17, INLINE = 80, PLACE = 12, SPANS = 4 };

static const uint32_t sizes[] = { 0, 1, 33, INLINE, INLINE + 1, 4095, 4096, 100003 };
static const uint8_t immediates[][4] = { { 0x01, 0x02, 0x03, 0x04 }, { 0x89, 0xab, 0xcd, 0xef } };

static struct {
	uint8_t target[AREA], inbox[AREA], outbox[AREA];
} memory;
static struct rdma_cm_id *id;
static struct ibv_mr *region;
static uint64_t remote_addr;
static uint32_t remote_key;

/* The salt differs by direction and operation, so that no stale or looped bytes can pass. */
enum salt { THEIR_WRITE, THEIR_SEND, OUR_WRITE, OUR_SEND };

static uint8_t pattern(uint32_t at, uint32_t len, enum salt salt)
{
	return (at + len + 50 * salt) % 251;
}

static void fill(uint32_t len, enum salt salt)
{
	for (uint32_t at = 0; at < len; at++)
		memory.outbox[at] = pattern(at, len, salt);
}

static void check(const uint8_t *bytes, uint32_t len, enum salt salt)
{
	for (uint32_t at = 0; at < len; at++)
		REQUIRE(bytes[at] == pattern(at, len, salt));
}

static bool poll_once(struct ibv_cq *cq, struct ibv_wc *wc)
{
	int found = ibv_poll_cq(cq, 1, wc);

	REQUIRE(found == 0 || (found == 1 && wc->status == IBV_WC_SUCCESS));
	return found;
}

static struct ibv_wc await(struct ibv_cq *cq)
{
	struct ibv_wc wc;

	while (!poll_once(cq, &wc))
		usleep(500);
	return wc;
}

static void post_receive(void)
{
	struct ibv_sge sge = { (uintptr_t)memory.inbox, AREA, region->lkey };
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 }, *bad;

	REQUIRE(ibv_post_recv(id->qp, &wr, &bad) == 0);
}

/* Transmits the start of the outbox, and waits until that has completed. */
static void transmit(enum ibv_wr_opcode opcode, uint32_t len, const uint8_t *immediate)
{
	struct ibv_sge sge = { (uintptr_t)memory.outbox, len, region->lkey };
	struct ibv_send_wr *bad, wr = {
		.sg_list = &sge,
		.num_sge = len > 0,
		.opcode = opcode,
		.send_flags = IBV_SEND_SIGNALED | (len && len <= INLINE ? IBV_SEND_INLINE : 0),
		.wr.rdma = { remote_addr, remote_key },
	};

	if (immediate)
		memcpy(&wr.imm_data, immediate, 4);
	REQUIRE(ibv_post_send(id->qp, &wr, &bad) == 0);
	await(id->send_cq);
}

/* Transmits a pattern from quarters that lie backwards in the outbox. */
static void transmit_list(enum ibv_wr_opcode opcode, uint32_t len, enum salt salt)
{
	struct ibv_sge list[SPANS];
	struct ibv_send_wr *bad, wr = {
		.sg_list = list,
		.opcode = opcode,
		.send_flags = IBV_SEND_SIGNALED,
		.wr.rdma = { remote_addr, remote_key },
	};

	for (uint32_t i = 0; i < SPANS; i++) {
		uint32_t start = len * i / SPANS, end = len * (i + 1) / SPANS;
		uint8_t *span = memory.outbox + len - end;

		for (uint32_t at = start; at < end; at++)
			span[at - start] = pattern(at, len, salt);
		if (start < end)
			list[wr.num_sge++] = (struct ibv_sge){ (uintptr_t)span, end - start, region->lkey };
	}
	memcpy(&wr.imm_data, immediates[salt == OUR_SEND], 4);
	REQUIRE(ibv_post_send(id->qp, &wr, &bad) == 0);
	await(id->send_cq);
}

static void open_connection(bool connecting, const char *address, const char *port)
{
	struct rdma_addrinfo *info, hints = {
		.ai_flags = RAI_NUMERICHOST | (connecting ? 0 : RAI_PASSIVE),
		.ai_port_space = RDMA_PS_TCP,
	};
	struct ibv_qp_init_attr attr = { .cap = { 4, 4, SPANS, 1, INLINE }, .qp_type = IBV_QPT_RC };
	struct rdma_conn_param param = { .retry_count = 6, .rnr_retry_count = 0 };

	REQUIRE(rdma_getaddrinfo(address, port, &hints, &info) == 0);
	REQUIRE(rdma_create_ep(&id, info, NULL, &attr) == 0);
	if (!connecting) {
		REQUIRE(rdma_listen(id, 1) == 0);
		printf("%u\n", be16toh(rdma_get_src_port(id)));
		fflush(stdout);
		REQUIRE(rdma_get_request(id, &id) == 0);
	}
	region = ibv_reg_mr(id->pd, &memory, sizeof(memory),
			    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	REQUIRE(region);
	/* One turn can bring a WRITE's immediate and a SEND. */
	post_receive();
	post_receive();
	/* On RoCE, librdmacm allows incoming WRITEs only along with READs. */
	param.responder_resources = param.initiator_depth = 1;
	REQUIRE((connecting ? rdma_connect : rdma_accept)(id, &param) == 0);
}

static void give_place(void)
{
	uint64_t addr = htobe64((uintptr_t)memory.target);
	uint32_t key = htobe32(region->rkey);

	memcpy(memory.outbox, &addr, 8);
	memcpy(memory.outbox + 8, &key, 4);
	transmit(IBV_WR_SEND, PLACE, NULL);
}

static void take_place(bool connecting)
{
	struct ibv_wc wc;

	while (!poll_once(id->recv_cq, &wc)) {
		usleep(20000);
		/* siw can leave the first message undelivered until more bytes follow. */
		if (connecting)
			transmit(IBV_WR_RDMA_WRITE, 0, NULL);
	}
	REQUIRE(wc.byte_len == PLACE);
	memcpy(&remote_addr, memory.inbox, 8);
	memcpy(&remote_key, memory.inbox + 8, 4);
	remote_addr = be64toh(remote_addr);
	remote_key = be32toh(remote_key);
	post_receive();
}

static void give_data(uint32_t len)
{
	fill(len, OUR_WRITE);
	transmit(IBV_WR_RDMA_WRITE, len, NULL);
	fill(len, OUR_SEND);
	transmit(IBV_WR_SEND, len, NULL);
}

static void take_data(uint32_t len)
{
	struct ibv_wc wc = await(id->recv_cq);

	REQUIRE(wc.opcode == IBV_WC_RECV && !(wc.wc_flags & IBV_WC_WITH_IMM));
	check(memory.target, len, THEIR_WRITE);
	check(memory.inbox, len, THEIR_SEND);
	printf("data %u\n", wc.byte_len);
	post_receive();
}

static void give_immediate(uint32_t len, const uint8_t *immediate)
{
	fill(len, OUR_WRITE);
	transmit(IBV_WR_RDMA_WRITE_WITH_IMM, len, immediate);
}

static void take_immediate(uint32_t len)
{
	struct ibv_wc wc = await(id->recv_cq);
	const uint8_t *raw = (const uint8_t *)&wc.imm_data;

	REQUIRE(wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM && (wc.wc_flags & IBV_WC_WITH_IMM));
	check(memory.target, len, THEIR_WRITE);
	printf("immediate %02x %02x %02x %02x\n", raw[0], raw[1], raw[2], raw[3]);
	post_receive();
}

static void give_lists(uint32_t len, bool iwarp)
{
	transmit_list(iwarp ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_WRITE_WITH_IMM, len, OUR_WRITE);
	transmit_list(iwarp ? IBV_WR_SEND : IBV_WR_SEND_WITH_IMM, len, OUR_SEND);
}

static void take_list(enum ibv_wc_opcode opcode, const char *name)
{
	struct ibv_wc wc = await(id->recv_cq);
	const uint8_t *raw = (const uint8_t *)&wc.imm_data;

	REQUIRE(wc.opcode == opcode);
	printf("%s %u", name, wc.byte_len);
	if (wc.wc_flags & IBV_WC_WITH_IMM)
		printf(" with %02x %02x %02x %02x", raw[0], raw[1], raw[2], raw[3]);
	printf("\n");
	post_receive();
}

static void take_lists(uint32_t len, bool iwarp)
{
	if (!iwarp)
		take_list(IBV_WC_RECV_RDMA_WITH_IMM, "gathered write");
	take_list(IBV_WC_RECV, "gathered send");
	check(memory.target, len, THEIR_WRITE);
	check(memory.inbox, len, THEIR_SEND);
}

int main(int argc, char **argv)
{
	REQUIRE(argc == 4);
	bool connecting = strcmp(argv[1], "connect") == 0;

	alarm(90);
	open_connection(connecting, argv[2], argv[3]);
	bool iwarp = id->verbs->device->transport_type == IBV_TRANSPORT_IWARP;

#define IN_TURN(give, take) (connecting ? (give, take) : (take, give))
	IN_TURN(give_place(), take_place(connecting));
	for (size_t i = 0; i < COUNT(sizes); i++)
		IN_TURN(give_data(sizes[i]), take_data(sizes[i]));
	for (size_t i = 0; !iwarp && i < COUNT(immediates); i++)
		IN_TURN(give_immediate(i * 5000, immediates[i]), take_immediate(i * 5000));
	for (size_t i = 0; i < COUNT(sizes); i++)
		IN_TURN(give_lists(sizes[i], iwarp), take_lists(sizes[i], iwarp));

	/* The other end may still be waiting for an acknowledgement. */
	while (getchar() != EOF)
		;
	return 0;
}
