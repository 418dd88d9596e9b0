/*
 * immring for C programs on Linux. Build with `pkg-config --cflags --libs immring-host`.
 *
 * - A call returns a status. After a negative one, `immring_host_error_text` says why.
 * - A null pointer is refused, unless the call says what it means. Arguments are not kept, except
 *   for the memory of a region.
 * - `timeout_ms` is as for poll(2): a negative one waits for ever, and zero gives
 *   `IMMRING_HOST_AGAIN` in place of waiting. Signals do not end a wait, and a thread must not be
 *   cancelled in one: use `immring_host_abort`.
 * - A channel or an attempt to connect is for one thread at a time, and so is changing a
 *   configuration or freeing anything. Threads can share all else.
 * - Objects can be freed in any order, except that a region waits for its grants and transfers.
 *
 * docs/c.md has the settings, and examples.
 */

#ifndef IMMRING_HOST_H
#define IMMRING_HOST_H

/* Generated from providers/ffi/src. To update: IMMRING_BLESS=1 cargo test -p immring-c-header */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// `immring_host_receive` would not wait.
#define IMMRING_HOST_READABLE 1

// `immring_host_flush` would not wait, nor the send or reservation that last had to.
#define IMMRING_HOST_WRITABLE 2

// `immring_host_finish` has a transfer to report.
#define IMMRING_HOST_FINISHED 4

// `immring_host_close` has been called, and would now not wait.
#define IMMRING_HOST_CLOSED 8

// A region that nothing writes while it is registered. Its transfers and grants may overlap freely.
#define IMMRING_HOST_READ_ONLY 1

// The peer may write to a grant.
#define IMMRING_HOST_GRANT_WRITE 1

// The peer may read it.
#define IMMRING_HOST_GRANT_READ 2

// The peer may apply atomics to its words.
#define IMMRING_HOST_GRANT_ATOMIC 4

// Copies part of a region to the peer's grant.
#define IMMRING_HOST_WRITE 1

// Copies part of the peer's grant to a region.
#define IMMRING_HOST_READ 2

// Adds `operand` to a 64-bit word of the peer's grant, wrapping.
#define IMMRING_HOST_FETCH_ADD 3

// Sets a 64-bit word of the peer's grant to `operand`, if it is `expected`.
#define IMMRING_HOST_COMPARE_SWAP 4

