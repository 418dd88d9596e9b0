/* Measures rows as ../src/meter.rs does, which describes the method. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "mlx5_model.h"

#define BURST 32
#define BURSTS_PER_SLICE 32

#define MUST(condition)                                                     \
	do {                                                                \
		if (__builtin_expect(!(condition), 0)) {                    \
			fprintf(stderr, "failed: %s\n", #condition);        \
			exit(1);                                            \
		}                                                           \
	} while (0)

typedef void work(void);

static double slice_nanos;

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1e9 + time.tv_nsec;
}

static void settle(void)
{
	while (mlx5_model_step())
		;
}

__attribute__((noipa)) void metered(work *burst)
{
	burst();
	__asm__ volatile(""); /* No tail call, so that callgrind sees this function return. */
}

__attribute__((noipa)) void row_done(void)
{
	__asm__ volatile("");
}

static void measure(work *burst)
{
	double start = now();

	metered(burst);
	slice_nanos += now() - start;
}

static int by_value(const void *a, const void *b)
{
	return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

/* Repeats `round`, which measures one burst, for about `operations`. */
static void row(const char *name, long operations, work *round)
{
	long per_slice = BURST * BURSTS_PER_SLICE, count = (operations + per_slice - 1) / per_slice;
	double *slices = calloc(count, sizeof *slices);

	for (long slice = 0; slice < count; slice++) {
		slice_nanos = 0;
		for (int burst = 0; burst < BURSTS_PER_SLICE; burst++)
			round();
		slices[slice] = slice_nanos / per_slice;
	}
	qsort(slices, count, sizeof *slices, by_value);
	printf("%s %ld %f\n", name, count * per_slice, slices[count / 2]);
	row_done();
	free(slices);
}
