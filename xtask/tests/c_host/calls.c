/* Every call of immring_host.h, used well and badly: calls IP [SETTING VALUE]... */

#define _POSIX_C_SOURCE 200809L

#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <immring_host.h>

/* In milliseconds. It only bounds a failure. */
enum { PATIENCE = 60000 };
enum { RING = 4096, LONGEST = 1024, BLOCK = 1 << 16 };

#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define GIVES(status, call) CHECK((call) == IMMRING_HOST_##status)
#define OK(call) GIVES(OK, call)
#define SAYS(text) CHECK(strstr(immring_host_error_text(), text))

typedef struct {
    immring_host_channel *near, *far;
} pair;

static const char *ip;
static char **settings;

static void fail(int line, const char *condition) {
    fprintf(stderr, "calls.c:%d: %s\nlast error: %s\n", line, condition, immring_host_error_text());
    _exit(1);
}

static void sleep_on(int first, int second) {
    struct pollfd fds[] = {{first, POLLIN, 0}, {second, POLLIN, 0}};
    CHECK(poll(fds, 2, PATIENCE) > 0);
}

static immring_host_config *configure(void) {
    immring_host_config *config;
    OK(immring_host_config_new(&config));
    OK(immring_host_config_set(config, "ring-size", "4KiB"));
    OK(immring_host_config_set(config, "connect-timeout", "60"));
    for (char **setting = settings; *setting; setting += 2) {
        OK(immring_host_config_set(config, setting[0], setting[1]));
    }
    return config;
}

static immring_host_listener *listen_anywhere(const immring_host_config *config, const char **at) {
    char any_port[64];
    snprintf(any_port, sizeof any_port, strchr(ip, ':') ? "[%s]:0" : "%s:0", ip);
    immring_host_listener *listener;
    OK(immring_host_listen(any_port, config, &listener));
    OK(immring_host_listener_address(listener, at));
    return listener;
}

static immring_host_info info_of(immring_host_channel *channel) {
    immring_host_info info = {.size = sizeof info};
    OK(immring_host_channel_info(channel, &info));
    return info;
}

/* Both ends on one thread, as in an event loop. It frees `config`. */
static pair join(immring_host_config *config) {
    const char *address;
    immring_host_listener *listener = listen_anywhere(config, &address);
    immring_host_connecting *connecting;
    int dialling, listening;
    OK(immring_host_listener_fd(listener, &listening));
    char pasted[64];
    snprintf(pasted, sizeof pasted, "server (%s)%s", ip, strrchr(address, ':'));
    OK(immring_host_connecting_new(pasted, config, &connecting, &dialling));
    OK(immring_host_config_free(config));
    pair ends = {NULL, NULL};
    while (!ends.near || !ends.far) {
        sleep_on(ends.near ? -1 : dialling, ends.far ? -1 : listening);
        if (!ends.near) CHECK(immring_host_connecting_finish(connecting, &ends.near) >= 0);
        if (!ends.far) CHECK(immring_host_accept(listener, 0, &ends.far) >= 0);
    }
    CHECK(info_of(ends.near).fd == dialling);
    CHECK(strcmp(info_of(ends.near).peer_address, address) == 0);

    immring_host_channel *second = ends.near;
    GIVES(INVALID_CONFIG, immring_host_connecting_finish(connecting, &second));
    CHECK(!second);
    OK(immring_host_connecting_free(connecting));
    OK(immring_host_listener_free(listener));
    return ends;
}

static void part(pair ends) {
    OK(immring_host_channel_free(ends.near));
    OK(immring_host_channel_free(ends.far));
}

static void expect(immring_host_channel *channel, const char *text) {
    const void *data;
    size_t len;
    OK(immring_host_receive(channel, PATIENCE, &data, &len));
    CHECK(len == strlen(text) && memcmp(data, text, len) == 0);
}