// The outcome of a call. Errors are negative, and later releases may add more.
typedef enum immring_host_status {
  // Success.
  IMMRING_HOST_OK = 0,
  // The call would have had to wait, and has done nothing unless it says so.
  IMMRING_HOST_AGAIN = 1,
  // The peer has finished sending, or no transfer is outstanding.
  IMMRING_HOST_END = 2,
  // A pointer is null, or a flag, operation or length is impossible.
  IMMRING_HOST_BAD_ARGUMENT = -1,
  // A struct's `size` is not one that this library knows.
  IMMRING_HOST_BAD_SIZE = -2,
  // The message is longer than the channel or the reservation allows.
  IMMRING_HOST_TOO_LARGE = -3,
  // A reservation is still open: commit or cancel it first.
  IMMRING_HOST_RESERVED = -4,
  // No reservation is open.
  IMMRING_HOST_NOT_RESERVED = -5,
  // This end has finished sending.
  IMMRING_HOST_SHUTDOWN = -6,
  // The peer's messages have not all been received.
  IMMRING_HOST_UNREAD = -7,
  // The message held leaves the peer no room for the next: release it before waiting.
  IMMRING_HOST_PINNED = -8,
  // A grant or a transfer still uses the region.
  IMMRING_HOST_BUSY = -9,
  // A registration, grant or transfer was refused before anything was done.
  IMMRING_HOST_REFUSED = -10,
  // The call's timeout, or the connect timeout, has passed. An open channel goes on.
  IMMRING_HOST_TIMED_OUT = -11,
  // The object belongs to the parent of this forked process, and can only be freed.
  IMMRING_HOST_FORKED = -12,
  // A setting or the address is impossible.
  IMMRING_HOST_INVALID_CONFIG = -20,
  // libibverbs or librdmacm is not installed.
  IMMRING_HOST_MISSING_LIBRARY = -21,
  // There is no such device, or none that serves the address.
  IMMRING_HOST_NO_DEVICE = -22,
  // The device or the notify mode cannot do what was asked.
  IMMRING_HOST_UNSUPPORTED = -23,
  // The locked-memory limit is too low.
  IMMRING_HOST_LOCKED_MEMORY = -24,
  // Nobody is listening, or the listener refused.
  IMMRING_HOST_CONNECTION_REFUSED = -25,
  // The peer's host cannot be reached.
  IMMRING_HOST_UNREACHABLE = -26,
  // The peer does not speak immring.
  IMMRING_HOST_STRANGER = -27,
  // The two ends have no wire version in common.
  IMMRING_HOST_NO_COMMON_VERSION = -28,
  // The two ends' settings do not fit together.
  IMMRING_HOST_MISMATCH = -29,
  // The listener has stopped for good, as when its device is removed.
  IMMRING_HOST_NOT_LISTENING = -30,
  // The peer went away without closing the channel.
  IMMRING_HOST_DISCONNECTED = -40,
  // The peer's device stopped answering: its host has crashed, or the link is cut.
  IMMRING_HOST_PEER_TIMEOUT = -41,
  // The peer broke the protocol.
  IMMRING_HOST_PROTOCOL_VIOLATED = -42,
  // A device refused a key or a range, such as that of a revoked grant.
  IMMRING_HOST_ACCESS_DENIED = -43,
  // This end has aborted the channel.
  IMMRING_HOST_ABORTED = -44,
  // The device reported some other failure.
  IMMRING_HOST_DEVICE_FAILED = -45,
  // A system call failed.
  IMMRING_HOST_SYSTEM_CALL_FAILED = -60,
  // The error has no status of its own: see its text.
  IMMRING_HOST_OTHER = -61,
  // This library has a bug. A channel on which that happens can only be freed.
  IMMRING_HOST_BUG = -62,
} immring_host_status;

// One end of a full-duplex, flow-controlled message channel. Credits go back to the peer, and a dead
// peer is noticed, only within its calls.
typedef struct immring_host_channel immring_host_channel;

// The settings of channels that are yet to be made. A call that only reads one takes null for the
// defaults.
typedef struct immring_host_config immring_host_config;

// An attempt to connect, for an event loop.
typedef struct immring_host_connecting immring_host_connecting;

// Where keys hold. A region serves the channels of its domain.
typedef struct immring_host_domain immring_host_domain;

// The peer's access to part of a region.
typedef struct immring_host_grant immring_host_grant;

// Accepts channels.
typedef struct immring_host_listener immring_host_listener;

// Registered memory. Unless it is read-only, each byte is lent to one transfer or to any number of
// grants, and not to both.
typedef struct immring_host_region immring_host_region;

// What a channel has settled on. The strings last as long as the channel.
typedef struct immring_host_info {
  // Set this to `sizeof(immring_host_info)` first.
  size_t size;
  // The longest message, in either direction.
  size_t max_message;
  // The size of each direction's ring.
  size_t ring_size;
  // "mlx5", "rxe", "siw", "verbs", "tcp" or "shm".
  const char *provider;
  // The device's name.
  const char *device;
  // This end's address.
  const char *local_address;
  // The peer's address.
  const char *peer_address;
  // The descriptor to wait on after `immring_host_arm`. Do not read or close it.
  int fd;
  // Whether both devices have fetch-and-add and compare-and-swap.
  bool has_atomics;
} immring_host_info;

