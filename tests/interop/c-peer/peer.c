/*
 * A peer for `immring pipe`, written from docs/wire.md on stock libibverbs and
 * librdmacm. It shares no code with immring.
 *
 *     peer listen|connect HOST PORT auto|send|poll INPUT OUTPUT
 *
 * It sends INPUT, writes what arrives to OUTPUT, and exits 0 after a clean
 * close. Its sizes differ from immring's defaults, so that they are negotiated.
 */
#include <endian.h>
#include <errno.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { RING = 16384, LARGEST = 5000, RECEIVES = 6, RECEIVE_BYTES = 256, SEND_DEPTH = 32 };
enum { IMM = 1, SEND = 2, POLL = 4, IN_ORDER = 8, READABLE = 32 };
enum { CONTROL = 1, RECORDS = 2 };
enum { FIN = 1, FIN_ACK = 2 };
enum { HELLO_BYTES = 44, CONTROL_BYTES = 12, HEADER = 8 };
/* The wr_id of every send request. That of a receive is its buffer's index. */
enum { SEND_ID = RECEIVES };

/* What the peer may write to: the ring, its overhang, the markers, and a READ's answer. */
static struct {
	uint8_t ring[2 * RING];
	uint8_t markers[RING / 8];
	uint8_t probe_sink;
} exposed;
static struct {
	uint8_t mirror[2 * RING];
	uint8_t receives[RECEIVES][RECEIVE_BYTES];
} private;

static struct rdma_cm_id *id;
static struct ibv_cq *cq;
static struct ibv_mr *exposed_mr, *private_mr;
static FILE *input, *output;
static bool iwarp, accepting, greeted, broken, readable;
static uint32_t offer, in_flight;

/* The terms. */
static uint32_t mode, size, largest, peer_receives, peer_key, peer_markers;
static uint64_t peer_ring;

static uint32_t credits, owed = 1;
static uint32_t room, write_at, records_sent, flags_sent;
static uint32_t freed, read_at, records_read, flags_seen;

#define require(condition, ...)                                  \
	do {                                                     \
		if (!(condition)) {                              \
			fprintf(stderr, "peer: " __VA_ARGS__);   \
			fputc('\n', stderr);                     \
			exit(1);                                 \
		}                                                \
	} while (0)
#define must(call) require(call, "%s: %s", #call, strerror(errno))

static uint32_t min(uint32_t a, uint32_t b) { return a < b ? a : b; }
static uint32_t record_size(uint32_t length) { return (length + 15) & ~7u; }
static uint8_t marker_value(uint32_t record) { return 1 + record / (size / 8) % 2; }
static bool closed(void) { return flags_seen == (FIN | FIN_ACK); }

static uint64_t get(const uint8_t *from, int bytes)
{
	uint64_t value = 0;
	while (bytes--)
		value = value << 8 | *from++;
	return value;
}

static void put(uint8_t *to, int bytes, uint64_t value)
{
	for (; bytes--; value >>= 8)
		to[bytes] = value;
}

static void post_receive(uint64_t index)
{
	struct ibv_sge sge = { (uintptr_t)private.receives[index], RECEIVE_BYTES, private_mr->lkey };
	struct ibv_recv_wr *bad, wr = { .wr_id = index, .sg_list = &sge, .num_sge = 1 };
	broken |= ibv_post_recv(id->qp, &wr, &bad) != 0;
}

/* Every request is signalled, so counting completions frees the send queue. */
static void post(enum ibv_wr_opcode opcode, unsigned flags, const void *from, uint32_t length,
		 uint32_t ring_offset, uint32_t immediate)
{
	const struct ibv_mr *mr = opcode == IBV_WR_RDMA_READ ? exposed_mr : private_mr;
	struct ibv_sge sge = { (uintptr_t)from, length, mr->lkey };
	struct ibv_send_wr *bad, wr = {
		.wr_id = SEND_ID, .sg_list = &sge, .num_sge = 1, .opcode = opcode,
		.send_flags = flags | IBV_SEND_SIGNALED, .imm_data = htobe32(immediate),
		.wr.rdma = { peer_ring + ring_offset, peer_key },
	};
	broken |= ibv_post_send(id->qp, &wr, &bad) != 0;
	in_flight++;
}

