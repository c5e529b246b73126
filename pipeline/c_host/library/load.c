/* Brings a program onto a GPU, and takes it off again. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* for dladdr */
#endif
#include <dlfcn.h>
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>

#include "host.h"

enum { CHUNK_BYTES = 8 << 20 };
enum { CUDA_FOR_GRAPHS = 12030 }; /* the first whose graphs can hold kernels that start early */

static void find(Call *c, void *library, const char *name, void *field) {
  void *function = dlsym(library, name);
  if (!function) fail(c, "CUDA is too old: it lacks %s", name);
  memcpy(field, &function, sizeof function);
}

#define FIND(name, ...) find(c, library, #name, &c->program->driver.name);

/* Neither library is ever closed, since both leave threads and exit handlers behind. */
static bool open_driver(Call *c) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  int *version = &c->program->cuda_version;
  if (!library) {
    fail(c, "cannot open the CUDA driver: %s", dlerror());
    return false;
  }
  FIND(cuDriverGetVersion, int *)
  if (!c->failed) c->program->driver.cuDriverGetVersion(version);
  if (*version < 1000 * description.least_cuda)
    fail(c, "the NVIDIA driver supports CUDA %d.%d, but this program needs %d.0: install %s",
         *version / 1000, *version % 1000 / 10, description.least_cuda, description.least_driver);
  DRIVER_FUNCTIONS(FIND)
  return !c->failed;
}

static void open_blas(Call *c) {
  bool takes_13 = c->program->cuda_version >= 13000;
  void *library = takes_13 ? dlopen("libcublas.so.13", RTLD_NOW) : NULL, *handle = NULL;
  if (!library) library = dlopen("libcublas.so.12", RTLD_NOW);
  if (!library) {
    fail(c, "cannot open cuBLAS %s, which must be on the library path: %s",
         takes_13 ? "13 or 12" : "12 (13 needs driver 580 or newer)", dlerror());
    return;
  }
  BLAS_FUNCTIONS(FIND) /* those of cuBLASLt are in a library that this one loads */
  if (c->failed) return;
  int status = c->program->driver.cublasCreate_v2(&handle);
  if (!status) {
    c->program->blas = handle;
    status = c->program->driver.cublasSetMathMode(handle, BLAS_FULL_PRECISION_SUMS);
  }
  if (!status) status = c->program->driver.cublasLtCreate(&handle);
  if (!status) c->program->lt = handle;
  if (status) fail(c, "cuBLAS error %d while starting cuBLAS", status);
}

static bool open_device(Call *c, int number) {
  NAME_program *program = c->program;
  const Driver *driver = &program->driver;
  int major = 0, minor = 0;
  char gpu[32];
  snprintf(gpu, sizeof gpu, "GPU %d", number);
  int status = driver->cuInit(0);
  if (!status) status = driver->cuDeviceGet(&program->device, number);
  if (!status) status = driver->cuDeviceGetAttribute(&major, DEVICE_MAJOR, program->device);
  if (!status) status = driver->cuDeviceGetAttribute(&minor, DEVICE_MINOR, program->device);
  if (!status)
    status = driver->cuDeviceGetAttribute(&program->multiprocessors, DEVICE_MULTIPROCESSORS,
                                          program->device);
  if (!status)
    status =
        driver->cuDeviceGetAttribute(&program->shared_bytes, DEVICE_SHARED_BYTES, program->device);
  if (!succeeded(c, status, "finding", gpu)) return false;
  if (major * 10 + minor != description.capability) {
    fail(c, "the program was compiled for sm_%d, but %s is sm_%d%d: export it for that target",
         description.capability, gpu, major, minor);
    return false;
  }
  void *context = NULL;
  if (succeeded(c, driver->cuDevicePrimaryCtxRetain(&context, program->device), "opening", gpu))
    program->context = context;
  return !c->failed;
}

static void load_kernel(Call *c, int index) {
  const Driver *driver = &c->program->driver;
  const Binary *binary = &binaries[index];
  void *module = NULL, *function = NULL;
  if (!succeeded(c, driver->cuModuleLoadData(&module, binary->cubin), "loading", binary->name))
    return;
  int status = driver->cuModuleGetFunction(&function, module, binary->name);
  int most = (int)spreading_bytes(c->program, binary, 2);
  if (!status) status = driver->cuFuncSetAttribute(function, FUNCTION_MAX_SHARED_BYTES, most);
  c->program->kernels[index].module = module;
  c->program->kernels[index].function = function;
  succeeded(c, status, "loading", binary->name);
}

/* zlib's CRC-32, a word at a time. Table k gives the effect of a byte that k others follow. */
static uint32_t crc_of(uint32_t crc, const uint64_t *words, size_t count) {
  uint32_t tables[8][256];
  for (uint32_t byte = 0; byte < 256; byte++) {
    uint32_t value = byte;
    for (int k = 0; k < 8; k++) {
      for (int bit = 0; bit < 8; bit++) value = value >> 1 ^ (value & 1 ? 0xEDB88320u : 0);
      tables[k][byte] = value;
    }
  }
  crc = ~crc;
  for (size_t i = 0; i < count; i++) {
    uint64_t word = words[i] ^ crc;
    crc = 0;
    for (int k = 0; k < 8; k++) crc ^= tables[7 - k][word >> 8 * k & 255];
  }
  return ~crc;
}

