/* Tests of what a service needs beyond one plain channel. Each returns as those of interface.c do. */
#include <stdbool.h>
#include <string.h>

#include "immring.h"

#define CHECK(condition) do { if (!(condition)) return __LINE__; } while (0)
#define OK(call) CHECK((call) == IMMRING_OK)
#define BAD(call) CHECK((call) == IMMRING_BAD_ARGUMENT)

enum { LINKS = 3, PEER = LINKS, BY_SEND = 2 * LINKS, ENTRIES = 16 * LINKS };

struct rig {
    void *board;
    void (*step)(void *board);
    bool (*take_event)(void *board, uint32_t queue);
    void (*ring)(void *board, uint32_t queue_pair, uint16_t producer);
    void (*arm)(void *board, uint32_t queue, uint32_t consumer, uint8_t sequence);
    void (*stop)(void *board, uint32_t queue_pair);
    size_t size;
    const void *descriptions[7];
    uint32_t queue;
    struct { unsigned char *start; uint64_t address; uint32_t key; } memory[2];
};

/* The context of every callback. */
struct port {
    struct rig *rig;
    unsigned areas, cleans, invalidations;
    bool may_stop;
};

static const immring_platform plain = { .size = sizeof(plain) };

static void *translate_area(void *context, immring_area area, uint64_t address, uint64_t len)
{
    struct port *port = context;
    bool is_record = area == IMMRING_AREA_QUEUE_PAIR_RECORD || area == IMMRING_AREA_COMPLETION_RECORD;
    port->areas |= 1u << area;
    return is_record == (len == 8) ? (void *)(uintptr_t)address : NULL;
}

static void clean(void *context, const void *start, size_t len)
{
    ((struct port *)context)->cleans += start && len;
}

static void invalidate(void *context, const void *start, size_t len)
{
    ((struct port *)context)->invalidations += start && len;
}

static void ring_index(void *context, uint32_t queue_pair, uint16_t producer)
{
    struct rig *rig = ((struct port *)context)->rig;
    rig->ring(rig->board, queue_pair, producer);
}

static void arm_index(void *context, uint32_t queue, uint32_t consumer, uint8_t sequence)
{
    struct rig *rig = ((struct port *)context)->rig;
    rig->arm(rig->board, queue, consumer, sequence);
}

static int stop(void *context, uint32_t queue_pair)
{
    struct port *port = context;
    if (port->may_stop)
        port->rig->stop(port->rig->board, queue_pair);
    return port->may_stop ? 0 : 11;
}

static immring_status attach(struct rig *rig, immring_channel *channel, int end,
                             const immring_platform *platform)
{
    return immring_attach(channel, rig->descriptions[end], rig->size, platform);
}

static immring_status share(struct rig *rig, immring_channel *channel, int end, immring_queue *queue)
{
    return immring_attach_shared(channel, rig->descriptions[end], rig->size, &plain, queue);
}