static void send_hello(void)
{
	uint8_t hello[HELLO_BYTES] = "immring\0\1\1";
	put(hello + 12, 4, offer);
	put(hello + 16, 8, (uintptr_t)exposed.ring);
	put(hello + 24, 4, exposed_mr->rkey);
	put(hello + 28, 4, RING);
	put(hello + 32, 4, LARGEST);
	put(hello + 36, 4, RECEIVES);
	put(hello + 40, 4, exposed.markers - exposed.ring);
	post(IBV_WR_SEND, IBV_SEND_INLINE, hello, sizeof hello, 0, 0);
}

static void on_hello(const uint8_t *hello, uint32_t length)
{
	require(length >= HELLO_BYTES && !memcmp(hello, "immring", 8), "not a HELLO");
	if (accepting)
		send_hello();
	require(hello[8] <= 1 && hello[9] >= 1, "no common version");
	require(hello[10] == 0, "not the message service");
	uint32_t peer_offer = get(hello + 12, 4), common = offer & peer_offer;
	readable = common & READABLE;
	mode = common & -common & (IMM | SEND | POLL);
	require(mode, "no common mode");
	require(mode != POLL || !(peer_offer & IN_ORDER), "the trailer form is not implemented");
	peer_ring = get(hello + 16, 8);
	peer_key = get(hello + 24, 4);
	room = size = min(RING, get(hello + 28, 4));
	largest = min(LARGEST, get(hello + 32, 4));
	peer_receives = get(hello + 36, 4);
	peer_markers = get(hello + 40, 4);
	credits = peer_receives - 1;
	greeted = true;
}

static bool may_notify(void) { return credits > 1 || (credits == 1 && owed > 0); }

static void send_control(uint32_t flags, uint32_t written)
{
	uint8_t control[CONTROL_BYTES] = { CONTROL, flags };
	put(control + 2, 2, owed);
	put(control + 4, 4, freed);
	put(control + 8, 4, written);
	post(IBV_WR_SEND, IBV_SEND_INLINE, control, sizeof control, 0, 0);
	credits--;
	owed = freed = 0;
	flags_sent |= flags;
}

/* Sends one record. Lengths vary, so that records cross the ring's end anywhere. */
static void send_record(uint32_t wanted)
{
	uint8_t *record = private.mirror + write_at;
	uint32_t length = fread(record + HEADER, 1, wanted, input), bytes = record_size(length);
	require(!ferror(input), "cannot read the input");
	put(record, 4, length);
	put(record + 4, 4, 1);
	if (mode == IMM) {
		uint32_t returned = min(owed, 127), units = min(freed / (size / 32), 31);
		post(IBV_WR_RDMA_WRITE_WITH_IMM, 0, record, bytes, write_at,
		     bytes / 8 << 12 | returned << 5 | units);
		credits--;
		owed -= returned;
		freed -= units * (size / 32);
	} else {
		uint8_t marker = marker_value(records_sent);
		post(IBV_WR_RDMA_WRITE, 0, record, bytes, write_at, 0);
		if (mode == SEND)
			send_control(0, bytes);
		else
			post(IBV_WR_RDMA_WRITE, IBV_SEND_INLINE, &marker, 1,
			     peer_markers + records_sent % (size / 8), 0);
	}
	records_sent++;
	room -= bytes;
	write_at = (write_at + bytes) % size;
}

