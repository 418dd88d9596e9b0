/*
 * What UCX spends on flow-controlled active messages, on the stepped model.
 *
 *     ucx short|bcopy OPERATIONS SHAPE[:LENGTH]...
 *
 * Each shape does what its namesake in ../src does. `short` sends inline whatever fits. Send
 * completions and credits are mostly taken between bursts, where nothing is counted.
 */
#include <string.h>
#include <uct/api/uct.h>

#include "meter.h"

#define OK(call) MUST((call) == UCS_OK)
#define LONGEST 8192

enum { FIXED, COPIED };

static uct_worker_h worker;
static uct_iface_h iface;
static uct_ep_h ends[2], turn;
static uint64_t sent, received;

static struct message {
	char *bytes;
	size_t length;
} messages[BURST];
/*
 * Only the first byte is ever set. UCX leaves the signature byte of a request as it finds it, which
 * may be in an earlier inline payload, and the model refuses any but zero.
 */
static char outbox[LONGEST], inbox[LONGEST];
static enum { SHORT, TINY, BCOPY } method;

static ucs_status_t on_fixed(void *unused, void *data, size_t length, unsigned flags)
{
	uint64_t message[2];

	MUST(length == sizeof message);
	memcpy(message, data, sizeof message);
	MUST(message[0] == received++);
	return UCS_OK;
}

static ucs_status_t on_copied(void *unused, void *data, size_t length, unsigned flags)
{
	received += length;
	memcpy(inbox, data, length);
	return UCS_OK;
}

static size_t pack(void *to, void *argument)
{
	struct message *message = argument;

	memcpy(to, message->bytes, message->length);
	return message->length;
}

/* The method is chosen once for a burst, outside its loop. */
static inline __attribute__((always_inline)) void send_some(uct_ep_h end, int count)
{
	struct message *it = messages, *last = messages + count;

	sent += count * it->length;
	if (method == SHORT) {
		for (; it < last; it++)
			OK(uct_ep_am_short(end, COPIED, *(uint64_t *)it->bytes, it->bytes + 8, it->length - 8));
	} else if (method == TINY) {
		uct_iov_t part = { .count = 1 };

		for (; it < last; it++) {
			part.buffer = it->bytes;
			part.length = it->length;
			OK(uct_ep_am_short_iov(end, COPIED, &part, 1));
		}
	} else {
		for (; it < last; it++)
			MUST(uct_ep_am_bcopy(end, COPIED, pack, it, 0) >= 0);
	}
}

static void send_burst(void) { send_some(ends[0], BURST); }
static void send_one(void) { send_some(ends[0], 1); }

static void send_fixed(void)
{
	uint64_t payload = 0, first = sent;

	for (int i = 0; i < BURST; i++)
		OK(uct_ep_am_short(ends[0], FIXED, first + i, &payload, sizeof payload));
	sent += BURST;
}

static void receive_all(void)
{
	while (received < sent)
		MUST(uct_worker_progress(worker));
}

static void answer(void)
{
	receive_all();
	send_some(turn, 1);
}

static void on_wake(void)
{
	ucs_status_t status;

	do {
		while (uct_worker_progress(worker))
			;
	} while ((status = uct_iface_event_arm(iface, UCT_EVENT_RECV)) == UCS_ERR_BUSY);
	OK(status);
}

static void poll_nothing(void)
{
	for (int i = 0; i < BURST; i++)
		MUST(!uct_worker_progress(worker));
}

static void finish_round(void)
{
	while (mlx5_model_step() | uct_worker_progress(worker))
		;
	MUST(received == sent && !memcmp(inbox, outbox, messages->length));
	outbox[0]++;
}

static void exchange(work *send, work *receive)
{
	measure(send);
	settle();
	if (receive)
		measure(receive);
	finish_round();
}

static void fixed_send_round(void) { exchange(send_fixed, NULL); }
static void fixed_message_round(void) { exchange(send_fixed, receive_all); }
static void send_round(void) { exchange(send_burst, NULL); }
static void message_round(void) { exchange(send_burst, receive_all); }
static void idle_round(void) { measure(poll_nothing); }

static void wake_round(void)
{
	for (int i = 0; i < BURST; i++)
		exchange(send_one, on_wake);
}

static void ping_pong_round(void)
{
	send_one();
	for (int i = 0; i < BURST; i++) {
		settle();
		turn = ends[~i & 1];
		measure(answer);
	}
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

	OK(ucs_async_context_create(UCS_ASYNC_MODE_POLL, &async));
	OK(uct_worker_create(async, UCS_THREAD_MODE_SINGLE, &worker));
	OK(uct_md_iface_config_read(domain, "rc_mlx5", NULL, NULL, &config));
	OK(uct_iface_open(domain, worker, &where, config, &iface));
	OK(uct_iface_set_am_handler(iface, FIXED, on_fixed, NULL, 0));
	OK(uct_iface_set_am_handler(iface, COPIED, on_copied, NULL, 0));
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

static work *round_of(const char *name)
{
	static const struct {
		const char *shape;
		work *round;
	} shapes[] = {
		{ "fixed-send", fixed_send_round }, { "fixed-message", fixed_message_round },
		{ "send:", send_round }, { "message:", message_round }, { "idle", idle_round },
		{ "ping-pong:", ping_pong_round }, { "wake:", wake_round },
	};
	size_t i = 0;

	while (strncmp(name, shapes[i].shape, strlen(shapes[i].shape)))
		MUST(++i < sizeof shapes / sizeof *shapes);
	return shapes[i].round;
}

int main(int argc, char **argv)
{
	uct_iface_attr_t limits;

	MUST(argc > 3 && mlx5_model_step);
	set_up();
	OK(uct_iface_query(iface, &limits));
	for (char **name = argv + 3; *name; name++) {
		char *colon = strchr(*name, ':');
		size_t length = colon ? atol(colon + 1) : 0;

		MUST(length <= LONGEST);
		for (int i = 0; i < BURST; i++)
			messages[i] = (struct message){ outbox, length };
		if (!strcmp(argv[1], "bcopy") || length > limits.cap.am.max_short)
			method = BCOPY;
		else
			method = length < 8 ? TINY : SHORT;
		row(*name, atol(argv[2]), round_of(*name));
	}
	return 0;
}
