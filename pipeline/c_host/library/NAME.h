/* A compiled PyTorch program. It needs the CUDA driver, and cuBLAS if it has matrix products.
 *
 * load, output_sizes, workspace_size, run and seed return 0 on success. Otherwise NAME_error()
 * gives the cause. Any thread may call any function. */
#ifndef PIPELINE_NAME_H
#define PIPELINE_NAME_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef PIPELINE_ABI_VERSION /* the headers of all programs share these */
#define PIPELINE_ABI_VERSION 1
#define PIPELINE_MAX_RANK 8

enum pipeline_dtype {
  PIPELINE_BOOL = 1,
  PIPELINE_INT8 = 2,
  PIPELINE_INT16 = 3,
  PIPELINE_INT32 = 4,
  PIPELINE_INT64 = 5,
  PIPELINE_UINT8 = 6,
  PIPELINE_UINT16 = 7,
  PIPELINE_UINT32 = 8,
  PIPELINE_UINT64 = 9,
  PIPELINE_FLOAT8_E4M3FN = 10,
  PIPELINE_FLOAT8_E5M2 = 11,
  PIPELINE_FLOAT16 = 12,
  PIPELINE_BFLOAT16 = 13,
  PIPELINE_FLOAT32 = 14,
  PIPELINE_FLOAT64 = 15
};

/* A contiguous, row-major tensor in the GPU's memory, at an address that is a multiple of 16. */
typedef struct pipeline_tensor {
  void *data;
  int32_t dtype; /* a pipeline_dtype */
  int32_t rank;
  int64_t sizes[PIPELINE_MAX_RANK];
} pipeline_tensor;
#endif

typedef struct NAME_program NAME_program;

#pragma GCC visibility push(default)

/* Puts the kernels and weights on GPU number `device`, in its primary context, which the CUDA
 * runtime uses too. If `weights` is NULL, the file is NAME.weights beside this library. */
int NAME_load(const char *weights, int device, NAME_program **program);

/* Waits for the GPU, and releases all that load took. NULL is allowed. */
void NAME_free(NAME_program *program);

/* The cause of this thread's last failure. The text lasts until its next one. */
const char *NAME_error(void);

int NAME_input_count(void);
int NAME_output_count(void);

/* A pipeline_dtype, or 0 if there is no such input or output. */
int NAME_input_dtype(int index);
int NAME_output_dtype(int index);

/* Sets each output's dtype, rank and sizes. These two functions ignore `data` and need no GPU. */
int NAME_output_sizes(const pipeline_tensor *inputs, pipeline_tensor *outputs);
int NAME_workspace_size(const pipeline_tensor *inputs, size_t *bytes);

/* Queues the program on `stream`, a CUstream or cudaStream_t, and returns without waiting.
 * `workspace` is GPU memory at a multiple of 256, which runs that overlap in time cannot share. */
int NAME_run(NAME_program *program, const pipeline_tensor *inputs, const pipeline_tensor *outputs,
             void *workspace, size_t workspace_bytes, void *stream);

/* The runs that follow on `stream` draw the random numbers of this seed, each run new ones. Until
 * then the seed is one from the operating system. A program that draws none ignores it. */
int NAME_seed(NAME_program *program, uint64_t seed, void *stream);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif
#endif
