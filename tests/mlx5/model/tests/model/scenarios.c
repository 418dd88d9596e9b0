/* Runs the scenario that its argument names. A failed assertion fails it. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "verbs_rig.h"

/* Sizes on both sides of BlueFlame's limit, in batches, round the rings many times. */
static void libmlx5_passes_every_check(void)
{
	static const enum ibv_wr_opcode opcodes[] = {
		IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM,
	};

	make_pair(0);
	for (int round = 0; round < 3000; round++) {
		uint32_t length = round % 301, batch = 1 + round % 7;

		memset(memory, round, length);
		for (int i = 0; i < batch; i++) {
			post_receive(b);
			post(a, opcodes[round % 3], length, (round + i) % 4 ? IBV_SEND_INLINE : 0);
		}
		for (int i = 0; i < 2 * batch; i++) {
			struct ibv_wc done = next_completion();

			assert(!done.status && (done.qp_num == a->qp_num || done.byte_len == length));
		}
		assert(!memcmp(memory, memory + 4096, length));
	}
	assert(mlx5_model_count(MLX5_MODEL_REQUESTS) == mlx5_model_count(MLX5_MODEL_RECEIVES));
}

#define REFUSED(name, mask, change)                                               \
	do {                                                                      \
		struct ibv_qp_attr to = towards(a->qp_num);                       \
		change;                                                           \
		assert(ibv_modify_qp(a, &to, mask) == EINVAL && violated(name)); \
	} while (0)

static void bad_attributes_are_refused(void)
{
	open_device(4096);
	a = new_qp(pd, cq, 0);
	REFUSED("MissingAttribute", TO_RTR & ~IBV_QP_RQ_PSN, );
	REFUSED("UnexpectedAttribute", TO_RTR | IBV_QP_SQ_PSN, );
	REFUSED("BadTransition", TO_RTS, to.qp_state = IBV_QPS_RTS);
	REFUSED("WrongMtu", TO_RTR, to.path_mtu++);
	REFUSED("WrongPort", TO_RTR, to.ah_attr.port_num = 0);
	REFUSED("AttributeOutOfRange", TO_RTR, to.max_dest_rd_atomic = 17);
	if (port.link_layer == IBV_LINK_LAYER_ETHERNET) {
		REFUSED("WrongGid", TO_RTR, to.ah_attr.is_global = 0);
		REFUSED("WrongGid", TO_RTR, to.ah_attr.grh.sgid_index = 4);
		REFUSED("WrongGid", TO_RTR, to.ah_attr.grh.sgid_index = 1);
	} else {
		REFUSED("WrongLid", TO_RTR, to.ah_attr.dlid = htobe16(port.lid));
	}
	connect_qp(a, a->qp_num);
	assert(!ibv_reg_mr(pd, memory, 8, IBV_ACCESS_REMOTE_WRITE) && violated("BadRegistration"));
	assert(ibv_destroy_cq(cq) == EBUSY && violated("StillInUse"));
	assert(ibv_dealloc_pd(pd) == EBUSY && violated("StillInUse"));
}

static void deregistration_takes_effect(void)
{
	struct ibv_async_event event;
	struct ibv_mr *window;
	uint32_t key;

	make_pair(0);
	window = ibv_reg_mr(pd, memory + 4096, 8, IBV_ACCESS_LOCAL_WRITE | REMOTE);
	assert(window);
	key = window->rkey;
	post_to(a, IBV_WR_RDMA_WRITE, 0, 8, 0, (uintptr_t)memory + 4096, key);
	assert(next_completion().status == IBV_WC_SUCCESS);
	assert(!ibv_dereg_mr(window));
	post_to(a, IBV_WR_RDMA_WRITE, 0, 8, 0, (uintptr_t)memory + 4096, key);
	assert(next_completion().status == IBV_WC_REM_ACCESS_ERR && violated("UnknownKey"));
	assert(!ibv_get_async_event(context, &event));
	assert(event.event_type == IBV_EVENT_QP_ACCESS_ERR && event.element.qp == b);
}

/* ibv_destroy_cq waits until the acknowledgements equal the kernel's count. */
static void events_are_counted_when_read(void)
{
	struct ibv_cq *fired;
	void *unused;

	make_pair(0);
	for (int round = 0; round < 6; round++) {
		assert(!ibv_req_notify_cq(cq, 0));
		post(a, IBV_WR_RDMA_WRITE, 8, 0);
		next_completion();
		if (round < 5)
			assert(!ibv_get_cq_event(channel, &fired, &unused) && fired == cq);
	}
	assert(mlx5_model_count(MLX5_MODEL_EVENTS) == 6);
	ibv_ack_cq_events(cq, 5);
	assert(!ibv_destroy_qp(a) && !ibv_destroy_qp(b) && !ibv_destroy_cq(cq));
	fcntl(channel->fd, F_SETFL, O_NONBLOCK);
	assert(ibv_get_cq_event(channel, &fired, &unused) && errno == EAGAIN);
}

