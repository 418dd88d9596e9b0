/*
 * What UCX spends on a flow-controlled 16-byte active message, on the stepped model.
 *
 *     ucx OPERATIONS
 */
#include <string.h>
#include <uct/api/uct.h>

#include "meter.h"

#define OK(call) MUST((call) == UCS_OK)

static uct_worker_h worker;
static uct_ep_h ends[2];
static uint64_t sent, received;

static ucs_status_t on_message(void *unused, void *data, size_t length, unsigned flags)
{
	uint64_t message[2];

	MUST(length == sizeof message);
	memcpy(message, data, sizeof message);
	MUST(message[0] == received++);
	return UCS_OK;
}

static void send_burst(void)
{
	uint64_t payload = 0, first = sent;

	for (int i = 0; i < BURST; i++)
		OK(uct_ep_am_short(ends[0], 0, first + i, &payload, sizeof payload));
	sent += BURST;
}

static void receive_burst(void)
{
	while (received < sent)
		MUST(uct_worker_progress(worker));
}

static void finish_round(void)
{
	while (mlx5_model_step() | uct_worker_progress(worker))
		;
	MUST(received == sent);
}

static void send_round(void)
{
	measure(send_burst);
	finish_round();
}

static void message_round(void)
{
	measure(send_burst);
	settle();
	measure(receive_burst);
	finish_round();
}

static uct_md_h open_domain(void)
{
	uct_component_h *components;
	uct_md_config_t *config;
	uct_md_h domain = NULL;
	unsigned count;

	OK(uct_query_components(&components, &count));
	for (unsigned i = 0; i < count && !domain; i++) {
		uct_component_attr_t about = { .field_mask = UCT_COMPONENT_ATTR_FIELD_NAME };

		OK(uct_component_query(components[i], &about));
		if (strcmp(about.name, "ib"))
			continue;
		OK(uct_md_config_read(components[i], NULL, NULL, &config));
		OK(uct_md_open(components[i], "mlx5_0", config, &domain));
	}
	MUST(domain);
	return domain;
}

static void set_up(void)
{
	uct_iface_params_t where = {
		.field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE,
		.open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
		.mode.device = { .tl_name = "rc_mlx5", .dev_name = "mlx5_0:1" },
	};
	char device_address[256], address[2][256];
	uct_md_h domain = open_domain();
	ucs_async_context_t *async;
	uct_iface_config_t *config;
	uct_iface_h iface;

	OK(ucs_async_context_create(UCS_ASYNC_MODE_POLL, &async));
	OK(uct_worker_create(async, UCS_THREAD_MODE_SINGLE, &worker));
	OK(uct_md_iface_config_read(domain, "rc_mlx5", NULL, NULL, &config));
	OK(uct_iface_open(domain, worker, &where, config, &iface));
	OK(uct_iface_set_am_handler(iface, 0, on_message, NULL, 0));
	OK(uct_iface_get_device_address(iface, (void *)device_address));
	uct_iface_progress_enable(iface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
	for (int i = 0; i < 2; i++) {
		uct_ep_params_t params = { .field_mask = UCT_EP_PARAM_FIELD_IFACE, .iface = iface };

		OK(uct_ep_create(&params, &ends[i]));
		OK(uct_ep_get_address(ends[i], (void *)address[i]));
	}
	for (int i = 0; i < 2; i++)
		OK(uct_ep_connect_to_ep(ends[i], (void *)device_address, (void *)address[!i]));
}

int main(int argc, char **argv)
{
	MUST(argc == 2 && mlx5_model_step);
	set_up();
	row("send", atol(argv[1]), send_round);
	row("message", atol(argv[1]), message_round);
	return 0;
}
