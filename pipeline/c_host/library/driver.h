/* The part of the CUDA driver's and cuBLAS's binary interfaces that the library uses. Both are
 * opened at load, so a build needs no CUDA toolkit. */
#ifndef PIPELINE_DRIVER_H
#define PIPELINE_DRIVER_H

#include <stddef.h>
#include <stdint.h>

typedef uint64_t Address;

enum {
  DEVICE_MAJOR = 75, /* CUdevice_attribute */
  DEVICE_MINOR = 76,
  DEVICE_MULTIPROCESSORS = 16,
  DEVICE_SHARED_BYTES = 81,      /* of each multiprocessor */
  FUNCTION_MAX_SHARED_BYTES = 8, /* CUfunction_attribute */
  LAUNCH_EARLY = 6,              /* CUlaunchAttributeID: programmatic stream serialization */
  STREAM_NON_BLOCKING = 1,       /* CUstream_flags */
  CAPTURE_RELAXED = 2,           /* CUstreamCaptureMode */
  BLAS_NOT_SUPPORTED = 15,       /* cublasStatus_t */
  BLAS_F32 = 0,                  /* cudaDataType */
  BLAS_F64 = 1,
  BLAS_F16 = 2,
  BLAS_BF16 = 14,
  BLAS_COMPUTE_F32 = 68, /* cublasComputeType_t */
  BLAS_COMPUTE_F64 = 70,
  BLAS_FULL_PRECISION_SUMS = 16, /* cublasMath_t */
  BLAS_DEFAULT_ALGORITHM = -1,
  LT_TRANSPOSE_A = 3, /* cublasLtMatmulDescAttributes_t */
  LT_TRANSPOSE_B = 4,
  LT_EPILOGUE = 7,
  LT_BIAS = 8,
  LT_WORKSPACE_BYTES = 1, /* cublasLtMatmulPreferenceAttributes_t */
  LT_REDUCTIONS = 3,
  LT_ALIGNMENT_A = 5,
  LT_ALIGNMENT_B = 6,
  LT_ALIGNMENT_C = 7,
  LT_ALIGNMENT_D = 8,
  LT_FULL_PRECISION_SUMS = 2, /* cublasLtReductionScheme_t */
  EPILOGUE_BIAS = 4,          /* cublasLtEpilogue_t */
  EPILOGUE_RELU = 6,
  EPILOGUE_GELU = 36
};

typedef struct { /* cublasLtMatmulHeuristicResult_t */
  uint64_t algorithm[8], rest[4];
} Heuristic;

typedef struct { /* CUlaunchAttribute */
  int id;
  _Alignas(8) int value[16];
} LaunchAttribute;

typedef struct { /* CUlaunchConfig */
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
  LaunchAttribute *attributes;
  unsigned attribute_count;
} LaunchConfig;

#define DRIVER_FUNCTIONS(F)                                           \
  F(cuInit, unsigned)                                                 \
  F(cuGetErrorString, int, const char **)                             \
  F(cuDeviceGet, int *, int)                                          \
  F(cuDeviceGetAttribute, int *, int, int)                            \
  F(cuDevicePrimaryCtxRetain, void **, int)                           \
  F(cuDevicePrimaryCtxRelease_v2, int)                                \
  F(cuCtxPushCurrent_v2, void *)                                      \
  F(cuCtxPopCurrent_v2, void **)                                      \
  F(cuCtxSynchronize, void)                                           \
  F(cuModuleLoadData, void **, const void *)                          \
  F(cuModuleGetFunction, void **, void *, const char *)               \
  F(cuModuleUnload, void *)                                           \
  F(cuFuncSetAttribute, void *, int, int)                             \
  F(cuMemAlloc_v2, Address *, size_t)                                 \
  F(cuMemFree_v2, Address)                                            \
  F(cuMemcpyHtoD_v2, Address, const void *, size_t)                   \
  F(cuMemsetD8Async, Address, unsigned char, size_t, void *)          \
  F(cuLaunchKernelEx, const LaunchConfig *, void *, void **, void **) \
  F(cuMemsetD32Async, Address, unsigned, size_t, void *)              \
  F(cuStreamCreate, void **, unsigned)                                \
  F(cuStreamDestroy_v2, void *)                                       \
  F(cuStreamIsCapturing, void *, int *)                               \
  F(cuStreamBeginCapture_v2, void *, int)                             \
  F(cuStreamEndCapture, void *, void **)                              \
  F(cuGraphInstantiateWithFlags, void **, void *, unsigned long long) \
  F(cuGraphLaunch, void *, void *)                                    \
  F(cuGraphDestroy, void *)                                           \
  F(cuGraphExecDestroy, void *)

#define BLAS_FUNCTIONS(F)                                                                         \
  F(cublasCreate_v2, void **)                                                                     \
  F(cublasDestroy_v2, void *)                                                                     \
  F(cublasSetMathMode, void *, int)                                                               \
  F(cublasSetStream_v2, void *, void *)                                                           \
  F(cublasSetWorkspace_v2, void *, void *, size_t)                                                \
  F(cublasGemmEx, void *, int, int, int, int, int, const void *, const void *, int, int,          \
    const void *, int, int, const void *, void *, int, int, int, int)                             \
  F(cublasGemmStridedBatchedEx, void *, int, int, int, int, int, const void *, const void *, int, \
    int, long long, const void *, int, int, long long, const void *, void *, int, int,            \
    long long, int, int, int)                                                                     \
  F(cublasLtCreate, void **)                                                                      \
  F(cublasLtDestroy, void *)                                                                      \
  F(cublasLtMatmulDescCreate, void **, int, int)                                                  \
  F(cublasLtMatmulDescSetAttribute, void *, int, const void *, size_t)                            \
  F(cublasLtMatmulDescDestroy, void *)                                                            \
  F(cublasLtMatrixLayoutCreate, void **, int, uint64_t, uint64_t, int64_t)                        \
  F(cublasLtMatrixLayoutDestroy, void *)                                                          \
  F(cublasLtMatmulPreferenceCreate, void **)                                                      \
  F(cublasLtMatmulPreferenceSetAttribute, void *, int, const void *, size_t)                      \
  F(cublasLtMatmulPreferenceDestroy, void *)                                                      \
  F(cublasLtMatmulAlgoGetHeuristic, void *, void *, void *, void *, void *, void *, void *, int,  \
    Heuristic *, int *)                                                                           \
  F(cublasLtMatmul, void *, void *, const void *, const void *, void *, const void *, void *,     \
    const void *, const void *, void *, void *, void *, const void *, void *, size_t, void *)

#define AS_FIELD(name, ...) int (*name)(__VA_ARGS__);
typedef struct {
  int (*cuDriverGetVersion)(int *);
  DRIVER_FUNCTIONS(AS_FIELD)
  BLAS_FUNCTIONS(AS_FIELD)
} Driver;

#endif