static immring_host_region *region_on(immring_host_channel *channel, void *memory, uint32_t flags) {
    immring_host_domain *domain;
    immring_host_region *region;
    OK(immring_host_channel_domain(channel, &domain));
    OK(immring_host_region_new(domain, memory, BLOCK, flags, &region));
    OK(immring_host_domain_free(domain));
    return region;
}

static immring_host_transfer aim(uint32_t operation, const immring_host_grant *grant) {
    immring_host_transfer transfer = {.size = sizeof transfer, .operation = operation};
    OK(immring_host_grant_token(grant, &transfer.token, &transfer.token_len));
    return transfer;
}

static immring_host_outcome outcome_of(immring_host_channel *channel) {
    immring_host_outcome outcome = {.size = sizeof outcome};
    OK(immring_host_finish(channel, PATIENCE, &outcome));
    return outcome;
}

static void settings_are_checked(void) {
    static const char *const good_and_bad[][3] = {
        {"transport", "auto", "udp"},       {"allow-other-users", "true", "yes"},
        {"notify", "send", "shout"},        {"ring-size", "1M", "-1"},
        {"max-message", "100", ""},         {"wait", "spin", "yield"},
        {"spin", "0.001", "-1"},            {"receives", "16", "4294967296"},
        {"send-depth", "16", "x"},          {"signal-interval", "2", "1.5"},
        {"max-inline", "0", "x"},           {"max-handshakes", "1", "x"},
        {"transfer-window", "1MiB", "x"},   {"provider", "verbs", "efa"},
        {"bootstrap", "tcp", "udp"},        {"ib-port", "1", "256"},
        {"gid-index", "3", "x"},            {"mtu", "1024", "1500"},
        {"connect-timeout", "2.5", "nan"},  {"peer-timeout", "0", "inf"},
        {"retransmit-timeout", "0.1", "x"}, {"traffic-class", "106", "256"},
        {"service-level", "3", "0x"},       {"pkey", "0x8001", "0x10000"},
    };
    immring_host_config *config;
    OK(immring_host_config_new(&config));
    for (size_t at = 0; at < sizeof good_and_bad / sizeof *good_and_bad; at++) {
        const char *const *row = good_and_bad[at];
        OK(immring_host_config_set(config, row[0], row[1]));
        GIVES(INVALID_CONFIG, immring_host_config_set(config, row[0], row[2]));
        SAYS(row[0]);
    }
    GIVES(INVALID_CONFIG, immring_host_config_set(config, "colour", "red"));
    SAYS("no such setting");
    OK(immring_host_config_set(config, "device", "mlx5_0"));
    GIVES(BAD_ARGUMENT, immring_host_config_set(config, "device", "\xff"));
    OK(immring_host_config_free(config));

    config = configure();
    const char *address;
    immring_host_listener *listener = listen_anywhere(config, &address), *second;
    immring_host_channel *channel;
    immring_host_connecting *connecting;
    immring_host_domain *domain;
    int fd;
    GIVES(AGAIN, immring_host_accept(listener, 0, &channel));
    GIVES(TIMED_OUT, immring_host_accept(listener, 1, &channel));
    GIVES(INVALID_CONFIG, immring_host_connect("no port", NULL, &channel));
    GIVES(INVALID_CONFIG, immring_host_connecting_new("no port", config, &connecting, &fd));
    GIVES(INVALID_CONFIG, immring_host_domain_new("[::1]:65536", config, &domain));
    OK(immring_host_config_set(config, "ring-size", "1000"));
    GIVES(INVALID_CONFIG, immring_host_listen(address, config, &second));
    SAYS("power of two");
    CHECK(!channel && !connecting && !domain && !second);
    OK(immring_host_listener_free(listener));
    OK(immring_host_config_free(config));
}

