/*
 * Copies stdin to the peer and the peer's bytes to stdout, like `immring pipe`.
 *
 * Queues cannot cross processes, so this is a shared object. src/main.rs connects, loads it and
 * calls pipe_main.
 */
#include <errno.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <unistd.h>

#include "immring.h"

/* What one direction has come to in one turn. */
enum progress { IDLE, BLOCKED, BUSY, DONE, FAILED };

static enum progress failed(const char *action, immring_status status)
{
    fprintf(stderr, "pipe.c: cannot %s: %s\n", action, immring_explain(status));
    return FAILED;
}

/* Writes out all that has arrived, straight from the ring. */
static enum progress drain(immring_channel *channel)
{
    for (enum progress progress = IDLE;; progress = BUSY) {
        const void *message;
        size_t len;
        immring_status status = immring_receive(channel, &message, &len);

        if (status == IMMRING_AGAIN)
            return progress;
        if (status == IMMRING_END)
            return DONE;
        if (status != IMMRING_OK)
            return failed("receive", status);
        if (fwrite(message, 1, len, stdout) != len || fflush(stdout) != 0) {
            perror("pipe.c: cannot write to stdout");
            return FAILED;
        }
    }
}

/* Reads one message from stdin, straight into the ring. The next poll sends it. */
static enum progress feed(immring_channel *channel, size_t max_message)
{
    struct pollfd input = { .fd = STDIN_FILENO, .events = POLLIN };
    void *slot;

    if (poll(&input, 1, 0) < 1)
        return IDLE;
    /* A failed channel is left to drain(), which first writes out what was delivered. */
    if (immring_reserve(channel, max_message, &slot) != IMMRING_OK)
        return BLOCKED;
    ssize_t len = read(STDIN_FILENO, slot, max_message);
    if (len > 0) {
        immring_commit(channel, (size_t)len);
        return BUSY;
    }
    immring_cancel(channel);
    if (len == 0) {
        immring_shutdown(channel);
        return DONE;
    }
    if (errno == EINTR || errno == EAGAIN)
        return IDLE;
    perror("pipe.c: cannot read stdin");
    return FAILED;
}

/* Returns the exit status. `host` is the context of every callback, and `events` its descriptor. */
int pipe_main(const void *description, size_t len, void *host,
              int (*doorbell)(void *host, void *reg, uint64_t word),
              bool (*is_disconnected)(void *host), int (*arm)(void *host), int events,
              int (*take_events)(void *host))
{
    const immring_platform_v2 platform = {
        .base = { .size = sizeof(platform), .context = host, .doorbell = doorbell },
        .arm = arm,
    };
    immring_channel channel = { 0 };
    enum progress sending = IDLE;
    size_t max_message;
    bool armed = false;

    immring_status status = immring_attach(&channel, description, len, &platform.base);
    if (status != IMMRING_OK)
        return failed("attach", status), 1;
    immring_max_message(&channel, &max_message);

    for (;;) {
        if (sending != DONE)
            sending = feed(&channel, max_message);
        status = immring_poll(&channel);
        enum progress receiving = drain(&channel);
        if (sending == FAILED || receiving == FAILED)
            return 1;

        if (sending == DONE && receiving == DONE) {
            status = immring_close(&channel);
            if (status == IMMRING_OK)
                return 0;
        }
        if (status < 0)
            return failed("send", status), 1;
        if (sending == BUSY || receiving == BUSY)
            continue;

        /* Only a turn that was taken while armed has seen all that wakes nobody. */
        if (!armed) {
            status = immring_arm(&channel);
            if (status != IMMRING_OK)
                return failed("arm", status), 1;
            armed = true;
            continue;
        }
        /* This turn's poll may have brought the room that feed() lacked. */
        void *slot;
        if (sending == BLOCKED && immring_reserve(&channel, max_message, &slot) == IMMRING_OK) {
            immring_cancel(&channel);
            continue;
        }
        struct pollfd sources[] = { { events, POLLIN, 0 }, { STDIN_FILENO, POLLIN, 0 } };
        poll(sources, sending == IDLE ? 2 : 1, -1);
        int count = take_events(host);
        if (count < 0)
            return fputs("pipe.c: cannot take the host's events\n", stderr), 1;
        for (; count > 0; count--, armed = false)
            immring_event_received(&channel);
        if (is_disconnected(host))
            immring_disconnected(&channel);
    }
}