static void upload(Call *c, FILE *file, const char *path) {
  const Driver *driver = &c->program->driver;
  uint64_t total = description.weight_bytes, *chunk = malloc(CHUNK_BYTES);
  uint32_t crc = 0;
  Address weights = 0;
  if (!chunk) fail(c, "out of host memory");
  if (!c->failed && succeeded(c, driver->cuMemAlloc_v2(&weights, total), "allocating", "weights"))
    c->program->weights = weights;
  for (uint64_t done = 0; done < total && !c->failed; done += CHUNK_BYTES) {
    size_t bytes = (size_t)min(CHUNK_BYTES, (int64_t)(total - done));
    if (fread(chunk, 1, bytes, file) != bytes) {
      fail(c, "cannot read %s", path);
      break;
    }
    crc = crc_of(crc, chunk, bytes / sizeof *chunk);
    succeeded(c, driver->cuMemcpyHtoD_v2(weights + done, chunk, bytes), "copying", "weights");
  }
  free(chunk);
  if (crc != description.weight_crc)
    fail(c, "%s is altered, or belongs to another program: its checksum differs", path);
  /* The last copy may still be under way, and a run's stream need not wait for it. */
  if (!c->failed) succeeded(c, driver->cuCtxSynchronize(), "copying", "weights");
}

static void load_weights(Call *c, const char *path) {
  char beside[PATH_MAX];
  if (!path) {
    Dl_info self;
    const char *library = dladdr(&description, &self) && self.dli_fname ? self.dli_fname : "";
    const char *slash = strrchr(library, '/');
    int folder = slash ? (int)(slash - library) + 1 : 0;
    snprintf(beside, sizeof beside, "%.*sNAME.weights", folder, library);
    path = beside;
  }
  struct stat status;
  FILE *file = fopen(path, "rb");
  if (!file || fstat(fileno(file), &status))
    fail(c, "cannot open %s: %s", path, strerror(errno));
  else if ((uint64_t)status.st_size != description.weight_bytes)
    fail(c, "%s is truncated, or belongs to another program: it has %" PRId64 " bytes, not %" PRIu64,
         path, (int64_t)status.st_size, description.weight_bytes);
  else
    upload(c, file, path);
  if (file) fclose(file);
}

static void first_seed(Call *c) {
  const Driver *driver = &c->program->driver;
  uint64_t seed = 0;
  Address state = 0;
  if (getentropy(&seed, sizeof seed)) fail(c, "cannot get a random seed: %s", strerror(errno));
  if (c->failed || !succeeded(c, driver->cuMemAlloc_v2(&state, sizeof seed), "allocating", "a seed"))
    return;
  c->program->seed = state;
  set_seed(c, seed, NULL);
  succeeded(c, driver->cuCtxSynchronize(), "setting", "the seed");
}

int NAME_load(const char *weights, int device, NAME_program **loaded) {
  Call call = {0}, *c = &call;
  if (!loaded) {
    fail(c, "program is a null pointer");
    return 1;
  }
  *loaded = NULL;
  NAME_program *program =
      calloc(1, sizeof *program + description.binary_count * sizeof program->kernels[0]);
  if (!program) {
    fail(c, "out of host memory");
    return 1;
  }
  c->program = program;
  pthread_mutex_init(&program->lock, NULL);
  const Driver *driver = &program->driver;
  if (open_driver(c) && open_device(c, device) &&
      succeeded(c, driver->cuCtxPushCurrent_v2(program->context), "entering", "the context")) {
    void *context;
    if (description.weight_bytes) load_weights(c, weights);
    for (int i = 0; i < description.binary_count && !c->failed; i++) load_kernel(c, i);
    if (description.blas_bytes && !c->failed) open_blas(c);
    if (description.draws && !c->failed) first_seed(c);
    if (description.replays && program->cuda_version >= CUDA_FOR_GRAPHS && !c->failed)
      open_recordings(c);
    driver->cuCtxPopCurrent_v2(&context);
  }
  if (c->failed)
    NAME_free(program);
  else
    *loaded = program;
  return c->failed;
}

void NAME_free(NAME_program *program) {
  if (!program) return;
  const Driver *driver = &program->driver;
  if (program->context && !driver->cuCtxPushCurrent_v2(program->context)) {
    void *context;
    driver->cuCtxSynchronize();
    close_recordings(program);
    if (program->blas) driver->cublasDestroy_v2(program->blas);
    if (program->lt) driver->cublasLtDestroy(program->lt);
    if (program->seed) driver->cuMemFree_v2(program->seed);
    for (int i = 0; i < description.binary_count; i++)
      if (program->kernels[i].module) driver->cuModuleUnload(program->kernels[i].module);
    if (program->weights) driver->cuMemFree_v2(program->weights);
    driver->cuCtxPopCurrent_v2(&context);
  }
  if (program->context) driver->cuDevicePrimaryCtxRelease_v2(program->device);
  pthread_mutex_destroy(&program->lock);
  free(program);
}
