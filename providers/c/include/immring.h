/*
 * immring's data path for C, with or without an operating system.
 *
 * Nothing here blocks or allocates, and only one call at a time may use a channel. Every function
 * refuses a null pointer. docs/firmware.md explains the hand-over.
 */

#ifndef IMMRING_H
#define IMMRING_H

/* Generated from providers/c/src. To update: IMMRING_BLESS=1 cargo test -p immring-c-header */

#include <stddef.h>
#include <stdint.h>

// The outcome of a call. Errors are negative: from -20 they are refusals to attach, and from -40
// the channel has ended. Later releases may add more.
typedef enum immring_status {
  // Success.
  IMMRING_OK = 0,
  // Not now: repeat the call later.
  IMMRING_AGAIN = 1,
  // The peer has finished sending.
  IMMRING_END = 2,
  // No transfer is outstanding.
  IMMRING_IDLE = 3,
  // A pointer is null or misaligned, or a size is impossible.
  IMMRING_BAD_ARGUMENT = -1,
  // The channel is not attached, or has been moved.
  IMMRING_NOT_ATTACHED = -2,
  // The message is longer than the channel or the reservation allows.
  IMMRING_TOO_LARGE = -3,
  // A reservation is still open: commit or cancel it first.
  IMMRING_RESERVED = -4,
  // No reservation is open.
  IMMRING_NOT_RESERVED = -5,
  // This end has finished sending.
  IMMRING_SHUTDOWN = -6,
  // The peer's messages have not all been received.
  IMMRING_UNREAD = -7,
  // A struct is a later release's, and sets a member that this library lacks.
  IMMRING_UNKNOWN_MEMBER = -8,
  // The storage, the queue pair or the channel's transfers are in use already.
  IMMRING_IN_USE = -9,
  // Transfers are not enabled on this channel.
  IMMRING_NO_TRANSFERS = -10,
  // The token is malformed, or the grant or the devices do not allow the transfer.
  IMMRING_REFUSED = -11,
  // The device may still be at work: the stop callback has not succeeded.
  IMMRING_NOT_STOPPED = -12,
  // The arm callback failed.
  IMMRING_NOT_ARMED = -13,
  // The description is cut short, of the other byte order, or no description.
  IMMRING_NO_DESCRIPTION = -20,
  // The description has a version that this library does not read.
  IMMRING_WRONG_VERSION = -21,
  // The description is for a provider that this library lacks.
  IMMRING_WRONG_PROVIDER = -22,
  // An address in the description is null, misaligned, out of reach or used twice.
  IMMRING_BAD_ADDRESS = -23,
  // A count in the description is not a power of two.
  IMMRING_BAD_COUNT = -24,
  // A field of the description is out of range, or at odds with another.
  IMMRING_BAD_FIELD = -25,
  // The platform lacks a callback that this provider, CPU or call requires.
  IMMRING_MISSING_CALLBACK = -26,
  // Behind a cache, the notify mode must be imm and the memory aligned to 64 bytes.
  IMMRING_INCOHERENT = -27,
  // The shared queue has no inbox left, or too few entries.
  IMMRING_QUEUE_FULL = -28,
  // The channel reports to another completion queue.
  IMMRING_OTHER_QUEUE = -29,
  // The device reported that the connection failed.
  IMMRING_DEVICE_FAILED = -40,
  // The doorbell callback failed.
  IMMRING_DOORBELL_FAILED = -41,
  // The peer broke the protocol.
  IMMRING_PROTOCOL_VIOLATED = -42,
  // The peer disconnected without closing the channel.
  IMMRING_DISCONNECTED = -43,
  // The peer's device stopped answering.
  IMMRING_PEER_UNREACHABLE = -44,
  // A completion came for a queue pair that is not attached here.
  IMMRING_STRAY = -45,
  // This end stopped the channel.
  IMMRING_STOPPED = -46,
} immring_status;

// What a barrier has to order, as the device sees it.
typedef enum immring_barrier {
  // Earlier stores to memory, before later ones.
  IMMRING_BARRIER_WRITE = 0,
  // Earlier loads from memory, before later ones.
  IMMRING_BARRIER_READ = 1,
  // Earlier loads and stores, before later stores.
  IMMRING_BARRIER_RELEASE = 2,
  // Earlier stores, write-combined ones included, before a later store to a register.
  IMMRING_BARRIER_FLUSH = 3,
} immring_barrier;