int a_channel_on_the_nic_sleeps_and_wakes(struct rig *rig)
{
    struct port port = { .rig = rig };
    const immring_platform_v2 on_nic = {
        .base = { .size = sizeof(on_nic), .context = &port }, .translate_area = translate_area,
        .clean = clean, .invalidate = invalidate, .ring_index = ring_index, .arm_index = arm_index,
    };
    immring_platform_v2 half = on_nic;
    immring_channel channel = { { 0 } }, peer = { { 0 } };
    const void *message;
    size_t len;

    half.invalidate = NULL;
    CHECK(attach(rig, &channel, 0, &half.base) == IMMRING_MISSING_CALLBACK);
    half = on_nic, half.arm_index = NULL;
    CHECK(attach(rig, &channel, 0, &half.base) == IMMRING_MISSING_CALLBACK);
    CHECK(attach(rig, &channel, BY_SEND, &on_nic.base) == IMMRING_INCOHERENT);
    CHECK(immring_arm(&channel) == IMMRING_NOT_ATTACHED);
    CHECK(immring_event_received(&channel) == IMMRING_NOT_ATTACHED);
    BAD(immring_arm(NULL));
    BAD(immring_event_received(NULL));

    OK(attach(rig, &channel, 0, &on_nic.base));
    OK(attach(rig, &peer, PEER, &plain));
    CHECK(port.areas == (1u << IMMRING_AREA_DOORBELL) - 1);
    for (unsigned round = 0; round < 200; round++) {
        OK(immring_arm(&channel));
        CHECK(immring_receive(&channel, &message, &len) == IMMRING_AGAIN);
        OK(immring_send(&peer, &round, sizeof(round)));
        rig->step(rig->board);
        CHECK(rig->take_event(rig->board, rig->queue));
        OK(immring_event_received(&channel));
        OK(immring_receive(&channel, &message, &len));
        OK(immring_send(&channel, message, len));
        rig->step(rig->board);
        OK(immring_receive(&peer, &message, &len));
        CHECK(len == sizeof(round) && memcmp(message, &round, len) == 0);
        OK(immring_poll(&channel));
    }
    CHECK(port.cleans > 200 && port.invalidations > 200);
    return 0;
}

int channels_share_a_queue(struct rig *rig)
{
    immring_queue queue = { { 0 } };
    immring_inbox inboxes[LINKS];
    immring_entry entries[ENTRIES];
    immring_channel channels[LINKS] = { { { 0 } } }, peers[LINKS] = { { { 0 } } }, *ready;
    const void *message;
    size_t len;

    OK(immring_queue_attach(&queue, rig->descriptions[1], rig->size, &plain, inboxes, LINKS,
                            entries, ENTRIES));
    for (int at = 0; at < LINKS; at++) {
        OK(share(rig, &channels[at], at, &queue));
        OK(attach(rig, &peers[at], PEER + at, &plain));
    }
    for (unsigned round = 0; round < 100; round++) {
        unsigned idle = round % LINKS, heard = 0;
        while (immring_queue_next(&queue, &ready) == IMMRING_OK)
            OK(immring_poll(ready));
        OK(immring_queue_arm(&queue));
        CHECK(immring_queue_next(&queue, &ready) == IMMRING_AGAIN && ready == NULL);
        for (unsigned at = 0; at < LINKS; at++)
            if (at != idle)
                OK(immring_send(&peers[at], &at, sizeof(at)));
        rig->step(rig->board);
        CHECK(rig->take_event(rig->board, rig->queue));
        OK(immring_queue_event_received(&queue));

        CHECK(immring_receive(&channels[idle], &message, &len) == IMMRING_AGAIN);
        while (immring_queue_next(&queue, &ready) == IMMRING_OK) {
            unsigned at = (unsigned)(ready - channels);
            for (; immring_receive(ready, &message, &len) == IMMRING_OK; heard++)
                CHECK(len == sizeof(at) && memcmp(message, &at, len) == 0);
        }
        CHECK(heard == LINKS - 1);
        rig->step(rig->board);
    }

    OK(immring_detach(&channels[0]));
    CHECK(immring_detach(&channels[0]) == IMMRING_NOT_ATTACHED);
    OK(immring_send(&peers[0], "", 0));
    rig->step(rig->board);
    CHECK(immring_queue_next(&queue, &ready) == IMMRING_STRAY);
    return 0;
}

