/*
 * Sends stdin to `immring pipe --listen`, and prints whatever that sends back.
 *
 *     cc send.c $(pkg-config --cflags --libs immring-host) -o send
 *     ./send ADDR [SETTING VALUE]... < file
 */

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <immring_host.h>

enum { FOREVER = -1 };

static immring_host_status check(immring_host_status status) {
    if (status < 0) {
        fprintf(stderr, "send: %s\n", immring_host_error_text());
        exit(1);
    }
    return status;
}

static void fail(const char *what) {
    perror(what);
    exit(1);
}

/* The kernel reads straight into the channel's memory. */
static void send_input(immring_host_channel *channel) {
    immring_host_info info = {.size = sizeof info};
    check(immring_host_channel_info(channel, &info));
    /* Asking for no bytes would look like the end of the input. */
    size_t chunk = info.max_message > 0 ? info.max_message : 1;
    for (;;) {
        void *room;
        check(immring_host_reserve(channel, chunk, FOREVER, &room));
        ssize_t len = read(STDIN_FILENO, room, chunk);
        if (len < 0) fail("send: cannot read stdin");
        if (len == 0) break;
        check(immring_host_commit(channel, (size_t)len));
        check(immring_host_flush(channel, FOREVER));
    }
    check(immring_host_cancel(channel));
    check(immring_host_shutdown(channel, FOREVER));
}

static void print_answer(immring_host_channel *channel) {
    const void *data;
    size_t len;
    while (check(immring_host_receive(channel, FOREVER, &data, &len)) != IMMRING_HOST_END) {
        if (fwrite(data, 1, len, stdout) != len || fflush(stdout) != 0) {
            fail("send: cannot write stdout");
        }
    }
}

int main(int argc, char **argv) {
    if (argc < 2 || argc % 2 != 0) {
        fputs("usage: send ADDR [SETTING VALUE]...\n", stderr);
        return 2;
    }
    immring_host_config *config;
    check(immring_host_config_new(&config));
    /* Shared memory, RDMA or TCP: the first that reaches the listener. */
    if (!getenv("IMMRING_TRANSPORT")) check(immring_host_config_set(config, "transport", "auto"));
    for (int at = 2; at < argc; at += 2) {
        check(immring_host_config_set(config, argv[at], argv[at + 1]));
    }

    immring_host_channel *channel;
    check(immring_host_connect(argv[1], config, &channel));
    immring_host_config_free(config);
    send_input(channel);
    print_answer(channel);
    /* This succeeds only once the listener has written everything out. */
    check(immring_host_close(channel, FOREVER));
    immring_host_channel_free(channel);
    return 0;
}