static void errors_and_completions_can_be_made_up(void)
{
	struct mlx5_cqe64 cqe = { .byte_cnt = htobe32(77), .op_own = MLX5_CQE_RESP_SEND << 4 };
	uint8_t ring[8], registers[0x400];
	uint32_t numbers[3];

	make_pair(0);
	assert(!mlx5_model_describe_qp(b->qp_num, numbers));
	cqe.srqn_uidx = htobe32(numbers[0]);
	post_receive(b);
	assert(!mlx5_model_push_cqe(numbers[2], (uint8_t *)&cqe) && next_completion().byte_len == 77);

	assert(!mlx5_model_inject_error(a->qp_num, MLX5_MODEL_SEND, MLX5_CQE_SYNDROME_BAD_RESP_ERR));
	post(a, IBV_WR_RDMA_WRITE, 8, 0);
	assert(mlx5_model_peek(MLX5_MODEL_SEND_RING, a->qp_num, ring, sizeof ring) >= 32 * 64);
	assert(mlx5_model_peek(MLX5_MODEL_DOORBELLS, a->qp_num, registers, 0x400) == 0x400);
	assert(ring[3] == MLX5_OPCODE_RDMA_WRITE && memmem(registers, 0x400, ring, sizeof ring));
	post(a, IBV_WR_RDMA_WRITE, 8, 0);
	assert(next_completion().status == IBV_WC_BAD_RESP_ERR);
	assert(next_completion().status == IBV_WC_WR_FLUSH_ERR);
}

/* A scattered payload reaches its buffer only when libmlx5 polls. */
static void scatter_to_cqe_follows_the_flags(void)
{
	for (int disabled = 0; disabled < 2; disabled++) {
		make_pair(disabled ? MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE : 0);
		memory[0] = 1, memory[4096] = 0;
		post_receive(b);
		post(a, IBV_WR_SEND, 1, 0);
		mlx5_model_step();
		assert(memory[4096] == disabled);
		assert(!next_completion().status && !next_completion().status && memory[4096] == 1);
	}
}

/* Of three pages libmlx5 keeps one, and each other has two registers. */
static void uar_pages_run_out(void)
{
	struct ibv_parent_domain_init_attr parent = {};
	struct ibv_td_init_attr none = {};

	open_device(8192);
	for (int i = 0; i < 4; i++) {
		parent.td = ibv_alloc_td(context, &none);
		assert(parent.td);
	}
	assert(!ibv_alloc_td(context, &none) && errno == ENOMEM);
	parent.pd = pd;
	a = new_qp(ibv_alloc_parent_domain(context, &parent), cq, 0);
	connect_qp(a, a->qp_num);
	post(a, IBV_WR_RDMA_WRITE, 8, IBV_SEND_INLINE);
	assert(!next_completion().status);
}

static void data_is_in_order(void)
{
	make_pair(0);
	assert(ibv_query_qp_data_in_order(a, IBV_WR_RDMA_WRITE, 0) == 1);
	memset(memory, 7, 100);
	post(a, IBV_WR_RDMA_WRITE, 100, 0);
	assert(!next_completion().status && !memcmp(memory, memory + 4096, 101));
}

static void data_is_in_no_order(void)
{
	make_pair(0);
	assert(ibv_query_qp_data_in_order(a, IBV_WR_RDMA_WRITE, 0) == 0);
}

/* More events at once than the channel's socket holds. */
static void a_thousand_queue_pairs_share_a_channel(void)
{
	struct ibv_wc done;
	void *unused;

	open_device(8192);
	for (int i = 0; i < 1000; i++) {
		a = new_qp(pd, new_cq(), 0);
		connect_qp(a, a->qp_num);
		assert(!ibv_req_notify_cq(a->send_cq, 0));
		post(a, IBV_WR_RDMA_WRITE, 8, 0);
	}
	for (int i = 0; i < 1000; i++) {
		mlx5_model_step();
		assert(!ibv_get_cq_event(channel, &cq, &unused));
		assert(ibv_poll_cq(cq, 1, &done) == 1 && !done.status);
	}
}

static void exchange(int link, void *data, size_t size)
{
	assert(write(link, data, size) == size && read(link, data, size) == size);
}