// What a transfer does to the peer's memory.
typedef enum immring_operation {
  // Copies local bytes to it.
  IMMRING_WRITE = 1,
  // Copies it to local bytes.
  IMMRING_READ = 2,
  // Adds `operand` to a word, and copies its earlier value to 8 local bytes.
  IMMRING_FETCH_ADD = 3,
  // The same, but replaces the word with `operand` if it is `expected`.
  IMMRING_COMPARE_SWAP = 4,
} immring_operation;

// A span of memory or a register that a description names. Later releases may add more.
typedef enum immring_area {
  // The ring that the peer writes.
  IMMRING_AREA_EXPOSED = 0,
  // The mirror of the peer's ring, and the control buffers.
  IMMRING_AREA_PRIVATE = 1,
  // The device's send queue.
  IMMRING_AREA_SEND_RING = 2,
  // Its receive queue.
  IMMRING_AREA_RECV_RING = 3,
  // Its completion queue.
  IMMRING_AREA_COMPLETION_RING = 4,
  // The queue pair's counters, which the device reads from memory.
  IMMRING_AREA_QUEUE_PAIR_RECORD = 5,
  // The completion queue's.
  IMMRING_AREA_COMPLETION_RECORD = 6,
  // The register that announces requests. It must not be cached.
  IMMRING_AREA_DOORBELL = 7,
  // The register that asks for a wake-up. Nor must this.
  IMMRING_AREA_ARM_REGISTER = 8,
} immring_area;

// What a peer may do to a grant. They can be added up.
typedef enum immring_right {
  // WRITE to it.
  IMMRING_MAY_WRITE = 2,
  // READ from it.
  IMMRING_MAY_READ = 4,
  // Apply atomics to it.
  IMMRING_MAY_APPLY_ATOMICS = 8,
} immring_right;

// Room for one channel. Zero it before use, and do not move it once it is attached.
typedef struct immring_channel {
  // For the library alone.
  uint64_t opaque[80];
} immring_channel;

// How this CPU reaches memory and the device. Each callback may be null, unless it says
// otherwise, and must not use the channel.
typedef struct immring_platform {
  // `sizeof(immring_platform)`, or the size of an `immring_platform_v2` that starts with it. A
  // later release's is accepted too, if the members that this library lacks are null.
  size_t size;
  // Passed to every callback.
  void *context;
  // Returns where this CPU sees the `len` bytes that the host has at `address`, or null if it
  // cannot. Only attaching calls it. Without it, the two see memory alike.
  void *(*translate)(void *context, uint64_t address, uint64_t len);
  // On mlx5: stores `word`, unswapped, in the register `reg`. The result is ignored. Without
  // it, the library writes the register itself and uses BlueFlame.
  //
  // On rxe, where it is required: has the host ring, and returns zero or an errno.
  int (*doorbell)(void *context, void *reg, uint64_t word);
  // Replaces the CPU's barriers on mlx5. Required except on x86-64, aarch64 and riscv64.
  void (*barrier)(void *context, enum immring_barrier barrier);
} immring_platform;

// Room for a completion queue that channels share. Zero it before use. Once it is attached, leave
// it as and where it is until its channels are detached. Only one call at a time may use it or any
// of them.
typedef struct immring_queue {
  // For the library alone.
  uint64_t opaque[32];
} immring_queue;

// Room for one channel's share of an `immring_queue`.
typedef struct immring_inbox {
  // For the library alone.
  uint64_t opaque[8];
} immring_inbox;

// Room for one completion that awaits its channel.
typedef struct immring_entry {
  // For the library alone.
  uint64_t opaque[2];
} immring_entry;

// Room for one channel's transfers. Zero it before use, and leave it as and where it is until the
// channel is detached.
typedef struct immring_transfers {
  // For the library alone.
  uint64_t opaque[512];
} immring_transfers;

// Names memory that one end has opened to its peer. These bytes travel in a message.
typedef struct immring_token {
  // As `Token::to_bytes` gives them in Rust.
  uint8_t bytes[24];
} immring_token;

// One operation between local registered memory and a range of a grant.
typedef struct immring_transfer {
  // `sizeof(immring_transfer)`, so that later releases can add members.
  size_t size;
  // An `immring_operation`.
  unsigned int operation;
  // The local registration's key.
  uint32_t local_key;
  // The first local byte, as the device addresses it.
  uint64_t local_address;
  // How many bytes. For an atomic, 8.
  uint64_t len;
  // The peer's grant.
  struct immring_token token;
  // Where in the grant the range starts.
  uint64_t offset;
  // For an atomic.
  uint64_t operand;
  // For `IMMRING_COMPARE_SWAP`.
  uint64_t expected;
} immring_transfer;