static void null_pointers_are_refused(pair ends) {
#define REFUSED(call) (GIVES(BAD_ARGUMENT, call), SAYS("is null"))
    immring_host_config *config = configure();
    const char *address;
    immring_host_listener *listener = listen_anywhere(config, &address), *no_listener;
    immring_host_channel *channel = ends.near, *no_channel;
    immring_host_connecting *no_connecting;
    immring_host_domain *domain, *no_domain;
    char *memory = calloc(1, BLOCK);
    immring_host_region *region = region_on(channel, memory, 0), *no_region;
    immring_host_grant *grant, *no_grant;
    OK(immring_host_channel_domain(channel, &domain));
    OK(immring_host_grant_new(region, 0, 8, IMMRING_HOST_GRANT_READ, &grant));
    immring_host_info info = {.size = sizeof info};
    immring_host_outcome outcome = {.size = sizeof outcome};
    immring_host_transfer transfer = aim(IMMRING_HOST_READ, grant);
    const void *data;
    void *room;
    size_t len;
    uint32_t ready;
    int fd;

    REFUSED(immring_host_config_new(NULL));
    REFUSED(immring_host_config_set(NULL, "wait", "spin"));
    REFUSED(immring_host_config_set(config, NULL, "spin"));
    REFUSED(immring_host_config_set(config, "wait", NULL));
    REFUSED(immring_host_config_set_domain(NULL, domain));
    REFUSED(immring_host_config_set_domain(config, NULL));
    REFUSED(immring_host_config_free(NULL));
    REFUSED(immring_host_connect(NULL, config, &no_channel));
    REFUSED(immring_host_connect(address, config, NULL));
    REFUSED(immring_host_connecting_new(NULL, config, &no_connecting, &fd));
    REFUSED(immring_host_connecting_new(address, config, NULL, &fd));
    REFUSED(immring_host_connecting_new(address, config, &no_connecting, NULL));
    REFUSED(immring_host_connecting_finish(NULL, &no_channel));
    REFUSED(immring_host_connecting_free(NULL));
    REFUSED(immring_host_listen(NULL, config, &no_listener));
    REFUSED(immring_host_listen(address, config, NULL));
    REFUSED(immring_host_listener_address(NULL, &address));
    REFUSED(immring_host_listener_address(listener, NULL));
    REFUSED(immring_host_listener_fd(NULL, &fd));
    REFUSED(immring_host_listener_fd(listener, NULL));
    REFUSED(immring_host_accept(NULL, -1, &no_channel));
    REFUSED(immring_host_accept(listener, -1, NULL));
    REFUSED(immring_host_listener_free(NULL));
    REFUSED(immring_host_channel_info(NULL, &info));
    REFUSED(immring_host_channel_info(channel, NULL));
    REFUSED(immring_host_wait(NULL, IMMRING_HOST_READABLE, -1, &ready));
    REFUSED(immring_host_wait(channel, IMMRING_HOST_READABLE, -1, NULL));
    REFUSED(immring_host_arm(NULL, IMMRING_HOST_READABLE, &ready));
    REFUSED(immring_host_arm(channel, IMMRING_HOST_READABLE, NULL));
    REFUSED(immring_host_shutdown(NULL, -1));
    REFUSED(immring_host_close(NULL, -1));
    REFUSED(immring_host_abort(NULL));
    REFUSED(immring_host_channel_free(NULL));
    REFUSED(immring_host_send(NULL, "x", 1, -1));
    REFUSED(immring_host_send(channel, NULL, 1, -1));
    REFUSED(immring_host_reserve(NULL, 1, -1, &room));
    REFUSED(immring_host_reserve(channel, 1, -1, NULL));
    REFUSED(immring_host_commit(NULL, 0));
    REFUSED(immring_host_cancel(NULL));
    REFUSED(immring_host_flush(NULL, -1));
    REFUSED(immring_host_receive(NULL, -1, &data, &len));
    REFUSED(immring_host_receive(channel, -1, NULL, &len));
    REFUSED(immring_host_receive(channel, -1, &data, NULL));
    REFUSED(immring_host_release(NULL));
    REFUSED(immring_host_domain_new(NULL, config, &no_domain));
    REFUSED(immring_host_domain_new(ip, config, NULL));
    REFUSED(immring_host_channel_domain(NULL, &no_domain));
    REFUSED(immring_host_channel_domain(channel, NULL));
    REFUSED(immring_host_domain_free(NULL));
    REFUSED(immring_host_region_new(NULL, memory, 8, 0, &no_region));
    REFUSED(immring_host_region_new(domain, NULL, 8, 0, &no_region));
    REFUSED(immring_host_region_new(domain, memory, 8, 0, NULL));
    REFUSED(immring_host_region_free(NULL));
    REFUSED(immring_host_grant_new(NULL, 0, 8, IMMRING_HOST_GRANT_READ, &no_grant));
    REFUSED(immring_host_grant_new(region, 0, 8, IMMRING_HOST_GRANT_READ, NULL));
    REFUSED(immring_host_grant_token(NULL, &data, &len));
    REFUSED(immring_host_grant_token(grant, NULL, &len));
    REFUSED(immring_host_grant_token(grant, &data, NULL));
    REFUSED(immring_host_grant_free(NULL));
    REFUSED(immring_host_start(NULL, &transfer, -1));
    REFUSED(immring_host_start(channel, NULL, -1));
    REFUSED(immring_host_start(channel, &transfer, -1));
    SAYS("transfer->region");
    transfer.token = NULL;
    REFUSED(immring_host_start(channel, &transfer, -1));
    SAYS("transfer->token");
    transfer.message_len = 1;
    REFUSED(immring_host_start(channel, &transfer, -1));
    SAYS("transfer->message");
    REFUSED(immring_host_finish(NULL, -1, &outcome));
    REFUSED(immring_host_finish(channel, -1, NULL));
    CHECK(!immring_host_error_is_fatal());

    GIVES(BAD_ARGUMENT, immring_host_region_new(domain, memory, 8, 2, &no_region));
    GIVES(BAD_ARGUMENT, immring_host_region_new(domain, memory, SIZE_MAX, 0, &no_region));
    GIVES(REFUSED, immring_host_region_new(domain, memory, 0, 0, &no_region));
    OK(immring_host_grant_free(grant));
    OK(immring_host_region_free(region));
    OK(immring_host_domain_free(domain));
    OK(immring_host_listener_free(listener));
    OK(immring_host_config_free(config));
    free(memory);
}

