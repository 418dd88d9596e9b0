/*
 * A bare loopback socket whose ends spin: the floor under the tcp transport.
 *
 *     socket listen|dial PORT lat|bw SIZE COUNT
 *
 * It prints the microseconds for each message, one way. There is no framing, so each end counts bytes.
 */
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static int connection;
static char *buffer;

static void move(bool sending, size_t len)
{
    for (size_t done = 0; done < len;) {
        ssize_t moved = sending ? send(connection, buffer + done, len - done, MSG_DONTWAIT)
                                : recv(connection, buffer + done, len - done, MSG_DONTWAIT);
        if (moved > 0)
            done += moved;
        else if (moved == 0 || errno != EAGAIN)
            err(1, "the connection has ended");
    }
}

/* Returns once the listener has answered or confirmed the last message. */
static void run(bool dialling, bool answered, size_t size, long count)
{
    for (long n = 0; n < count; n++) {
        move(dialling, size);
        if (answered)
            move(!dialling, size);
    }
    if (!answered)
        move(!dialling, 1);
}

static int open_connection(bool dialling, int port)
{
    struct sockaddr_in address = { AF_INET, htons(port), { htonl(INADDR_LOOPBACK) } };
    struct sockaddr *at = (struct sockaddr *)&address;
    int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;

    /* The tcp transport's own choices on loopback. An accepted socket inherits them. */
    if (setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) ||
        setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", 4))
        return -1;
    if (dialling)
        return connect(fd, at, sizeof(address)) ? -1 : fd;
    return bind(fd, at, sizeof(address)) || listen(fd, 1) ? -1 : accept(fd, NULL, NULL);
}

static double microseconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

int main(int argc, char **argv)
{
    if (argc != 6)
        errx(2, "usage: socket listen|dial PORT lat|bw SIZE COUNT");
    bool dialling = !strcmp(argv[1], "dial"), answered = !strcmp(argv[3], "lat");
    long size = atol(argv[4]), count = atol(argv[5]);

    buffer = malloc(size);
    connection = open_connection(dialling, atoi(argv[2]));
    if (!buffer || connection < 0)
        err(1, "cannot connect");
    memset(buffer, 0xff, size);

    run(dialling, answered, size, count / 10);
    double start = microseconds();
    run(dialling, answered, size, count);
    printf("%f\n", (microseconds() - start) / count / (answered ? 2 : 1));
    return 0;
}