int a_queue_refuses_misuse(struct rig *rig)
{
    const void *first = rig->descriptions[0];
    immring_queue queue = { { 0 } }, copy;
    immring_inbox inbox;
    immring_entry entries[ENTRIES];
    immring_channel a = { { 0 } }, b = { { 0 } }, peer = { { 0 } }, *ready;

    CHECK(immring_queue_next(&queue, &ready) == IMMRING_NOT_ATTACHED);
    CHECK(share(rig, &a, 0, &queue) == IMMRING_NOT_ATTACHED);
    BAD(immring_queue_attach(NULL, first, rig->size, &plain, &inbox, 1, entries, ENTRIES));
    BAD(immring_queue_attach(&queue, NULL, rig->size, &plain, &inbox, 1, entries, ENTRIES));
    BAD(immring_queue_attach(&queue, first, rig->size, NULL, &inbox, 1, entries, ENTRIES));
    BAD(immring_queue_attach(&queue, first, rig->size, &plain, NULL, 1, entries, ENTRIES));
    BAD(immring_queue_attach(&queue, first, rig->size, &plain, &inbox, 1, NULL, ENTRIES));
    BAD(immring_queue_attach(&queue, first, rig->size, &plain, &inbox, 1, entries, (size_t)-1));
    OK(immring_queue_attach(&queue, first, rig->size, &plain, &inbox, 1, entries, ENTRIES));
    CHECK(immring_queue_attach(&queue, first, rig->size, &plain, NULL, 0, NULL, 0) == IMMRING_IN_USE);
    copy = queue;
    CHECK(immring_queue_arm(&copy) == IMMRING_NOT_ATTACHED);
    BAD(immring_queue_next(&queue, NULL));
    BAD(immring_queue_next(NULL, &ready));
    BAD(immring_queue_arm(NULL));
    BAD(immring_queue_event_received(NULL));
    BAD(immring_detach(NULL));
    BAD(share(rig, NULL, 0, &queue));
    BAD(share(rig, &a, 0, NULL));

    CHECK(share(rig, &a, PEER, &queue) == IMMRING_OTHER_QUEUE);
    OK(share(rig, &a, 0, &queue));
    CHECK(share(rig, &a, 1, &queue) == IMMRING_IN_USE && share(rig, &b, 0, &queue) == IMMRING_IN_USE);
    CHECK(share(rig, &b, 1, &queue) == IMMRING_QUEUE_FULL);
    OK(immring_detach(&a));
    OK(share(rig, &b, 1, &queue));

    /* A channel that is attached as if the queue were its own says what it has met. */
    OK(attach(rig, &a, 0, &plain));
    OK(attach(rig, &peer, PEER + 2, &plain));
    OK(immring_send(&peer, "", 0));
    rig->step(rig->board);
    CHECK(immring_poll(&a) == IMMRING_STRAY);
    return 0;
}

static immring_status open_grant(struct rig *rig, immring_token *token, unsigned rights)
{
    return immring_make_token(token, rig->memory[1].address, rig->memory[1].key, 256, rights);
}

static int finishes(struct rig *rig, immring_channel *channel)
{
    immring_status outcome;
    CHECK(immring_finish(channel, &outcome) == IMMRING_AGAIN);
    rig->step(rig->board);
    CHECK(immring_finish(channel, &outcome) == IMMRING_OK && outcome == IMMRING_OK);
    CHECK(immring_finish(channel, &outcome) == IMMRING_IDLE);
    return 0;
}

