/* The verbs objects that the scenarios share. */
#include <assert.h>
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <stdlib.h>
#include <string.h>

#include "mlx5_model.h"

#define HALF (32 << 20)
#define REMOTE (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
#define TO_RTR                                                                     \
	(IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | \
	 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
#define TO_RTS                                                                              \
	(IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | \
	 IBV_QP_MAX_QP_RD_ATOMIC)

static struct ibv_context *context;
static struct ibv_port_attr port;
static struct ibv_pd *pd;
static struct ibv_comp_channel *channel;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static uint8_t *memory;
static struct ibv_qp *a, *b;

static struct ibv_cq *new_cq(void)
{
	struct ibv_cq *made = ibv_create_cq(context, 63, NULL, channel, 0);

	assert(made);
	return made;
}

static void open_device(size_t memory_size)
{
	context = ibv_open_device(ibv_get_device_list(NULL)[0]);
	assert(context);
	assert(!ibv_query_port(context, 1, &port));
	pd = ibv_alloc_pd(context);
	assert(pd);
	channel = ibv_create_comp_channel(context);
	assert(channel);
	cq = new_cq();
	memory = calloc(1, memory_size);
	mr = ibv_reg_mr(pd, memory, memory_size, IBV_ACCESS_LOCAL_WRITE | REMOTE);
	assert(mr);
}

/* Returns a queue pair in INIT. */
static struct ibv_qp *new_qp(struct ibv_pd *domain, struct ibv_cq *completions, uint32_t flags)
{
	struct ibv_qp_init_attr_ex shape = {
		.send_cq = completions, .recv_cq = completions, .qp_type = IBV_QPT_RC,
		.cap = { 32, 32, 2, 2, 300 }, .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = domain,
	};
	struct mlx5dv_qp_init_attr direct = {
		.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS, .create_flags = flags,
	};
	struct ibv_qp_attr init = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = REMOTE };
	struct ibv_qp *qp = mlx5dv_create_qp(context, &shape, &direct);

	assert(qp);
	assert(!ibv_modify_qp(qp, &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	return qp;
}

static struct ibv_qp_attr towards(uint32_t peer)
{
	struct ibv_qp_attr to = {
		.qp_state = IBV_QPS_RTR, .path_mtu = port.active_mtu, .dest_qp_num = peer,
		.max_dest_rd_atomic = 1, .max_rd_atomic = 1, .min_rnr_timer = 1,
		.timeout = 10, .retry_cnt = 7, .ah_attr = { .dlid = port.lid, .port_num = 1 },
	};

	if (port.link_layer == IBV_LINK_LAYER_ETHERNET) {
		to.ah_attr.is_global = 1;
		to.ah_attr.grh.sgid_index = 3;
		assert(!ibv_query_gid(context, 1, 3, &to.ah_attr.grh.dgid));
	}
	return to;
}

static void connect_qp(struct ibv_qp *qp, uint32_t peer)
{
	struct ibv_qp_attr to = towards(peer);

	assert(!ibv_modify_qp(qp, &to, TO_RTR));
	to.qp_state = IBV_QPS_RTS;
	assert(!ibv_modify_qp(qp, &to, TO_RTS));
}

static void make_pair(uint32_t flags)
{
	if (!context)
		open_device(8192);
	a = new_qp(pd, cq, flags);
	b = new_qp(pd, cq, flags);
	connect_qp(a, b->qp_num);
	connect_qp(b, a->qp_num);
}

static void post_to(struct ibv_qp *qp, enum ibv_wr_opcode opcode, size_t offset, uint32_t length,
		    int flags, uint64_t address, uint32_t rkey)
{
	struct ibv_sge entry = { (uintptr_t)memory + offset, length, mr->lkey };
	struct ibv_send_wr *bad, request = {
		.sg_list = &entry, .num_sge = 1, .opcode = opcode,
		.send_flags = IBV_SEND_SIGNALED | flags, .wr.rdma = { address, rkey },
	};

	assert(!ibv_post_send(qp, &request, &bad));
}

/* The near end is the start of the memory, and the far end 4096 bytes on. */
static void post(struct ibv_qp *qp, enum ibv_wr_opcode opcode, uint32_t length, int flags)
{
	post_to(qp, opcode, 0, length, flags, (uintptr_t)memory + 4096, mr->rkey);
}

static void post_receive(struct ibv_qp *qp)
{
	struct ibv_sge entry = { (uintptr_t)memory + 4096, 4096, mr->lkey };
	struct ibv_recv_wr *bad, request = { .sg_list = &entry, .num_sge = 1 };

	assert(!ibv_post_recv(qp, &request, &bad));
}

static struct ibv_wc next_completion(void)
{
	struct ibv_wc done;
	int count;

	while (!(count = ibv_poll_cq(cq, 1, &done)))
		mlx5_model_step();
	assert(count == 1);
	return done;
}

static int violated(const char *expected)
{
	char name[64];

	return mlx5_model_take_violation(name) && !strcmp(name, expected);
}
