/*
 * Stands in for libibverbs in another process, which cannot be given a hook, and plants the faults
 * that the variable QUIRK names. Faults in posting reach the verbs provider only.
 */
#define _GNU_SOURCE
#include <byteswap.h>
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The version has to be in shim.map too. */
#define REPLACE(name, version) __asm__(".symver forward_" #name "," #name "@@" version)
#define REAL(name, version) ((typeof(name) *)dlvsym(RTLD_NEXT, #name, version))

static int planted(const char *name)
{
	const char *quirk = getenv("QUIRK");
	return quirk && strstr(quirk, name);
}

/* Each device's own, by the kernel's index for it. */
static int (*real_post_send[256])(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);
#define REAL_POST_SEND(device) real_post_send[ibv_get_device_index(device) & 255]

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *list, struct ibv_send_wr **bad)
{
	for (struct ibv_send_wr *wr = list; wr; wr = wr->next) {
		unsigned int length = wr->num_sge ? wr->sg_list->length : 0;
		int write = wr->opcode == IBV_WR_RDMA_WRITE, read = wr->opcode == IBV_WR_RDMA_READ;

		if (planted("swapped-immediates") && wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
			wr->imm_data = bswap_32(wr->imm_data);
		if (planted("ignored-inline"))
			wr->send_flags &= ~IBV_SEND_INLINE;
		if (planted("short-reads") && read && length > 1)
			wr->sg_list->length--;
		if (planted("no-empty-requests") && (read || write) && !length) {
			*bad = wr;
			return EINVAL;
		}
	}
	return REAL_POST_SEND(qp->context->device)(qp, list, bad);
}

REPLACE(ibv_open_device, "IBVERBS_1.1");
struct ibv_context *forward_ibv_open_device(struct ibv_device *device)
{
	struct ibv_context *context = REAL(ibv_open_device, "IBVERBS_1.1")(device);

	if (context) {
		REAL_POST_SEND(device) = context->ops.post_send;
		context->ops.post_send = post_send;
	}
	/* As on EFA. */
	if (planted("no-reliable-connections"))
		device->transport_type = IBV_TRANSPORT_UNSPECIFIED;
	return context;
}

REPLACE(ibv_dereg_mr, "IBVERBS_1.1");
int forward_ibv_dereg_mr(struct ibv_mr *mr)
{
	return planted("lasting-keys") ? 0 : REAL(ibv_dereg_mr, "IBVERBS_1.1")(mr);
}

REPLACE(ibv_reg_mr_iova2, "IBVERBS_1.8");
struct ibv_mr *forward_ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t length,
					uint64_t iova, unsigned int access)
{
	if (planted("readable-means-writable") && access & IBV_ACCESS_REMOTE_READ)
		access |= IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_LOCAL_WRITE;
	while (planted("stuck-on-atomics") && access & IBV_ACCESS_REMOTE_ATOMIC)
		pause();
	return REAL(ibv_reg_mr_iova2, "IBVERBS_1.8")(pd, start, length, iova, access);
}