/* Each struct is exactly as long as it says, so the sanitizer sees any access beyond it. */
static void other_sizes_are_refused(immring_host_channel *channel) {
    const size_t known[] = {
        sizeof(immring_host_info), sizeof(immring_host_transfer), sizeof(immring_host_outcome)};
    /* Programs have been compiled with these. */
    CHECK(known[0] == 64 && known[1] == 104 && known[2] == 32);
    for (int kind = 0; kind < 3; kind++) {
        const size_t sizes[] = {sizeof(size_t), known[kind] - 8, known[kind] + 8};
        for (int at = 0; at < 3; at++) {
            void *other = calloc(1, sizes[at]);
            memcpy(other, &sizes[at], sizeof(size_t));
            if (kind == 0) GIVES(BAD_SIZE, immring_host_channel_info(channel, other));
            if (kind == 1) GIVES(BAD_SIZE, immring_host_start(channel, other, 0));
            if (kind == 2) GIVES(BAD_SIZE, immring_host_finish(channel, 0, other));
            free(other);
        }
    }
}

static void messages_cross(pair ends) {
    static const char too_long[LONGEST + 1];
    immring_host_info info = info_of(ends.near);
    CHECK(info.ring_size == RING && info.max_message == LONGEST && *info.device);
    CHECK(strcmp(info.local_address, "") != 0);
    printf("%s\n", info.provider);

    const void *data;
    void *room, *second;
    size_t len;
    GIVES(AGAIN, immring_host_receive(ends.far, 0, &data, &len));
    GIVES(TIMED_OUT, immring_host_receive(ends.far, 1, &data, &len));
    GIVES(TOO_LARGE, immring_host_send(ends.near, too_long, sizeof too_long, -1));
    GIVES(BAD_ARGUMENT, immring_host_send(ends.near, too_long, SIZE_MAX, -1));
    GIVES(TOO_LARGE, immring_host_reserve(ends.near, SIZE_MAX, -1, &room));
    GIVES(NOT_RESERVED, immring_host_commit(ends.near, 0));
    GIVES(NOT_RESERVED, immring_host_cancel(ends.near));
    OK(immring_host_release(ends.far));

    OK(immring_host_send(ends.near, "one", 3, -1));
    OK(immring_host_send(ends.near, NULL, 0, PATIENCE));
    OK(immring_host_reserve(ends.near, 9, 0, &room));
    memcpy(room, "cancelled", 9);
    OK(immring_host_cancel(ends.near));
    OK(immring_host_reserve(ends.near, 8, -1, &room));
    memcpy(room, "two more", 8);
    GIVES(RESERVED, immring_host_reserve(ends.near, 1, -1, &second));
    GIVES(RESERVED, immring_host_send(ends.near, "x", 1, -1));
    GIVES(RESERVED, immring_host_shutdown(ends.near, -1));
    GIVES(RESERVED, immring_host_close(ends.near, -1));
    GIVES(TOO_LARGE, immring_host_commit(ends.near, 9));
    OK(immring_host_commit(ends.near, 3));
    OK(immring_host_flush(ends.near, PATIENCE));
    expect(ends.far, "one");
    expect(ends.far, "");
    expect(ends.far, "two");
    OK(immring_host_release(ends.far));
}

