/* Tests of the C interface. Each returns the line of its first failed check, or zero. */
#include <string.h>

#include "immring.h"

#define CHECK(condition) do { if (!(condition)) return __LINE__; } while (0)
#define TEST(name) \
    int name(const void *first, const void *second, size_t size, void *board, void (*step)(void *))

static const immring_platform plain = { sizeof(immring_platform), NULL, NULL, NULL, NULL };

struct calls {
    unsigned doorbells, barriers[4];
};

static void *translate(void *context, uint64_t address, uint64_t len)
{
    const uint64_t host_window = (uint64_t)1 << 56;
    (void)context, (void)len;
    return address < host_window ? NULL : (void *)(uintptr_t)(address - host_window);
}

static int doorbell(void *context, void *reg, uint64_t word)
{
    ((struct calls *)context)->doorbells++;
    *(volatile uint64_t *)reg = word;
    return 0;
}

static void barrier(void *context, immring_barrier kind)
{
    ((struct calls *)context)->barriers[kind]++;
}

/* Gives 1 if a refusal wrote to the channel. */
int attach_status(const void *description, size_t size)
{
    immring_channel channel = { { 0 } }, untouched = { { 0 } };
    immring_status status = immring_attach(&channel, description, size, &plain);
    return status < 0 && memcmp(&channel, &untouched, sizeof(channel)) != 0 ? 1 : status;
}

TEST(converse)
{
    struct calls calls = { 0, { 0 } };
    const immring_platform hooked = { sizeof(hooked), &calls, translate, doorbell, barrier };
    immring_channel a = { { 0 } }, b = { { 0 } };
    const void *message;
    void *slot;
    size_t len;

    CHECK(immring_attach(&b, first, size, &hooked) == IMMRING_BAD_ADDRESS);
    CHECK(immring_attach(&a, first, size, &plain) == IMMRING_OK);
    CHECK(immring_attach(&b, second, size, &hooked) == IMMRING_OK);
    CHECK(immring_receive(&b, &message, &len) == IMMRING_AGAIN);

    /* Enough to pass the end of every ring many times. */
    for (unsigned round = 0; round < 500; round++) {
        char text[600];
        memset(text, (int)round, sizeof(text));
        CHECK(immring_send(&a, text, round) == IMMRING_OK);
        step(board);
        CHECK(immring_receive(&b, &message, &len) == IMMRING_OK && len == round);
        CHECK(immring_reserve(&b, sizeof(text), &slot) == IMMRING_OK);
        memcpy(slot, message, len);
        CHECK(immring_commit(&b, len) == IMMRING_OK && immring_release(&b) == IMMRING_OK);
        CHECK(immring_flush(&b) == IMMRING_OK);
        step(board);
        CHECK(immring_receive(&a, &message, &len) == IMMRING_OK && len == round);
        CHECK(memcmp(message, text, len) == 0);
    }
    CHECK(calls.doorbells >= 500 && calls.barriers[IMMRING_BARRIER_FLUSH] == 2 * calls.doorbells);
    CHECK(calls.barriers[IMMRING_BARRIER_WRITE] && calls.barriers[IMMRING_BARRIER_READ]);
    CHECK(calls.barriers[IMMRING_BARRIER_RELEASE]);

    uint64_t before, after;
    CHECK(immring_poll(&a) == IMMRING_OK && immring_signs_of_life(&a, &before) == IMMRING_OK);
    CHECK(immring_probe(&a) == IMMRING_OK && immring_poll(&a) == IMMRING_OK);
    CHECK(immring_signs_of_life(&a, &after) == IMMRING_OK && after == before);
    step(board);
    CHECK(immring_poll(&a) == IMMRING_OK);
    CHECK(immring_signs_of_life(&a, &after) == IMMRING_OK && after > before);

    CHECK(immring_close(&a) == IMMRING_AGAIN);
    step(board);
    CHECK(immring_receive(&b, &message, &len) == IMMRING_END);
    for (int turn = 0; turn < 4; turn++) {
        CHECK(immring_close(&a) >= 0 && immring_close(&b) >= 0);
        step(board);
    }
    CHECK(immring_close(&a) == IMMRING_OK && immring_close(&b) == IMMRING_OK);
    return 0;
}

TEST(misuse)
{
    const immring_platform moved = { sizeof(moved), NULL, translate, NULL, NULL };
    const immring_platform short_of_members = { 8, NULL, NULL, NULL, NULL };
    immring_channel a = { { 0 } }, b = { { 0 } }, copy;
    const void *message;
    void *slot;
    size_t len;

    CHECK(immring_poll(&a) == IMMRING_NOT_ATTACHED && immring_poll(NULL) == IMMRING_BAD_ARGUMENT);
    CHECK(immring_attach(NULL, first, size, &plain) == IMMRING_BAD_ARGUMENT);
    CHECK(immring_attach(&a, NULL, size, &plain) == IMMRING_BAD_ARGUMENT);
    CHECK(immring_attach(&a, first, size, NULL) == IMMRING_BAD_ARGUMENT);
    CHECK(immring_attach(&a, first, size, &short_of_members) == IMMRING_BAD_ARGUMENT);
    CHECK(immring_attach(&a, first, size - 1, &plain) == IMMRING_NO_DESCRIPTION);
    CHECK(immring_attach(&a, first, size, &plain) == IMMRING_OK);
    CHECK(immring_attach(&b, second, size, &moved) == IMMRING_OK);
    copy = a;
    CHECK(immring_poll(&copy) == IMMRING_NOT_ATTACHED);

    CHECK(immring_send(&a, NULL, 1) == IMMRING_BAD_ARGUMENT);
    CHECK(immring_send(&a, "", (size_t)-1) == IMMRING_BAD_ARGUMENT);
    CHECK(immring_receive(&a, NULL, &len) == IMMRING_BAD_ARGUMENT);
    CHECK(immring_reserve(&a, 1, NULL) == IMMRING_BAD_ARGUMENT);
    CHECK(immring_max_message(&a, &len) == IMMRING_OK && len == 1024);
    CHECK(immring_reserve(&a, len + 1, &slot) == IMMRING_TOO_LARGE);
    CHECK(immring_commit(&a, 0) == IMMRING_NOT_RESERVED);
    CHECK(immring_reserve(&a, 8, &slot) == IMMRING_OK);
    CHECK(immring_reserve(&a, 8, &slot) == IMMRING_RESERVED);
    CHECK(immring_commit(&a, 9) == IMMRING_TOO_LARGE && immring_close(&a) == IMMRING_RESERVED);
    CHECK(immring_cancel(&a) == IMMRING_OK && immring_cancel(&a) == IMMRING_NOT_RESERVED);

    /* A cut stream gives what was delivered, and then no clean end. */
    CHECK(immring_send(&a, NULL, 0) == IMMRING_OK);
    step(board);
    CHECK(immring_close(&b) == IMMRING_UNREAD && immring_send(&b, "", 1) == IMMRING_SHUTDOWN);
    CHECK(immring_disconnected(&b) == IMMRING_OK);
    CHECK(immring_receive(&b, &message, &len) == IMMRING_OK && len == 0);
    CHECK(immring_release(&b) == IMMRING_OK && immring_release(&b) == IMMRING_OK);
    CHECK(immring_receive(&b, &message, &len) == IMMRING_DISCONNECTED);
    CHECK(strstr(immring_explain(IMMRING_DISCONNECTED), "disconnected"));
    CHECK(strstr(immring_explain(12345), "unknown"));
    return 0;
}