int transfers_move_memory_and_give_it_back(struct rig *rig)
{
    struct port port = { .rig = rig };
    const immring_platform_v2 stoppable = {
        .base = { .size = sizeof(stoppable), .context = &port }, .stop = stop,
    };
    unsigned char *local = rig->memory[0].start, *remote = rig->memory[1].start;
    const uint64_t address = rig->memory[0].address;
    const uint32_t key = rig->memory[0].key;
    const immring_page pages[] = { { address + 128, 6, key, 2 }, { address + 130, 4, key, 2 } };
    immring_transfer transfer = {
        .size = sizeof(transfer), .operation = IMMRING_WRITE, .local_key = key,
        .local_address = address, .len = 8,
    };
    immring_queue queue = { { 0 } };
    immring_inbox inbox;
    immring_entry entries[16];
    immring_channel channel = { { 0 } }, peer = { { 0 } };
    immring_transfers room = { { 0 } };
    immring_status outcome;
    const void *message;
    uint64_t word = 40;
    size_t len;

    OK(immring_queue_attach(&queue, rig->descriptions[0], rig->size, &plain, &inbox, 1, entries, 16));
    OK(immring_attach_shared(&channel, rig->descriptions[0], rig->size, &stoppable.base, &queue));
    OK(attach(rig, &peer, PEER, &plain));
    OK(immring_enable_transfers(&channel, &room, 0));
    OK(open_grant(rig, &transfer.token, IMMRING_MAY_WRITE + IMMRING_MAY_READ + IMMRING_MAY_APPLY_ATOMICS));

    memcpy(local, "abcdefgh", 8);
    OK(immring_start(&channel, &transfer, "note", 4));
    CHECK(!finishes(rig, &channel) && memcmp(remote, "abcdefgh", 8) == 0);
    CHECK(immring_receive(&peer, &message, &len) == IMMRING_OK && len == 4);
    OK(immring_start_pages(&channel, IMMRING_READ, &transfer.token, pages, 2, NULL, 0));
    CHECK(!finishes(rig, &channel) && memcmp(local + 128, "ghef", 4) == 0);
    CHECK(immring_receive(&peer, &message, &len) == IMMRING_AGAIN);

    memcpy(remote + 16, &word, 8);
    transfer.operation = IMMRING_FETCH_ADD, transfer.offset = 16, transfer.operand = 2;
    OK(immring_start(&channel, &transfer, NULL, 0));
    CHECK(!finishes(rig, &channel) && memcmp(local, &word, 8) == 0);
    transfer.operation = IMMRING_COMPARE_SWAP, transfer.expected = 42, transfer.operand = word = 7;
    OK(immring_start(&channel, &transfer, NULL, 0));
    CHECK(!finishes(rig, &channel) && memcmp(remote + 16, &word, 8) == 0);

    /* Messages go on as before. */
    OK(immring_send(&peer, "hello", 5));
    rig->step(rig->board);
    CHECK(immring_receive(&channel, &message, &len) == IMMRING_OK && len == 5);

    OK(immring_start(&channel, &transfer, NULL, 0));
    OK(immring_disconnected(&channel));
    CHECK(immring_finish(&channel, &outcome) == IMMRING_NOT_STOPPED);
    CHECK(immring_stop(&channel) == IMMRING_NOT_STOPPED);
    port.may_stop = true;
    CHECK(immring_finish(&channel, &outcome) == IMMRING_OK && outcome == IMMRING_DISCONNECTED);
    CHECK(immring_finish(&channel, &outcome) == IMMRING_IDLE);
    OK(immring_stop(&channel));

    /* Detaching frees the inbox and the room. */
    OK(immring_detach(&channel));
    OK(immring_attach_shared(&channel, rig->descriptions[1], rig->size, &stoppable.base, &queue));
    OK(immring_enable_transfers(&channel, &room, 4096));
    OK(immring_stop(&channel));
    CHECK(immring_send(&channel, "", 0) == IMMRING_STOPPED);
    return 0;
}