/* Ten rings' worth, on one thread. */
static void descriptors_wake_both_ends(pair ends) {
    enum { COUNT = 10 * RING / LONGEST };
    char message[LONGEST];
    uint32_t readable, writable;
    GIVES(AGAIN, immring_host_wait(ends.far, IMMRING_HOST_READABLE, 0, &readable));
    GIVES(TIMED_OUT, immring_host_wait(ends.far, IMMRING_HOST_READABLE, 1, &readable));
    GIVES(BAD_ARGUMENT, immring_host_wait(ends.far, 0, -1, &readable));
    GIVES(BAD_ARGUMENT, immring_host_arm(ends.far, 16, &readable));
    int near = info_of(ends.near).fd, far = info_of(ends.far).fd;
    OK(immring_host_arm(ends.far, IMMRING_HOST_READABLE, &readable));
    CHECK(readable == 0);

    int sent = 0, received = 0;
    for (; sent < RING / LONGEST - 1; sent++) {
        OK(immring_host_send(ends.near, memset(message, sent, LONGEST), LONGEST, PATIENCE));
    }
    GIVES(AGAIN, immring_host_send(ends.near, message, LONGEST, 0));
    GIVES(TIMED_OUT, immring_host_send(ends.near, message, LONGEST, 1));
    while (received < COUNT) {
        for (; sent < COUNT; sent++) {
            memset(message, sent, sizeof message);
            immring_host_status status = immring_host_send(ends.near, message, sizeof message, 0);
            if (status == IMMRING_HOST_AGAIN) break;
            OK(status);
        }
        OK(immring_host_arm(ends.near, sent < COUNT ? IMMRING_HOST_WRITABLE : 0, &writable));
        if (!readable && !writable) sleep_on(near, far);
        const void *data;
        size_t len;
        while (immring_host_receive(ends.far, 0, &data, &len) == IMMRING_HOST_OK) {
            memset(message, received++, sizeof message);
            CHECK(len == sizeof message && memcmp(data, message, len) == 0);
        }
        OK(immring_host_arm(ends.far, IMMRING_HOST_READABLE, &readable));
    }
}

