/* Sends COUNT 16-byte active messages between two of UCX's rc_mlx5 endpoints, stepped. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <uct/api/uct.h>

#include "mlx5_model.h"

#define MUST(call) assert((call) == UCS_OK)

static uint64_t received;

static ucs_status_t on_message(void *unused, void *data, size_t length, unsigned flags)
{
	uint64_t expected[2] = { received, ~received };

	assert(length == sizeof expected && !memcmp(data, expected, length));
	received++;
	return UCS_OK;
}

static uct_md_h open_domain(void)
{
	uct_component_h *components;
	uct_md_config_t *config;
	unsigned count;
	uct_md_h domain;

	MUST(uct_query_components(&components, &count));
	for (unsigned i = 0; i < count; i++) {
		uct_component_attr_t about = { .field_mask = UCT_COMPONENT_ATTR_FIELD_NAME };

		MUST(uct_component_query(components[i], &about));
		if (strcmp(about.name, "ib"))
			continue;
		MUST(uct_md_config_read(components[i], NULL, NULL, &config));
		MUST(uct_md_open(components[i], "mlx5_0", config, &domain));
		return domain;
	}
	abort();
}

int main(int argc, char **argv)
{
	uct_iface_params_t where = {
		.field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE,
		.open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
		.mode.device = { .tl_name = "rc_mlx5", .dev_name = "mlx5_0:1" },
	};
	uint64_t count = argc > 1 ? atoll(argv[1]) : 1000;
	char device_address[256], address[2][256];
	uct_md_h domain = open_domain();
	ucs_async_context_t *async;
	uct_iface_config_t *config;
	uct_worker_h worker;
	uct_iface_h iface;
	uct_ep_h ends[2];

	MUST(ucs_async_context_create(UCS_ASYNC_MODE_POLL, &async));
	MUST(uct_worker_create(async, UCS_THREAD_MODE_SINGLE, &worker));
	MUST(uct_md_iface_config_read(domain, "rc_mlx5", NULL, NULL, &config));
	MUST(uct_iface_open(domain, worker, &where, config, &iface));
	MUST(uct_iface_set_am_handler(iface, 0, on_message, NULL, 0));
	MUST(uct_iface_get_device_address(iface, (void *)device_address));
	uct_iface_progress_enable(iface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
	for (int i = 0; i < 2; i++) {
		uct_ep_params_t params = { .field_mask = UCT_EP_PARAM_FIELD_IFACE, .iface = iface };

		MUST(uct_ep_create(&params, &ends[i]));
		MUST(uct_ep_get_address(ends[i], (void *)address[i]));
	}
	for (int i = 0; i < 2; i++)
		MUST(uct_ep_connect_to_ep(ends[i], (void *)device_address, (void *)address[!i]));

	/* Waiting for each message means that no send is ever refused, so each call is one message. */
	for (uint64_t sent = 0; sent < count; sent++) {
		uint64_t payload = ~sent;

		MUST(uct_ep_am_short(ends[0], 0, sent, &payload, sizeof payload));
		while (mlx5_model_step() | uct_worker_progress(worker) || received <= sent)
			;
	}
	printf("%llu messages\n", (unsigned long long)received);
	return 0;
}
