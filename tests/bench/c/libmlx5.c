/*
 * The baseline: what libmlx5 spends on a post, a receive and a poll, on the stepped model.
 *
 *     libmlx5 classic|extended shared|thread-domain OPERATIONS ROW...
 *
 * Requests are prepared once, only the last of a burst is signalled, and nothing is checked that
 * a careful program could leave out.
 */
#include <infiniband/verbs.h>
#include <string.h>

#include "meter.h"

#define BATCH 16
#define PAYLOAD 8
#define PAGE 4096

static int extended;
static struct ibv_qp *sender, *receiver;
static struct ibv_qp_ex *builder;
static struct ibv_cq_ex *sent, *arrived;
static struct ibv_mr *memory;
static struct ibv_sge entry, page;
static struct ibv_send_wr requests[BURST], chains[BURST], pages[BURST];
static struct ibv_recv_wr receives[BATCH];
static uint32_t immediates;

static inline void post_classic(struct ibv_send_wr *list, int batch)
{
	struct ibv_qp *qp = sender;
	struct ibv_send_wr *bad;

	for (int i = 0; i < BURST; i += batch)
		MUST(!ibv_post_send(qp, list + i, &bad));
}

static inline void post_extended(int batch)
{
	struct ibv_qp_ex *qp = builder;
	void *data = memory->addr;
	uint32_t key = memory->rkey;

	qp->wr_flags = 0;
	for (int i = 0; i < BURST; i += batch) {
		ibv_wr_start(qp);
		for (int j = i; j < i + batch; j++) {
			if (j == BURST - 1)
				qp->wr_flags = IBV_SEND_SIGNALED;
			ibv_wr_rdma_write_imm(qp, key, (uintptr_t)data + 64, j);
			ibv_wr_set_inline_data(qp, data, PAYLOAD);
		}
		MUST(!ibv_wr_complete(qp));
	}
}

static inline void receive(int batch)
{
	struct ibv_qp *qp = receiver;
	struct ibv_recv_wr *bad;

	for (int i = 0; i < BURST; i += batch)
		MUST(!ibv_post_recv(qp, receives + BATCH - batch, &bad));
}

static inline void poll_classic(int batch)
{
	struct ibv_cq *cq = ibv_cq_ex_to_cq(arrived);
	struct ibv_wc done[BATCH];
	uint32_t sum = 0;

	for (int i = 0; i < BURST; i += batch) {
		MUST(ibv_poll_cq(cq, batch, done) == batch);
		for (int j = 0; j < batch; j++) {
			MUST(done[j].status == IBV_WC_SUCCESS);
			sum += done[j].imm_data;
		}
	}
	immediates = sum;
}

static inline void poll_extended(int batch)
{
	struct ibv_poll_cq_attr plain = { 0 };
	struct ibv_cq_ex *cq = arrived;
	uint32_t sum = 0;

	for (int i = 0; i < BURST; i += batch) {
		for (int j = 0; j < batch; j++) {
			MUST(!(j ? ibv_next_poll(cq) : ibv_start_poll(cq, &plain)));
			MUST(cq->status == IBV_WC_SUCCESS);
			sum += ibv_wc_read_imm_data(cq);
		}
		ibv_end_poll(cq);
	}
	immediates = sum;
}

static void post_each(void) { extended ? post_extended(1) : post_classic(requests, 1); }
static void post_batches(void) { extended ? post_extended(BATCH) : post_classic(chains, BATCH); }
static void receive_each(void) { receive(1); }
static void receive_batches(void) { receive(BATCH); }
static void poll_each(void) { extended ? poll_extended(1) : poll_classic(1); }
static void poll_batches(void) { extended ? poll_extended(BATCH) : poll_classic(BATCH); }

/* One chain of plain WRITEs from registered memory. */
static void post_pages(void)
{
	struct ibv_qp_ex *qp = builder;
	uintptr_t data = page.addr;
	uint32_t local = memory->lkey, remote = memory->rkey;

	if (!extended)
		return post_classic(pages, BURST);
	qp->wr_flags = 0;
	ibv_wr_start(qp);
	for (int i = 0; i < BURST; i++) {
		if (i == BURST - 1)
			qp->wr_flags = IBV_SEND_SIGNALED;
		ibv_wr_rdma_write(qp, remote, data + PAGE);
		ibv_wr_set_sge(qp, local, data, PAGE);
	}
	MUST(!ibv_wr_complete(qp));
}

static void await_burst(void)
{
	struct ibv_wc done;

	MUST(ibv_poll_cq(ibv_cq_ex_to_cq(sent), 1, &done) == 1 && done.status == IBV_WC_SUCCESS);
}

static void page_round(void)
{
	measure(post_pages);
	settle();
	await_burst();
}

static work *const *steps;
static work *subject;