static void transfers_move_memory(pair ends) {
    unsigned char *ours = malloc(BLOCK), *theirs = calloc(1, BLOCK);
    for (int at = 0; at < BLOCK; at++) ours[at] = (unsigned char)(at % 251);
    immring_host_region *source = region_on(ends.near, ours, 0);
    immring_host_region *target = region_on(ends.far, theirs, 0);
    immring_host_grant *grant;
    const uint32_t both = IMMRING_HOST_GRANT_READ | IMMRING_HOST_GRANT_WRITE;
    GIVES(BAD_ARGUMENT, immring_host_grant_new(target, 0, 8, 8, &grant));
    GIVES(REFUSED, immring_host_grant_new(target, 1, BLOCK, both, &grant));
    GIVES(REFUSED, immring_host_grant_new(target, SIZE_MAX, 2, both, &grant));
    OK(immring_host_grant_new(target, 64, BLOCK - 64, both, &grant));
    GIVES(BUSY, immring_host_region_free(target));

    immring_host_transfer write = aim(IMMRING_HOST_WRITE, grant), bad;
    write.region = source, write.region_offset = 100, write.len = 30000, write.grant_offset = 7;
    write.message = "written", write.message_len = 7, write.context = &write;
#define SPOILT(status, change) \
    (bad = write, bad.change, GIVES(status, immring_host_start(ends.near, &bad, 0)))
    SPOILT(BAD_ARGUMENT, operation = 0);
    SPOILT(REFUSED, token_len--);
    SPOILT(REFUSED, region_offset = SIZE_MAX);
    SPOILT(REFUSED, grant_offset = BLOCK);
    SPOILT(REFUSED, operation = IMMRING_HOST_FETCH_ADD);

    immring_host_transfer read = aim(IMMRING_HOST_READ, grant);
    read.region = source, read.region_offset = 40000, read.len = 20000, read.grant_offset = 7;
    read.context = &read;
    OK(immring_host_start(ends.near, &write, PATIENCE));
    GIVES(REFUSED, immring_host_start(ends.near, &write, 0));
    SAYS("in flight");
    GIVES(BUSY, immring_host_region_free(source));
    OK(immring_host_start(ends.near, &read, -1));
    uint32_t ready;
    OK(immring_host_wait(ends.near, IMMRING_HOST_FINISHED, PATIENCE, &ready));
    CHECK(ready == IMMRING_HOST_FINISHED);
    immring_host_outcome first = outcome_of(ends.near), second = outcome_of(ends.near);
    CHECK(first.status == IMMRING_HOST_OK && first.context == &write);
    CHECK(second.status == IMMRING_HOST_OK && second.context == &read);
    GIVES(END, immring_host_finish(ends.near, 0, &first));
    expect(ends.far, "written");
    CHECK(memcmp(theirs + 71, ours + 100, 30000) == 0 && !theirs[70] && !theirs[30071]);
    CHECK(memcmp(ours + 40000, ours + 100, 20000) == 0 && ours[60000] == 60000 % 251);
    OK(immring_host_grant_free(grant));

    immring_host_status granted =
        immring_host_grant_new(target, 0, 16, IMMRING_HOST_GRANT_ATOMIC, &grant);
    CHECK(granted == (info_of(ends.near).has_atomics ? IMMRING_HOST_OK : IMMRING_HOST_REFUSED));
    if (grant) {
        immring_host_transfer add = aim(IMMRING_HOST_FETCH_ADD, grant);
        immring_host_transfer swap = aim(IMMRING_HOST_COMPARE_SWAP, grant);
        add.operand = 5, swap.expected = 5, swap.operand = 9;
        OK(immring_host_start(ends.near, &add, -1));
        OK(immring_host_start(ends.near, &swap, -1));
        CHECK(outcome_of(ends.near).previous == 0 && outcome_of(ends.near).previous == 5);
        OK(immring_host_start(ends.near, &add, -1));
        CHECK(outcome_of(ends.near).previous == 9);
        OK(immring_host_grant_free(grant));
    }
    OK(immring_host_region_free(source));
    OK(immring_host_region_free(target));
    free(ours);
    free(theirs);
}