/* The parent has a device open when it forks, and the child opens its own. */
static void two_processes_exchange_32_mib_then_one_dies(void)
{
	struct { uint64_t address, qpn, rkey; } peer;
	int links[2], link;
	uint32_t *words;
	pid_t child;

	open_device(4096);
	assert(!socketpair(AF_UNIX, SOCK_STREAM, 0, links));
	child = fork();
	link = links[!child];
	close(links[!!child]);
	if (!child)
		assert(!ibv_alloc_pd(context) && errno == EACCES);
	open_device(2 * HALF);
	words = (uint32_t *)memory;
	for (uint32_t i = 0; i < HALF / 4; i++)
		words[i] = i ^ -!child;
	a = new_qp(pd, cq, 0);
	peer = (typeof(peer)){ (uintptr_t)memory, a->qp_num, mr->rkey };
	exchange(link, &peer, sizeof peer);
	connect_qp(a, peer.qpn);
	exchange(link, &(char){ 0 }, 1);

	/* Each pushes half of its data, and pulls the other half of its peer's. */
	post_to(a, IBV_WR_RDMA_WRITE, 0, HALF / 2, 0, peer.address + HALF, peer.rkey);
	post_to(a, IBV_WR_RDMA_READ, HALF + HALF / 2, HALF / 2, 0, peer.address + HALF / 2, peer.rkey);
	assert(!next_completion().status && !next_completion().status);
	exchange(link, &(char){ 0 }, 1);
	for (uint32_t i = 0; i < HALF / 4; i++)
		assert(words[HALF / 4 + i] == ~words[i]);

	/* The child stops, so that the parent's request is in flight when it dies. */
	if (!child)
		raise(SIGSTOP);
	assert(waitpid(child, &link, WUNTRACED) == child && WIFSTOPPED(link));
	post_to(a, IBV_WR_RDMA_WRITE, 0, 8, 0, peer.address, peer.rkey);
	mlx5_model_step();
	kill(child, SIGKILL);
	assert(next_completion().status == IBV_WC_RETRY_EXC_ERR);
}

/* Counts CPU time, which a loaded machine does not stretch, and still expects to be woken. */
static void an_idle_nic_sleeps(void)
{
	struct rusage before, after;
	void *unused;

	make_pair(0);
	assert(!ibv_req_notify_cq(cq, 0));
	getrusage(RUSAGE_SELF, &before);
	usleep(500000);
	getrusage(RUSAGE_SELF, &after);
#define MICROSECONDS(time) (time.tv_sec * 1000000 + time.tv_usec)
#define USED(usage) (MICROSECONDS(usage.ru_utime) + MICROSECONDS(usage.ru_stime))
	assert(USED(after) - USED(before) < 125000);
	post(a, IBV_WR_RDMA_WRITE, 8, 0);
	assert(!ibv_get_cq_event(channel, &cq, &unused));
}

/* The rest must fail the run. */

static void skips_the_doorbell(void)
{
	struct mlx5dv_qp direct = {};
	struct mlx5dv_obj object = { .qp.out = &direct };

	make_pair(0);
	object.qp.in = a;
	assert(!mlx5dv_init_obj(&object, MLX5DV_OBJ_QP));
	mlx5dv_set_ctrl_seg(direct.sq.buf, 0, MLX5_OPCODE_NOP, 0, a->qp_num, 0, 1, 0, 0);
	direct.dbrec[MLX5_SND_DBR] = htobe32(1);
	mlx5_model_step();
}

static void expects_a_violation_but_leaves_it(void)
{
	mlx5_model_expect_violations();
	skips_the_doorbell();
}

static void uses_a_wrong_key(void)
{
	make_pair(0);
	post_to(a, IBV_WR_RDMA_WRITE, 0, 8, 0, (uintptr_t)memory, 0);
	next_completion();
}

#define SCENARIO(name)                             \
	if (argc == 2 && !strcmp(argv[1], #name)) \
	return name(), 0

int main(int argc, char **argv)
{
	SCENARIO(libmlx5_passes_every_check);
	SCENARIO(bad_attributes_are_refused);
	SCENARIO(deregistration_takes_effect);
	SCENARIO(events_are_counted_when_read);
	SCENARIO(errors_and_completions_can_be_made_up);
	SCENARIO(scatter_to_cqe_follows_the_flags);
	SCENARIO(uar_pages_run_out);
	SCENARIO(data_is_in_order);
	SCENARIO(data_is_in_no_order);
	SCENARIO(a_thousand_queue_pairs_share_a_channel);
	SCENARIO(two_processes_exchange_32_mib_then_one_dies);
	SCENARIO(an_idle_nic_sleeps);
	SCENARIO(skips_the_doorbell);
	SCENARIO(expects_a_violation_but_leaves_it);
	SCENARIO(uses_a_wrong_key);
	return 2;
}