// One operation on the peer's memory. Zero whatever it does not use.
typedef struct immring_host_transfer {
  // `sizeof(immring_host_transfer)`.
  size_t size;
  // `IMMRING_HOST_WRITE`, `IMMRING_HOST_READ`, `IMMRING_HOST_FETCH_ADD` or
  // `IMMRING_HOST_COMPARE_SWAP`.
  uint32_t operation;
  // This end's memory. An atomic needs none.
  const struct immring_host_region *region;
  // Where in the region it starts.
  size_t region_offset;
  // How many bytes to write or read.
  size_t len;
  // What `immring_host_grant_token` gave the peer.
  const void *token;
  // The token's length.
  size_t token_len;
  // Where in the grant it starts.
  uint64_t grant_offset;
  // What an atomic adds or stores.
  uint64_t operand;
  // What compare-and-swap expects.
  uint64_t expected;
  // Unless it is null, a message that the peer sees only once the transfer is done with its memory.
  // Without one, later messages may overtake the transfer.
  const void *message;
  // The message's length.
  size_t message_len;
  // Comes back in the outcome.
  void *context;
} immring_host_transfer;

// How a transfer has ended.
typedef struct immring_host_outcome {
  // Set this to `sizeof(immring_host_outcome)` first.
  size_t size;
  // The transfer's.
  void *context;
  // For an atomic that succeeded, the value that the word had before.
  uint64_t previous;
  // `IMMRING_HOST_OK`, or why it failed, which is then the thread's last error. A failed read may
  // have overwritten part of its memory.
  enum immring_host_status status;
} immring_host_outcome;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// What failed in this thread's last error, why, and what to do about it. The text is never null,
// and lasts until the thread's next error. Its wording may change.
const char *immring_host_error_text(void);

// Whether this thread's last error has ended its channel, or the attempt to make one. Messages that
// were delivered before can still be received. After any other error the channel goes on.
bool immring_host_error_is_fatal(void);

// Makes a configuration with the defaults.
enum immring_host_status immring_host_config_new(struct immring_host_config **config);

// Changes one setting. Names and values are those of `immring pipe`'s flags, such as "transport" and
// "tcp", or "ring-size" and "64KiB". Values that are out of range, or do not fit together, are
// refused when the configuration is used.
enum immring_host_status immring_host_config_set(struct immring_host_config *config,
                                                 const char *name,
                                                 const char *value);

// Puts the channels in `domain`, so that they share its regions. A peer that guesses keys can then
// reach another's ring and grants. By default each channel has a domain of its own.
enum immring_host_status immring_host_config_set_domain(struct immring_host_config *config,
                                                        const struct immring_host_domain *domain);

// Frees a configuration. What was made with it goes on.
enum immring_host_status immring_host_config_free(struct immring_host_config *config);

// Connects to `host:port`, `[v6]:port` or any form that `ss` prints, and waits until the listener has
// accepted or the connect timeout has passed. Like every call that makes an object, it stores null if
// it fails.
enum immring_host_status immring_host_connect(const char *address,
                                              const struct immring_host_config *config,
                                              struct immring_host_channel **channel);

// Starts to connect, and stores a descriptor in `fd`. Call `immring_host_connecting_finish` whenever
// that is readable. The channel keeps the same descriptor. This waits only to look a name up, and
// takes its first address.
enum immring_host_status immring_host_connecting_new(const char *address,
                                                     const struct immring_host_config *config,
                                                     struct immring_host_connecting **connecting,
                                                     int *fd);

// Stores the channel, or gives `IMMRING_HOST_AGAIN`. After that has succeeded or failed, the attempt
// can only be freed. On siw, one of these calls waits in the kernel for TCP to connect.
enum immring_host_status immring_host_connecting_finish(struct immring_host_connecting *connecting,
                                                        struct immring_host_channel **channel);

// Frees an attempt, and gives it up if it is not over.
enum immring_host_status immring_host_connecting_free(struct immring_host_connecting *connecting);