static void send_what_is_due(void)
{
	while (!feof(input) && in_flight + 2 <= SEND_DEPTH && (mode == POLL || may_notify())) {
		uint32_t wanted = records_sent * 2654435761u % (largest + 1);
		if (record_size(wanted) > room)
			break;
		send_record(wanted);
	}
	/* Records are consumed as they arrive, so FIN can be acknowledged at once. */
	uint32_t flags = ((feof(input) ? FIN : 0) | (flags_seen & FIN ? FIN_ACK : 0)) & ~flags_sent;
	bool due = flags || owed >= RECEIVES / 2 || (freed >= size / 4 && !(flags_seen & FIN));
	if (due && may_notify() && in_flight < SEND_DEPTH)
		send_control(flags, 0);
}

/* Writes out the next record, which may take up to `limit` bytes. Returns its size. */
static uint32_t consume_record(uint32_t limit)
{
	const uint8_t *record = exposed.ring + read_at;
	uint32_t length = get(record, 4), bytes = record_size(length);
	require(!(flags_seen & FIN), "data after FIN");
	require(length <= largest && bytes <= limit && record[7] == 1, "a bad record");
	require(freed + bytes <= size, "the ring was overrun");
	must(fwrite(record + HEADER, 1, length, output) == length);
	records_read++;
	freed += bytes;
	read_at = (read_at + bytes) % size;
	return bytes;
}

static void consume_marked_records(void)
{
	const volatile uint8_t *markers = exposed.markers;
	while (mode == POLL && markers[records_read % (size / 8)] == marker_value(records_read)) {
		atomic_thread_fence(memory_order_acquire);
		consume_record(size);
	}
}

static void on_amounts(uint32_t written, uint32_t returned, uint32_t given_back)
{
	credits += returned;
	room += given_back;
	require(credits <= peer_receives, "credits that were never spent");
	require(room <= size && given_back % 8 == 0, "freed bytes that were never written");
	require(mode != POLL || !written, "an announcement in polled mode");
	while (written)
		written -= consume_record(written);
}

static void on_send(const uint8_t *message, uint32_t length)
{
	require(length >= CONTROL_BYTES, "a short SEND");
	uint32_t kind = message[0], flags = message[1], written = get(message + 8, 4);
	if (kind == RECORDS) {
		written = length - HEADER;
		memcpy(exposed.ring + read_at, message + HEADER, written);
	} else {
		require(kind == CONTROL && length == CONTROL_BYTES, "an unknown SEND");
	}
	on_amounts(written, get(message + 2, 2), get(message + 4, 4));
	require(!(flags & ~(FIN | FIN_ACK)) && !(flags & flags_seen), "an unknown or repeated flag");
	require(!(flags & FIN_ACK) || flags_sent & FIN, "FIN-ACK without FIN");
	consume_marked_records();
	flags_seen |= flags;
}

static void on_receive(const struct ibv_wc *wc)
{
	const uint8_t *message = private.receives[wc->wr_id];
	uint32_t immediate = be32toh(wc->imm_data);
	owed += greeted;
	if (!greeted) {
		on_hello(message, wc->byte_len);
	} else if (wc->opcode == IBV_WC_RECV_RDMA_WITH_IMM) {
		require(mode == IMM, "an immediate outside imm mode");
		on_amounts((immediate >> 12) * 8, immediate >> 5 & 127, (immediate & 31) * (size / 32));
	} else {
		on_send(message, wc->byte_len);
	}
	post_receive(wc->wr_id);
}

/* Takes every completion. Returns false once the connection has gone. */
static bool take_completions(void)
{
	/*
	 * A millisecond's nap stands in for completion events. After ESTABLISHED,
	 * any event means the end, but what came before it is still taken.
	 */
	bool gone = broken || poll(&(struct pollfd){ id->channel->fd, POLLIN, 0 }, 1, 1) > 0;
	struct ibv_wc wc;
	while (ibv_poll_cq(cq, 1, &wc) > 0) {
		if (wc.status != IBV_WC_SUCCESS) {
			require(closed() || wc.status == IBV_WC_WR_FLUSH_ERR, "%s",
				ibv_wc_status_str(wc.status));
			gone = true;
		} else if (wc.wr_id == SEND_ID) {
			in_flight--;
		} else {
			on_receive(&wc);
		}
	}
	return !gone;
}

