/*
 * Stands in for libibverbs, librdmacm and libmlx5, and passes the calls below to a hook. The
 * dynamic linker finds every other function in the real libraries, on which this one depends.
 *
 * Each of them takes at most six words, so one signature serves for all.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>

typedef uintptr_t word;

word (*shim_hook)(const char *name, void *real, word arguments[6]);

/* The version has to be in shim.map too. */
#define FORWARD(name, version)                                                  \
	__asm__(".symver forward_" #name "," #name "@@" version);               \
	word forward_##name(word a, word b, word c, word d, word e, word f)     \
	{                                                                       \
		word arguments[] = { a, b, c, d, e, f };                        \
		return shim_hook(#name, dlvsym(RTLD_NEXT, #name, version), arguments); \
	}

FORWARD(ibv_alloc_pd, "IBVERBS_1.1")
FORWARD(ibv_create_cq, "IBVERBS_1.1")
FORWARD(ibv_create_qp, "IBVERBS_1.1")
FORWARD(ibv_modify_qp, "IBVERBS_1.1")
FORWARD(ibv_open_device, "IBVERBS_1.1")
FORWARD(ibv_query_device, "IBVERBS_1.1")
FORWARD(ibv_reg_mr_iova2, "IBVERBS_1.8")
FORWARD(mlx5dv_create_qp, "MLX5_1.3")
FORWARD(rdma_connect, "RDMACM_1.0")
FORWARD(rdma_establish, "RDMACM_1.2")
FORWARD(rdma_get_cm_event, "RDMACM_1.0")
FORWARD(rdma_listen, "RDMACM_1.0")
FORWARD(rdma_migrate_id, "RDMACM_1.0")
