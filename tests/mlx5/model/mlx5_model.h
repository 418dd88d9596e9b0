/*
 * Controls the mlx5 model from a program that runs on it.
 *
 * The preloaded library defines these, so they are weak: link with -fPIE and
 * nothing else. They are null when the program is not on the model. Those that
 * take a queue's number return -1 if it names nothing in this process.
 */
#ifndef MLX5_MODEL_H
#define MLX5_MODEL_H

#include <stddef.h>
#include <stdint.h>

#define MLX5_MODEL_API __attribute__((weak))

enum mlx5_model_queue { MLX5_MODEL_SEND, MLX5_MODEL_RECEIVE };

enum mlx5_model_counter {
	MLX5_MODEL_REQUESTS,
	MLX5_MODEL_BYTES,
	MLX5_MODEL_RECEIVES,
	MLX5_MODEL_COMPLETIONS,
	MLX5_MODEL_EVENTS,
	MLX5_MODEL_RNR_NAKS,
	MLX5_MODEL_COMMANDS,
};

enum mlx5_model_region {
	/* By queue pair number. */
	MLX5_MODEL_SEND_RING,
	MLX5_MODEL_RECEIVE_RING,
	MLX5_MODEL_QP_RECORD,
	MLX5_MODEL_DOORBELLS,
	/* By completion queue number. */
	MLX5_MODEL_CQ_RING,
	MLX5_MODEL_CQ_RECORD,
	MLX5_MODEL_ARM_REGISTER,
};

/* Runs the NIC once. Returns 1 if anything happened. */
MLX5_MODEL_API int mlx5_model_step(void);
/* Stops or restarts the NIC's thread. No other thread may be posting. */
MLX5_MODEL_API void mlx5_model_set_stepped(int stepped);
/* Removes the device, or brings it back. Returns -1 if it is so already. */
MLX5_MODEL_API int mlx5_model_set_present(int present);
/* From now on a violation does not end the run, provided that it is taken. */
MLX5_MODEL_API void mlx5_model_expect_violations(void);
/* Copies out the oldest violation's name. Returns 0 if there is none. */
MLX5_MODEL_API int mlx5_model_take_violation(char name[64]);
MLX5_MODEL_API uint64_t mlx5_model_count(enum mlx5_model_counter counter);
/* The next WQE that the queue uses fails with this syndrome. */
MLX5_MODEL_API int mlx5_model_inject_error(uint32_t qpn, enum mlx5_model_queue queue, uint8_t syndrome);
/* Sends are checked and completed, but not executed. */
MLX5_MODEL_API int mlx5_model_dry_run(uint32_t qpn);
/* Writes the next completion. The model sets its owner bit. */
MLX5_MODEL_API int mlx5_model_push_cqe(uint32_t cqn, const uint8_t cqe[64]);
/* Gives the user index, then the send and receive completion queue numbers. */
MLX5_MODEL_API int mlx5_model_describe_qp(uint32_t qpn, uint32_t numbers[3]);
/* Copies up to capacity bytes of a region, and returns its whole length. */
MLX5_MODEL_API long mlx5_model_peek(enum mlx5_model_region region, uint32_t number, void *out, size_t capacity);

#endif
