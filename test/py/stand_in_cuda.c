/* A CUDA driver and a cuBLAS on the CPU. NVIDIA's own headers type them, so they check what the
 * library's driver.h assumes. Python provides memory, kernels and products. */
#define _GNU_SOURCE
#define __CUDA_FP16_H__ /* these two headers need a whole toolkit, and only C++ uses them */
#define __CUDA_BF16_H__
#include <cublasLt.h>
#include <cublas_v2.h>
#include <cuda.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"

#define SAME(a, b) _Static_assert((long)(a) == (long)(b), #a)
SAME(sizeof(LaunchConfig), sizeof(CUlaunchConfig));
SAME(sizeof(LaunchAttribute), sizeof(CUlaunchAttribute));
SAME(offsetof(LaunchAttribute, value), offsetof(CUlaunchAttribute, value));
SAME(FUNCTION_MAX_SHARED_BYTES, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
SAME(BLAS_F16, CUDA_R_16F);
SAME(BLAS_BF16, CUDA_R_16BF);
SAME(BLAS_F32, CUDA_R_32F);
SAME(BLAS_F64, CUDA_R_64F);
SAME(BLAS_NOT_SUPPORTED, CUBLAS_STATUS_NOT_SUPPORTED);
SAME(sizeof(Heuristic), sizeof(cublasLtMatmulHeuristicResult_t));
SAME(LT_WORKSPACE_BYTES, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
SAME(LT_REDUCTIONS, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK);
SAME(LT_FULL_PRECISION_SUMS, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);

int (*on_event)(const char *name, const int64_t *values, int64_t *result);
int capability = 90, version = 13000, has_epilogues = 1, held, entered;
char opened[32]; /* the name of the last library */
static void *blas_stream;

#define ASK(name, result, ...) on_event(name, (int64_t[]){__VA_ARGS__}, (int64_t *)result)
#define NUMBER(pointer) ((int64_t)(pointer))
#define IN_CONTEXT(status) (entered > 0 ? (status) : CUDA_ERROR_INVALID_CONTEXT)

/* The library under test is compiled to call this in place of dlopen. */
void *open_stand_in(const char *name, int flags) {
  Dl_info self;
  strcpy(opened, name);
  return dladdr(&held, &self) ? dlopen(self.dli_fname, flags) : NULL;
}

CUresult cuDriverGetVersion(int *to) { return *to = version, 0; }
CUresult cuInit(unsigned flags) { return 0; }
CUresult cuGetErrorString(CUresult error, const char **text) { return *text = "stand-in", 0; }
CUresult cuDeviceGet(CUdevice *device, int number) { return *device = number, number ? 101 : 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *to, CUdevice d) { return *to = (void *)1, held++, 0; }
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return held--, 0; }
CUresult cuCtxPushCurrent(CUcontext context) { return entered++, 0; }
CUresult cuCtxPopCurrent(CUcontext *context) { return entered--, 0; }
CUresult cuCtxSynchronize(void) { return IN_CONTEXT(0); }
CUresult cuModuleUnload(CUmodule module) { return held--, 0; }
CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute which, int value) { return 0; }
CUresult cuMemFree(CUdeviceptr address) { return held--, 0; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
  if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return *value = capability / 10, 0;
  if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) return *value = capability % 10, 0;
  if (which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) return *value = 3, 0;
  if (which == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR) return *value = 65536, 0;
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  return *module = (CUmodule)image, held++, IN_CONTEXT(0);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  return ASK("function", function, NUMBER(module), NUMBER(name));
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
  return held++, IN_CONTEXT(ASK("allocate", address, bytes));
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) {
  return memcpy((void *)to, from, bytes), IN_CONTEXT(0);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t count, CUstream stream) {
  return memset((void *)to, byte, count), IN_CONTEXT(0);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned word, size_t count, CUstream stream) {
  return *(unsigned *)to = word, IN_CONTEXT(count != 1);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
  return cuMemcpyHtoD(to, from, bytes);
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) {
  return memcpy(to, (void *)from, bytes), IN_CONTEXT(0);
}

CUresult cuStreamSynchronize(CUstream stream) { return IN_CONTEXT(0); }
CUresult cuStreamDestroy(CUstream stream) { return held--, 0; }
CUresult cuGraphDestroy(CUgraph graph) { return held--, 0; }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return held--, 0; }

CUresult cuStreamCreate(CUstream *to, unsigned flags) {
  return held++, IN_CONTEXT(flags != CU_STREAM_NON_BLOCKING || ASK("stream", to, 0));
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  int64_t answer = 0;
  int failure = ASK("is_capturing", &answer, NUMBER(stream));
  return *status = answer, failure;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return mode != CU_STREAM_CAPTURE_MODE_RELAXED || ASK("begin_capture", NULL, NUMBER(stream));
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
  return held++, ASK("end_capture", graph, NUMBER(stream));
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *to, CUgraph graph, unsigned long long flags) {
  return *to = (void *)graph, held++, IN_CONTEXT(flags);
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  return IN_CONTEXT(ASK("replay", NULL, NUMBER(graph), NUMBER(stream)));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **arguments, void **extra) {
  int early = c->numAttrs && c->attrs->value.programmaticStreamSerializationAllowed == 1 &&
              c->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  return IN_CONTEXT(ASK("launch", NULL, NUMBER(f), NUMBER(arguments), NUMBER(c->hStream), early,
                        c->blockDimX * c->blockDimY * c->blockDimZ, c->sharedMemBytes, c->gridDimX,
                        c->gridDimY, c->gridDimZ));
}