// Listens on an address. Port 0 picks a free one, and a wildcard such as `*:7471` covers every device.
enum immring_host_status immring_host_listen(const char *address,
                                             const struct immring_host_config *config,
                                             struct immring_host_listener **listener);

// Stores the address that it listens on, which lasts as long as the listener.
enum immring_host_status immring_host_listener_address(const struct immring_host_listener *listener,
                                                       const char **address);

// Stores the listener's descriptor. Accept until `IMMRING_HOST_AGAIN`, and then wait for this to
// become readable. Do not read or close it.
enum immring_host_status immring_host_listener_fd(const struct immring_host_listener *listener,
                                                  int *fd);

// Waits until one peer's handshake has succeeded or failed. A failure concerns that peer alone: the
// listener goes on. Handshakes advance only within this call.
enum immring_host_status immring_host_accept(const struct immring_host_listener *listener,
                                             int timeout_ms,
                                             struct immring_host_channel **channel);

// Stops listening. Channels that were accepted go on.
enum immring_host_status immring_host_listener_free(struct immring_host_listener *listener);

// Fills `info` in.
enum immring_host_status immring_host_channel_info(struct immring_host_channel *channel,
                                                   struct immring_host_info *info);

// Waits until some of `interest` is ready, and stores what is. A call that would fail counts as ready.
enum immring_host_status immring_host_wait(struct immring_host_channel *channel,
                                           uint32_t interest,
                                           int timeout_ms,
                                           uint32_t *ready);

// Prepares to sleep on the channel's descriptor, and stores what of `interest` is ready already. If
// that is nothing, the descriptor becomes readable when this changes or the channel needs attention.
//
// Make this the last call on the channel before each sleep, and call it again after every wake-up.
// Wait for reading only, whatever the interest. Level and edge triggering both work.
enum immring_host_status immring_host_arm(struct immring_host_channel *channel,
                                          uint32_t interest,
                                          uint32_t *ready);

// Ends this direction behind the messages already committed, and waits until the peer's device has
// them all. The direction is ended even if the wait is cut short. Receiving goes on.
enum immring_host_status immring_host_shutdown(struct immring_host_channel *channel,
                                               int timeout_ms);

// Releases the last message, shuts down, and waits for the peer to do the same. Success means that
// each end has consumed all of the other's messages. After `IMMRING_HOST_AGAIN`, a timeout, or
// `IMMRING_HOST_UNREAD` and receiving, call it again. The channel still has to be freed.
enum immring_host_status immring_host_close(struct immring_host_channel *channel, int timeout_ms);

// Cuts the channel. Any thread may call this, even during another's call, which then gives
// `IMMRING_HOST_ABORTED` in place of waiting. Otherwise the next call that would wait does. The peer
// sees a disconnection.
enum immring_host_status immring_host_abort(struct immring_host_channel *channel);

// Frees a channel, and ends its transfers. Unless it has been closed, the peer sees a disconnection,
// and messages that are still on their way may be lost.
enum immring_host_status immring_host_channel_free(struct immring_host_channel *channel);

// Sends one message, behind any that were committed. After `IMMRING_HOST_AGAIN`, or an error that is
// not fatal, it has not been queued. `data` may be null if `len` is zero.
enum immring_host_status immring_host_send(struct immring_host_channel *channel,
                                           const void *data,
                                           size_t len,
                                           int timeout_ms);

// Reserves room for a message of up to `len` bytes, and stores where to write it in `data`. Commit or
// cancel it before sending anything else.
enum immring_host_status immring_host_reserve(struct immring_host_channel *channel,
                                              size_t len,
                                              int timeout_ms,
                                              void **data);

// Queues the first `len` bytes of the reservation as a message. Queued messages go out together at the
// next flush, or sooner. More than was reserved is refused, and leaves the reservation open.
enum immring_host_status immring_host_commit(struct immring_host_channel *channel,
                                             size_t len);

