/* A CUDA driver and a cuBLAS on the CPU. NVIDIA's own headers type them, so they check what the
 * library's driver.h assumes. Python provides memory, kernels and products. */
#define _GNU_SOURCE
#define __CUDA_FP16_H__ /* these two headers need a whole toolkit, and only C++ uses them */
#define __CUDA_BF16_H__
#include <cublas_v2.h>
#include <cuda.h>
#include <dlfcn.h>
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

int (*on_event)(const char *name, const int64_t *values, int64_t *result);
int capability = 90, held, entered;
static void *blas_stream;

#define ASK(name, result, ...) on_event(name, (int64_t[]){__VA_ARGS__}, (int64_t *)result)
#define NUMBER(pointer) ((int64_t)(pointer))
#define IN_CONTEXT(status) (entered > 0 ? (status) : CUDA_ERROR_INVALID_CONTEXT)

/* The library under test is compiled to call this in place of dlopen. */
void *open_stand_in(const char *name, int flags) {
  Dl_info self;
  return dladdr(&held, &self) ? dlopen(self.dli_fname, flags) : NULL;
}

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
             ldb, b_step, NUMBER(c), 0, ldc, c_step);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t ta, cublasOperation_t tb,
                            int m, int n, int k, const void *alpha, const void *a,
                            cudaDataType a_type, int lda, const void *b, cudaDataType b_type,
                            int ldb, const void *beta, void *c, cudaDataType type, int ldc,
                            cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
  return cublasGemmStridedBatchedEx(handle, ta, tb, m, n, k, alpha, a, a_type, lda, 0, b, b_type,
                                    ldb, 0, beta, c, type, ldc, 0, 1, compute, algorithm);
}