/* Carries one burst from end to end, and measures the step that is the subject. */
static void round_trip(void)
{
	for (int i = 0; i < 3; i++) {
		steps[i] == subject ? measure(subject) : steps[i]();
		settle();
	}
	MUST(immediates == BURST * (BURST - 1) / 2);
	await_burst();
}

static struct ibv_cq_ex *new_cq(struct ibv_context *context)
{
	struct ibv_cq_init_attr_ex shape = {
		.cqe = 4 * BURST - 1, .wc_flags = IBV_WC_EX_WITH_IMM,
		.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS, .flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
	};
	struct ibv_cq_ex *cq = ibv_create_cq_ex(context, &shape);

	MUST(cq);
	return cq;
}

static struct ibv_qp *new_qp(struct ibv_pd *domain, struct ibv_cq_ex *cq)
{
	struct ibv_qp_init_attr_ex shape = {
		.send_cq = ibv_cq_ex_to_cq(cq), .recv_cq = ibv_cq_ex_to_cq(cq), .qp_type = IBV_QPT_RC,
		.cap = { 2 * BURST, 2 * BURST, 1, 1, PAYLOAD }, .pd = domain,
		.comp_mask = IBV_QP_INIT_ATTR_PD | (extended ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
		.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_RDMA_WRITE,
	};
	struct ibv_qp *qp = ibv_create_qp_ex(domain->context, &shape);

	MUST(qp);
	return qp;
}

static void connect_to(struct ibv_qp *qp, struct ibv_qp *peer)
{
	struct ibv_port_attr port;

	MUST(!ibv_query_port(qp->context, 1, &port));
	struct ibv_qp_attr to = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
		.path_mtu = port.active_mtu, .dest_qp_num = peer->qp_num, .timeout = 14, .retry_cnt = 7,
		.ah_attr = { .dlid = port.lid, .port_num = 1 },
	};
	MUST(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	to.qp_state = IBV_QPS_RTR;
	MUST(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
				     IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	to.qp_state = IBV_QPS_RTS;
	MUST(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				     IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

static void set_up(int thread_domain)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);

	MUST(mlx5_model_step && devices && devices[0]);
	struct ibv_context *context = ibv_open_device(devices[0]);
	MUST(context);
	struct ibv_pd *domain = ibv_alloc_pd(context);
	MUST(domain);
	memory = ibv_reg_mr(domain, calloc(2, PAGE), 2 * PAGE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	MUST(memory);
	if (thread_domain) {
		struct ibv_td_init_attr plain = { 0 };
		struct ibv_parent_domain_init_attr parent = { .pd = domain, .td = ibv_alloc_td(context, &plain) };

		MUST(parent.td && (domain = ibv_alloc_parent_domain(context, &parent)));
	}
	sender = new_qp(domain, sent = new_cq(context));
	receiver = new_qp(domain, arrived = new_cq(context));
	connect_to(sender, receiver);
	connect_to(receiver, sender);
	builder = extended ? ibv_qp_to_qp_ex(sender) : NULL;
}

static void prepare_requests(void)
{
	entry = (struct ibv_sge){ (uintptr_t)memory->addr, PAYLOAD, memory->lkey };
	page = (struct ibv_sge){ entry.addr, PAGE, entry.lkey };
	for (int i = 0; i < BURST; i++) {
		chains[i] = requests[i] = (struct ibv_send_wr){
			.sg_list = &entry, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE_WITH_IMM, .imm_data = i,
			.send_flags = IBV_SEND_INLINE | (i == BURST - 1 ? IBV_SEND_SIGNALED : 0),
			.wr.rdma = { entry.addr + 64, memory->rkey },
		};
		chains[i].next = (i + 1) % BATCH ? chains + i + 1 : NULL;
		pages[i] = (struct ibv_send_wr){
			.sg_list = &page, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
			.send_flags = i == BURST - 1 ? IBV_SEND_SIGNALED : 0,
			.next = i == BURST - 1 ? NULL : pages + i + 1,
			.wr.rdma = { page.addr + PAGE, memory->rkey },
		};
	}
	/* An immediate needs no buffer, and a receive without one is the cheapest. */
	for (int i = 0; i + 1 < BATCH; i++)
		receives[i].next = receives + i + 1;
}

int main(int argc, char **argv)
{
	static work *const all[] = { receive_each, post_each, poll_each, receive_batches, post_batches, poll_batches };
	static const char *names[] = { "receive", "post", "poll", "receive-16", "post-16", "poll-16" };

	MUST(argc > 4);
	extended = !strcmp(argv[1], "extended");
	set_up(!strcmp(argv[2], "thread-domain"));
	prepare_requests();
	for (char **name = argv + 4; *name; name++) {
		int i = 0;

		if (!strcmp(*name, "page")) {
			row(*name, atol(argv[3]), page_round);
			continue;
		}
		while (strcmp(*name, names[i]))
			MUST(++i < 6);
		steps = all + i / 3 * 3;
		subject = all[i];
		row(*name, atol(argv[3]), round_trip);
	}
	return 0;
}