// Gives the reservation up, and sends nothing.
enum immring_host_status immring_host_cancel(struct immring_host_channel *channel);

// Sends the queued messages, and whatever is due back to the peer. Repeat it until it succeeds before
// you leave the channel alone.
enum immring_host_status immring_host_flush(struct immring_host_channel *channel,
                                            int timeout_ms);

// Releases the previous message, and stores the next one's place and length. `IMMRING_HOST_END`
// follows the last. After a failure, what was delivered before it comes first.
//
// The bytes lie where the peer can write: copy whatever has to be validated.
enum immring_host_status immring_host_receive(struct immring_host_channel *channel,
                                              int timeout_ms,
                                              const void **data,
                                              size_t *len);

// Gives the last message's room back, ahead of the next receive or the close. Without a message it
// does nothing.
enum immring_host_status immring_host_release(struct immring_host_channel *channel);

// Makes a domain for `immring_host_config_set_domain`, on the transport that `config` names. On RDMA
// it belongs to the device that `config` names, or else the one with the address `local`, or
// else the only one.
enum immring_host_status immring_host_domain_new(const char *local,
                                                 const struct immring_host_config *config,
                                                 struct immring_host_domain **domain);

// Stores a new handle, to be freed, for the domain that a channel is in.
enum immring_host_status immring_host_channel_domain(struct immring_host_channel *channel,
                                                     struct immring_host_domain **domain);

// Frees a handle. The domain lasts for as long as anything is in it.
enum immring_host_status immring_host_domain_free(struct immring_host_domain *domain);

// Registers `len` bytes without copying them. They must stay valid until `immring_host_region_free`
// has succeeded. `flags` is zero or `IMMRING_HOST_READ_ONLY`.
enum immring_host_status immring_host_region_new(const struct immring_host_domain *domain,
                                                 void *memory,
                                                 size_t len,
                                                 uint32_t flags,
                                                 struct immring_host_region **region);

// Ends a registration. On success no device can reach the memory any more.
//
// `IMMRING_HOST_BUSY` leaves the region as it was: free its grants, and finish its transfers or free
// their channels. After `IMMRING_HOST_DEVICE_FAILED` the region is gone, but its memory must never be
// freed or reused.
enum immring_host_status immring_host_region_free(struct immring_host_region *region);

// Opens `len` bytes from `offset` of a region to the peers of its domain's channels. `rights` is any
// of `IMMRING_HOST_GRANT_WRITE`, `IMMRING_HOST_GRANT_READ` and `IMMRING_HOST_GRANT_ATOMIC`.
enum immring_host_status immring_host_grant_new(const struct immring_host_region *region,
                                                size_t offset,
                                                size_t len,
                                                uint32_t rights,
                                                struct immring_host_grant **grant);

// Stores the place and length of what the peer needs for its transfers, to be sent in any message.
// The bytes last as long as the grant.
enum immring_host_status immring_host_grant_token(const struct immring_host_grant *grant,
                                                  const void **token,
                                                  size_t *len);

// Revokes a grant, and frees it even if that fails. A transfer that the peer starts with its token
// from now on touches nothing, and ends the channel.
enum immring_host_status immring_host_grant_free(struct immring_host_grant *grant);

// Queues a transfer. Leave its part of the region alone until `immring_host_finish` has reported it.
// This waits only for room for the message, or while 16 earlier transfers wait for the device. Unless
// it succeeds, nothing has been queued.
enum immring_host_status immring_host_start(struct immring_host_channel *channel,
                                            const struct immring_host_transfer *transfer,
                                            int timeout_ms);

// Waits for the oldest transfer to succeed or fail, and fills `outcome` in. `IMMRING_HOST_END` means
// that none is outstanding. If one fails, so do the channel and all later ones.
enum immring_host_status immring_host_finish(struct immring_host_channel *channel,
                                             int timeout_ms,
                                             struct immring_host_outcome *outcome);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* IMMRING_HOST_H */