// One piece of a paged transfer.
typedef struct immring_page {
  // The first local byte, as the device addresses it.
  uint64_t local_address;
  // Where in the grant it starts.
  uint64_t offset;
  // The local registration's key.
  uint32_t local_key;
  // The length in bytes.
  uint32_t len;
} immring_page;

// A platform with more callbacks. Set `base.size` to the size of the whole, and pass `&base`.
typedef struct immring_platform_v2 {
  // It keeps its members, so that a program which lists them all still compiles cleanly.
  struct immring_platform base;
  // Replaces `translate`, and is also told which area it is asked about.
  void *(*translate_area)(void *context, enum immring_area area, uint64_t address, uint64_t len);
  // On mlx5, for a cache that the device does not snoop: writes the dirty lines of a range to
  // memory, and returns once they are there. A line has 32 or 64 bytes.
  void (*clean)(void *context, const void *start, size_t len);
  // Forgets the lines of a range, none of which is dirty. Required with `clean`, and that with it.
  void (*invalidate)(void *context, const void *start, size_t len);
  // On mlx5, in place of the registers, which are then not translated: announces a queue pair's
  // send blocks up to `producer`.
  void (*ring_index)(void *context, uint32_t queue_pair, uint16_t producer);
  // Asks for one event once a completion queue has more than `consumer` entries. `sequence`
  // counts its events, modulo 4. Required with `ring_index`, and that with it.
  void (*arm_index)(void *context, uint32_t queue, uint32_t consumer, uint8_t sequence);
  // On rxe, where sleeping requires it: has the host arm, and returns zero or an errno.
  int (*arm)(void *context);
  // Has the host stop a queue pair. It returns zero only once the device has ended its work, and
  // is otherwise called again later. Transfers require it.
  int (*stop)(void *context, uint32_t queue_pair);
} immring_platform_v2;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Validates a description of `len` bytes that a host handed over, and carries on with its
// connection. On an error, neither `channel` nor anything that the description names is touched.
//
// Attach to a description only once. It may be freed afterwards, but `platform` may not.
enum immring_status immring_attach(struct immring_channel *channel,
                                   const void *description,
                                   size_t len,
                                   const struct immring_platform *platform);

// Frees a channel's storage, its share of a queue and its room for transfers. It tells neither the
// peer nor the device, so close or stop first.
enum immring_status immring_detach(struct immring_channel *channel);

// Stores the length of the longest message in `len`.
enum immring_status immring_max_message(struct immring_channel *channel, size_t *len);

// Sends one message at once, behind any that were committed. After `IMMRING_AGAIN` it has not
// been queued. `data` may be null if `len` is zero.
enum immring_status immring_send(struct immring_channel *channel, const void *data, size_t len);

// Reserves room for a message of up to `len` bytes, and stores where to write it in `data`.
// Commit or cancel it before sending anything else.
enum immring_status immring_reserve(struct immring_channel *channel, size_t len, void **data);

// Queues the first `len` bytes of the reservation as a message. The next flush or poll sends all
// queued messages together. More than was reserved is refused, and leaves the reservation open.
enum immring_status immring_commit(struct immring_channel *channel, size_t len);

// Gives the reservation up, and sends nothing.
enum immring_status immring_cancel(struct immring_channel *channel);

// Sends the queued messages. After `IMMRING_AGAIN`, keep polling or the peer may wait for ever.
enum immring_status immring_flush(struct immring_channel *channel);

// Releases the previous message, and stores the next one's place and length. `IMMRING_END`
// follows the last. After a failure, what was delivered before it comes first.
//
// The bytes lie where the peer can write: copy whatever has to be validated.
enum immring_status immring_receive(struct immring_channel *channel,
                                    const void **data,
                                    size_t *len);

// Gives the last message's room back to the peer, ahead of the next receive or the close.
enum immring_status immring_release(struct immring_channel *channel);

// Takes the device's completions, and sends all that is due.
enum immring_status immring_poll(struct immring_channel *channel);

// Asks for one wake-up, at the next completion. To sleep: arm, repeat the call that gave
// `IMMRING_AGAIN`, and only then wait for the interrupt or the host's descriptor.
enum immring_status immring_arm(struct immring_channel *channel);

// Counts a wake-up. Call it exactly once for each interrupt or event, before arming again: mlx5
// ignores an arm whose count is wrong.
enum immring_status immring_event_received(struct immring_channel *channel);

// Asks the peer's device for a sign of life. If it gives none, the channel fails once this
// end's device has used up its retries. rxe may never do so: see `immring_signs_of_life`.
enum immring_status immring_probe(struct immring_channel *channel);