int transfers_refuse_misuse(struct rig *rig)
{
    struct port port = { .rig = rig };
    const immring_platform_v2 stoppable = {
        .base = { .size = sizeof(stoppable), .context = &port }, .stop = stop,
    };
    struct { immring_transfer known; uint64_t later; } newer = {
        { .size = sizeof(newer), .operation = IMMRING_READ, .len = 8 }, 1
    };
    immring_transfer *transfer = &newer.known;
    immring_channel a = { { 0 } }, b = { { 0 } };
    immring_transfers room = { { 0 } }, other = { { 0 } };
    immring_status outcome;
    void *slot;

    CHECK(immring_enable_transfers(&a, &room, 0) == IMMRING_NOT_ATTACHED);
    OK(attach(rig, &a, PEER, &plain));
    CHECK(immring_enable_transfers(&a, &room, 0) == IMMRING_MISSING_CALLBACK);
    CHECK(immring_stop(&a) == IMMRING_MISSING_CALLBACK);
    OK(attach(rig, &a, 0, &stoppable.base));
    OK(attach(rig, &b, PEER + 1, &stoppable.base));
    CHECK(immring_start(&a, transfer, NULL, 0) == IMMRING_NO_TRANSFERS);
    CHECK(immring_finish(&a, &outcome) == IMMRING_NO_TRANSFERS);
    BAD(immring_enable_transfers(NULL, &room, 0));
    BAD(immring_enable_transfers(&a, NULL, 0));
    OK(immring_reserve(&a, 1, &slot));
    CHECK(immring_enable_transfers(&a, &room, 0) == IMMRING_RESERVED);
    OK(immring_cancel(&a));
    OK(immring_enable_transfers(&a, &room, 0));
    CHECK(immring_enable_transfers(&a, &other, 0) == IMMRING_IN_USE);
    CHECK(immring_enable_transfers(&b, &room, 0) == IMMRING_IN_USE);

    CHECK(immring_start(&a, transfer, NULL, 0) == IMMRING_UNKNOWN_MEMBER);
    newer.later = 0;
    CHECK(immring_start(&a, transfer, NULL, 0) == IMMRING_REFUSED);
    BAD(open_grant(rig, NULL, IMMRING_MAY_READ));
    BAD(open_grant(rig, &transfer->token, 1));
    BAD(immring_make_token(&transfer->token, UINT64_MAX, 1, 2, IMMRING_MAY_READ));
    OK(open_grant(rig, &transfer->token, IMMRING_MAY_WRITE));
    CHECK(immring_start(&a, transfer, NULL, 0) == IMMRING_REFUSED);
    transfer->operation = IMMRING_WRITE, transfer->offset = 249;
    CHECK(immring_start(&a, transfer, NULL, 0) == IMMRING_REFUSED);
    transfer->offset = 0;
    BAD(immring_start(&a, transfer, NULL, 1));
    BAD(immring_start(&a, NULL, NULL, 0));
    BAD(immring_start(NULL, transfer, NULL, 0));
    BAD(immring_start_pages(&a, IMMRING_WRITE, NULL, NULL, 0, NULL, 0));
    BAD(immring_start_pages(&a, IMMRING_WRITE, &transfer->token, NULL, 1, NULL, 0));
    BAD(immring_start_pages(&a, IMMRING_FETCH_ADD, &transfer->token, NULL, 0, NULL, 0));
    transfer->operation = 0;
    BAD(immring_start(&a, transfer, NULL, 0));
    transfer->operation = IMMRING_WRITE, transfer->size = sizeof(*transfer) - 8;
    BAD(immring_start(&a, transfer, NULL, 0));
    BAD(immring_finish(&a, NULL));
    BAD(immring_stop(NULL));
    CHECK(immring_finish(&a, &outcome) == IMMRING_IDLE);
    return 0;
}

int a_platform_may_be_older_or_newer(struct rig *rig)
{
    struct { immring_platform_v2 known; void *later; } newer = { { .base.size = sizeof(newer) }, &newer };
    immring_platform_v2 older;
    immring_channel a = { { 0 } }, b = { { 0 } };
    const void *message;
    size_t len;

    /* What follows the first release's members is not the library's to read. */
    memset(&older, 0xa5, sizeof(older));
    memset(&older, 0, sizeof(immring_platform));
    older.base.size = sizeof(immring_platform) + 1;
    BAD(attach(rig, &a, 0, &older.base));
    older.base.size = (size_t)-8;
    BAD(attach(rig, &a, 0, &older.base));
    older.base.size = sizeof(immring_platform);
    OK(attach(rig, &a, 0, &older.base));

    CHECK(attach(rig, &b, PEER, &newer.known.base) == IMMRING_UNKNOWN_MEMBER);
    newer.later = NULL;
    OK(attach(rig, &b, PEER, &newer.known.base));
    OK(immring_send(&a, "old", 3));
    OK(immring_arm(&a));
    rig->step(rig->board);
    CHECK(immring_receive(&b, &message, &len) == IMMRING_OK && len == 3);
    CHECK(immring_stop(&a) == IMMRING_MISSING_CALLBACK);
    return 0;
}