static void a_forked_child_can_only_free(pair ends) {
    void *room;
    OK(immring_host_send(ends.far, "held", 4, -1));
    expect(ends.near, "held");
    OK(immring_host_reserve(ends.near, 4, -1, &room));
    pid_t child = fork();
    if (child == 0) {
        GIVES(FORKED, immring_host_commit(ends.near, 1));
        GIVES(FORKED, immring_host_release(ends.near));
        GIVES(FORKED, immring_host_abort(ends.near));
        part(ends);
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    memcpy(room, "kept", 4);
    OK(immring_host_commit(ends.near, 4));
    OK(immring_host_flush(ends.near, -1));
    expect(ends.far, "kept");
}

static void closing_needs_every_message_read(pair ends) {
    const void *data;
    size_t len;
    uint32_t near, far;
    OK(immring_host_send(ends.near, "last", 4, -1));
    OK(immring_host_shutdown(ends.near, PATIENCE));
    GIVES(SHUTDOWN, immring_host_send(ends.near, "x", 1, -1));
    GIVES(AGAIN, immring_host_close(ends.near, 0));
    GIVES(TIMED_OUT, immring_host_close(ends.near, 1));
    GIVES(UNREAD, immring_host_close(ends.far, PATIENCE));
    CHECK(!immring_host_error_is_fatal());
    expect(ends.far, "last");
    GIVES(END, immring_host_receive(ends.far, PATIENCE, &data, &len));
    CHECK(immring_host_close(ends.far, 0) >= 0);
    for (;;) {
        OK(immring_host_arm(ends.near, IMMRING_HOST_CLOSED, &near));
        OK(immring_host_arm(ends.far, IMMRING_HOST_CLOSED, &far));
        if (near && far) break;
        sleep_on(near ? -1 : info_of(ends.near).fd, far ? -1 : info_of(ends.far).fd);
    }
    OK(immring_host_close(ends.near, 0));
    OK(immring_host_close(ends.far, 0));
    OK(immring_host_close(ends.far, -1));
    GIVES(SHUTDOWN, immring_host_send(ends.far, "x", 1, -1));
}

static void *greet(void *address) {
    CHECK(strcmp(immring_host_error_text(), "") == 0);
    immring_host_config *config = configure();
    immring_host_channel *channel;
    OK(immring_host_connect(address, config, &channel));
    OK(immring_host_send(channel, "hello", 5, -1));
    OK(immring_host_close(channel, PATIENCE));
    OK(immring_host_channel_free(channel));
    OK(immring_host_config_free(config));
    return NULL;
}

static void two_threads_wait_for_each_other(void) {
    immring_host_config *config = configure();
    const char *address;
    immring_host_listener *listener = listen_anywhere(config, &address);
    pthread_t client;
    CHECK(pthread_create(&client, NULL, greet, (void *)address) == 0);
    immring_host_channel *channel;
    OK(immring_host_accept(listener, PATIENCE, &channel));
    expect(channel, "hello");
    OK(immring_host_close(channel, PATIENCE));
    CHECK(pthread_join(client, NULL) == 0);
    OK(immring_host_channel_free(channel));
    OK(immring_host_listener_free(listener));
    OK(immring_host_config_free(config));
}

static void *abort_soon(void *channel) {
    poll(NULL, 0, 50);
    OK(immring_host_abort(channel));
    return NULL;
}

static void an_abort_ends_both_ends(pair ends) {
    const void *data;
    void *room;
    size_t len;
    pthread_t other;
    CHECK(pthread_create(&other, NULL, abort_soon, ends.near) == 0);
    GIVES(ABORTED, immring_host_receive(ends.near, PATIENCE, &data, &len));
    CHECK(immring_host_error_is_fatal() && pthread_join(other, NULL) == 0);
    GIVES(ABORTED, immring_host_reserve(ends.near, 1, -1, &room));
    GIVES(DISCONNECTED, immring_host_receive(ends.far, PATIENCE, &data, &len));
    SAYS("cannot receive");
    GIVES(DISCONNECTED, immring_host_close(ends.far, PATIENCE));
    part(ends);
}

static void regions_precede_their_channels_and_revoking_is_final(void) {
    immring_host_config *config = configure();
    immring_host_domain *domain;
    immring_host_region *source, *target;
    immring_host_grant *grant, *no_grant;
    char *ours = malloc(BLOCK), *theirs = calloc(1, BLOCK), token[64];
    memset(ours, 'x', BLOCK);
    OK(immring_host_domain_new(ip, config, &domain));
    OK(immring_host_config_set_domain(config, domain));
    OK(immring_host_region_new(domain, ours, BLOCK, IMMRING_HOST_READ_ONLY, &source));
    OK(immring_host_region_new(domain, theirs, BLOCK, 0, &target));
    OK(immring_host_domain_free(domain));
    GIVES(REFUSED, immring_host_grant_new(source, 0, 8, IMMRING_HOST_GRANT_WRITE, &no_grant));
    OK(immring_host_grant_new(target, 0, BLOCK, IMMRING_HOST_GRANT_WRITE, &grant));

    pair ends = join(config);
    immring_host_transfer write = aim(IMMRING_HOST_WRITE, grant);
    write.region = source, write.len = BLOCK, write.message = "";
    OK(immring_host_start(ends.near, &write, -1));
    OK(immring_host_start(ends.near, &write, -1));
    CHECK(outcome_of(ends.near).status == IMMRING_HOST_OK);
    CHECK(outcome_of(ends.near).status == IMMRING_HOST_OK);
    expect(ends.far, "");
    expect(ends.far, "");
    CHECK(memcmp(ours, theirs, BLOCK) == 0);

    CHECK(write.token_len <= sizeof token);
    write.token = memcpy(token, write.token, write.token_len), write.message = NULL;
    OK(immring_host_grant_free(grant));
    OK(immring_host_region_free(target));
    free(theirs);
    OK(immring_host_start(ends.near, &write, -1));
    uint32_t ready;
    OK(immring_host_wait(ends.near, IMMRING_HOST_FINISHED, PATIENCE, &ready));
    immring_host_outcome revoked = outcome_of(ends.near);
    /* A device may hang up before it has said why. */
    CHECK(revoked.status == IMMRING_HOST_ACCESS_DENIED || revoked.status == IMMRING_HOST_DISCONNECTED);
    CHECK(immring_host_error_is_fatal());
    part(ends);
    OK(immring_host_region_free(source));
    free(ours);
}

static void freeing_a_channel_ends_all_that_is_open(pair ends) {
    char *ours = calloc(1, BLOCK), *theirs = calloc(1, BLOCK);
    immring_host_region *sink = region_on(ends.near, ours, 0);
    immring_host_region *source = region_on(ends.far, theirs, 0);
    immring_host_grant *grant;
    void *room;
    OK(immring_host_grant_new(source, 0, BLOCK, IMMRING_HOST_GRANT_READ, &grant));
    immring_host_transfer read = aim(IMMRING_HOST_READ, grant);
    read.region = sink, read.len = BLOCK;
    OK(immring_host_send(ends.far, "held", 4, -1));
    expect(ends.near, "held");
    OK(immring_host_start(ends.near, &read, -1));
    OK(immring_host_reserve(ends.near, 1, -1, &room));
    part(ends);
    OK(immring_host_region_free(sink));
    OK(immring_host_grant_free(grant));
    OK(immring_host_region_free(source));
    free(ours);
    free(theirs);
}

int main(int argc, char **argv) {
    CHECK(argc >= 2 && argc % 2 == 0);
    ip = argv[1], settings = argv + 2;
    settings_are_checked();

    pair ends = join(configure());
    null_pointers_are_refused(ends);
    other_sizes_are_refused(ends.near);
    messages_cross(ends);
    descriptors_wake_both_ends(ends);
    transfers_move_memory(ends);
    a_forked_child_can_only_free(ends);
    closing_needs_every_message_read(ends);
    part(ends);

    two_threads_wait_for_each_other();
    an_abort_ends_both_ends(join(configure()));
    regions_precede_their_channels_and_revoking_is_final();
    freeing_a_channel_ends_all_that_is_open(join(configure()));
    return 0;
}