// Stores a count that rises whenever a poll finds proof that the peer's device is there. If it
// stands still for too long after a probe, the peer is dead.
enum immring_status immring_signs_of_life(struct immring_channel *channel, uint64_t *count);

// Tells the channel that the connection has ended, which only the host can see.
enum immring_status immring_disconnected(struct immring_channel *channel);

// Ends this direction behind the messages already committed. Receiving goes on.
enum immring_status immring_shutdown(struct immring_channel *channel);

// Releases the last message and shuts down. It gives `IMMRING_AGAIN` until each end has consumed
// all of the other's messages. After `IMMRING_OK` the host may destroy the connection.
enum immring_status immring_close(struct immring_channel *channel);

// Takes over the completion queue that a description names, for the channels that were handed over
// together with it. The description may be any one of theirs, and is still to be attached.
//
// It needs an inbox for each channel, and an entry for each of their receives and send-queue slots.
// Those, and `platform`, stay in use.
enum immring_status immring_queue_attach(struct immring_queue *queue,
                                         const void *description,
                                         size_t len,
                                         const struct immring_platform *platform,
                                         struct immring_inbox *inboxes,
                                         size_t inbox_count,
                                         struct immring_entry *entries,
                                         size_t entry_count);

// Like `immring_attach`, for a channel that reports to `queue`. Attach all of those before the
// first `immring_queue_next`, which gives the completions of the others up as strays.
enum immring_status immring_attach_shared(struct immring_channel *channel,
                                          const void *description,
                                          size_t len,
                                          const struct immring_platform *platform,
                                          struct immring_queue *queue);

// Stores the channel that has had news for longest. Use it until its calls give `IMMRING_AGAIN`:
// it is not reported again for what was left undone.
//
// `IMMRING_AGAIN` means that none has news. `IMMRING_STRAY` reports a completion of no attached
// channel, and the queue goes on.
enum immring_status immring_queue_next(struct immring_queue *queue,
                                       struct immring_channel **channel);

// Asks for one wake-up, at the next completion of any channel. Sleep only once
// `immring_queue_next` has then given `IMMRING_AGAIN`.
enum immring_status immring_queue_arm(struct immring_queue *queue);

// Counts a wake-up, as `immring_event_received` does for a channel that shares nothing.
enum immring_status immring_queue_event_received(struct immring_queue *queue);

// Explains a status, in a static string.
const char *immring_explain(int status);

// Lets a channel carry transfers, with at most `window` bytes under way, or with zero 4 MiB. It
// releases the last message, and needs the platform's `stop`.
enum immring_status immring_enable_transfers(struct immring_channel *channel,
                                             struct immring_transfers *room,
                                             uint64_t window);

// Stores the token of `len` bytes that the host has registered, at the device's `address` and with
// the remote `key`. `rights` is a sum of `immring_right`s.
enum immring_status immring_make_token(struct immring_token *token,
                                       uint64_t address,
                                       uint32_t key,
                                       uint64_t len,
                                       unsigned int rights);

// Queues a transfer, and then the message `note` unless that is null. The peer sees the note only
// once the transfer is done. After anything but `IMMRING_OK`, nothing was queued.
//
// Leave the local memory alone until `immring_finish` reports the transfer. Behind a cache, clean
// it first, and afterwards invalidate what the device has written.
enum immring_status immring_start(struct immring_channel *channel,
                                  const struct immring_transfer *transfer,
                                  const void *note,
                                  size_t note_len);

// The same for one `IMMRING_WRITE` or `IMMRING_READ` of `count` pages, in one grant. The list too
// must stay as it is until the transfer is reported.
enum immring_status immring_start_pages(struct immring_channel *channel,
                                        unsigned int direction,
                                        const struct immring_token *token,
                                        const struct immring_page *pages,
                                        size_t count,
                                        const void *note,
                                        size_t note_len);

// Reports the oldest transfer. After `IMMRING_OK` its memory is the caller's again, and `outcome`
// holds `IMMRING_OK` or the channel's failure. `IMMRING_IDLE` means that none is outstanding.
//
// A channel that has failed first calls the platform's `stop`, and gives `IMMRING_NOT_STOPPED`
// until that succeeds.
enum immring_status immring_finish(struct immring_channel *channel, enum immring_status *outcome);

// Ends the channel through the platform's `stop`. After `IMMRING_OK` the device touches none of its
// memory, nor that of its transfers. Repeat it after `IMMRING_NOT_STOPPED`.
enum immring_status immring_stop(struct immring_channel *channel);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* IMMRING_H */