static void connect_or_accept(const char *host, const char *port)
{
	struct rdma_addrinfo *address, hints = {
		.ai_flags = accepting ? RAI_PASSIVE : 0, .ai_port_space = RDMA_PS_TCP,
	};
	must(!rdma_getaddrinfo(host, port, &hints, &address));
	must(!rdma_create_ep(&id, address, NULL, NULL));
	if (accepting) {
		struct rdma_cm_id *listener = id;
		must(!rdma_listen(listener, 1));
		fprintf(stderr, "listening on %s:%u\n", host, be16toh(rdma_get_src_port(listener)));
		must(!rdma_get_request(listener, &id));
	}
	iwarp = id->verbs->device->transport_type == IBV_TRANSPORT_IWARP;
	if (iwarp)
		offer = (offer & ~IMM) | READABLE;

	struct ibv_pd *pd;
	must(pd = ibv_alloc_pd(id->verbs));
	must(cq = ibv_create_cq(id->verbs, SEND_DEPTH + RECEIVES, NULL, NULL, 0));
	must(private_mr = ibv_reg_mr(pd, &private, sizeof private, IBV_ACCESS_LOCAL_WRITE));
	must(exposed_mr = ibv_reg_mr(pd, &exposed, sizeof exposed,
				     IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
				     (iwarp ? IBV_ACCESS_REMOTE_READ : 0)));
	struct ibv_qp_init_attr attributes = {
		.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC,
		.cap = { SEND_DEPTH, RECEIVES, 1, 1, HELLO_BYTES },
	};
	must(!rdma_create_qp(id, pd, &attributes));
	for (int index = 0; index < RECEIVES; index++)
		post_receive(index);

	/* No RNR retries: a credit mistake at either end fails the run. */
	struct rdma_conn_param param = { .responder_resources = 1, .initiator_depth = 1, .retry_count = 7 };
	must(!(accepting ? rdma_accept(id, &param) : rdma_connect(id, &param)));
}

static void handshake(void)
{
	if (!accepting)
		send_hello();
	while (!greeted) {
		require(take_completions(), "disconnected before HELLO");
		if (!greeted && iwarp && !accepting && !in_flight)
			post(IBV_WR_RDMA_WRITE, 0, private.mirror, 0, 0, 0);
		poll(NULL, 0, 10);
	}
}

/* Waits until this end's FIN-ACK is known to have arrived, or can no longer matter. */
static void linger(void)
{
	bool confirmed = !iwarp;
	for (time_t end = time(NULL) + 10; time(NULL) < end && take_completions();) {
		if (in_flight)
			continue;
		if (confirmed)
			break;
		post(IBV_WR_RDMA_READ, 0, &exposed.probe_sink, readable, 0, 0);
		confirmed = true;
	}
}

int main(int argc, char **argv)
{
	require(argc == 7, "usage: peer listen|connect HOST PORT auto|send|poll INPUT OUTPUT");
	accepting = !strcmp(argv[1], "listen");
	offer = !strcmp(argv[4], "poll") ? POLL : !strcmp(argv[4], "send") ? SEND : IMM | SEND;
	must(input = fopen(argv[5], "rb"));
	must(output = fopen(argv[6], "wb"));
	/* Unbuffered, since FIN-ACK promises that everything has been consumed. */
	setbuf(output, NULL);

	connect_or_accept(argv[2], argv[3]);
	handshake();
	while (!(closed() && flags_sent & FIN_ACK)) {
		if (!take_completions()) {
			require(closed(), "disconnected before the close");
			break;
		}
		consume_marked_records();
		send_what_is_due();
	}
	linger();
	rdma_disconnect(id);
	fprintf(stderr, "mode %s\n", mode == IMM ? "imm" : mode == SEND ? "send" : "poll");
	return 0;
}