cublasStatus_t cublasCreate(cublasHandle_t *to) { return *to = (void *)1, held++, !entered; }
cublasStatus_t cublasDestroy(cublasHandle_t handle) { return held--, 0; }
cublasStatus_t cublasSetStream(cublasHandle_t h, cudaStream_t s) { return blas_stream = s, 0; }
cublasStatus_t cublasSetWorkspace(cublasHandle_t h, void *at, size_t n) { return NUMBER(at) % 256; }

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  return mode != CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
}

cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t ta, cublasOperation_t tb, int m, int n, int k,
    const void *alpha, const void *a, cudaDataType a_type, int lda, long long a_step, const void *b,
    cudaDataType b_type, int ldb, long long b_step, const void *beta, void *c, cudaDataType type,
    int ldc, long long c_step, int batch, cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
  if (a_type != type || b_type != type || algorithm != CUBLAS_GEMM_DEFAULT || !entered ||
      compute != (type == CUDA_R_64F ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F))
    return CUBLAS_STATUS_INVALID_VALUE;
  return ASK("product", NULL, NUMBER(blas_stream), type, batch, m, n, k, NUMBER(alpha),
             NUMBER(beta), NUMBER(a), ta == CUBLAS_OP_T, lda, a_step, NUMBER(b), tb == CUBLAS_OP_T,
             ldb, b_step, NUMBER(c), 0, ldc, c_step, 0, 0);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t ta, cublasOperation_t tb,
                            int m, int n, int k, const void *alpha, const void *a,
                            cudaDataType a_type, int lda, const void *b, cudaDataType b_type,
                            int ldb, const void *beta, void *c, cudaDataType type, int ldc,
                            cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
  return cublasGemmStridedBatchedEx(handle, ta, tb, m, n, k, alpha, a, a_type, lda, 0, b, b_type,
                                    ldb, 0, beta, c, type, ldc, 0, 1, compute, algorithm);
}

/* An object of cuBLASLt is an array of its attributes. */
#define FIELDS(object) ((int64_t *)(object))
#define CREATE(to) (*(void **)(to) = calloc(64, sizeof(int64_t)), held++, 0)
#define DESTROY(object) (free(object), held--, 0)

cublasStatus_t cublasLtCreate(cublasLtHandle_t *to) { return CREATE(to); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return DESTROY(handle); }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t x) { return DESTROY(x); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t x) { return DESTROY(x); }
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *to) { return CREATE(to); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t x) { return DESTROY(x); }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *to, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  return compute != CUBLAS_COMPUTE_32F || scale != CUDA_R_32F || CREATE(to);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *to, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
  int status = CREATE(to);
  return memcpy(*to, (int64_t[]){type, rows, columns, leading}, 32), status;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t x,
                                              cublasLtMatmulDescAttributes_t which,
                                              const void *value, size_t size) {
  return memcpy(FIELDS(x) + which, value, size),
         size != (which == CUBLASLT_MATMUL_DESC_BIAS_POINTER ? 8 : 4);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t x,
                                                    cublasLtMatmulPreferenceAttributes_t which,
                                                    const void *value, size_t size) {
  return memcpy(FIELDS(x) + which, value, size),
         size != (which == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES ? 8 : 4);
}

/* The algorithm that it finds holds the alignments that it was promised. */
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t a,
    cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
    cublasLtMatmulPreference_t wishes, int count, cublasLtMatmulHeuristicResult_t results[],
    int *found) {
  results->algo.data[0] = FIELDS(wishes)[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES];
  results->algo.data[1] = FIELDS(wishes)[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES];
  results->algo.data[2] = FIELDS(wishes)[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES];
  results->algo.data[3] = FIELDS(wishes)[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES];
  return (*found = has_epilogues) ? 0 : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void *alpha, const void *a, cublasLtMatrixLayout_t a_layout,
                              const void *b, cublasLtMatrixLayout_t b_layout, const void *beta,
                              const void *c, cublasLtMatrixLayout_t c_layout, void *d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t *algorithm,
                              void *workspace, size_t bytes, cudaStream_t stream) {
  const int64_t *set = FIELDS(operation), *A = FIELDS(a_layout), *B = FIELDS(b_layout),
                *D = FIELDS(d_layout), addresses[] = {NUMBER(a), NUMBER(b), NUMBER(c), NUMBER(d)};
  int ta = set[CUBLASLT_MATMUL_DESC_TRANSA] == CUBLAS_OP_T;
  int tb = set[CUBLASLT_MATMUL_DESC_TRANSB] == CUBLAS_OP_T;
  int64_t m = A[1 + ta], k = A[2 - ta], n = B[2 - tb], epilogue = set[CUBLASLT_MATMUL_DESC_EPILOGUE];
  int activation = epilogue == CUBLASLT_EPILOGUE_RELU_BIAS   ? 1
                   : epilogue == CUBLASLT_EPILOGUE_GELU_BIAS ? 2
                                                             : 0;
  for (int i = 0; i < 4; i++)
    if (addresses[i] % algorithm->data[i]) return CUBLAS_STATUS_INVALID_VALUE;
  if (B[1 + tb] != k || D[1] != m || D[2] != n || A[0] != D[0] || B[0] != D[0] || !entered ||
      (!activation && epilogue != CUBLASLT_EPILOGUE_BIAS) || NUMBER(workspace) % 256)
    return CUBLAS_STATUS_INVALID_VALUE;
  return ASK("product", NULL, NUMBER(stream), D[0], 1, m, n, k, NUMBER(alpha), NUMBER(beta),
             NUMBER(a), ta, A[3], 0, NUMBER(b), tb, B[3], 0, NUMBER(d), 0, D[3], 0,
             set[CUBLASLT_MATMUL_DESC_BIAS_POINTER], activation);
}
