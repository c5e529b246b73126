/* Runs and times the library "model", with no Python and no CUDA toolkit.
 *
 * FOLDER/inputs.txt has each input's dtype, rank and sizes, and input_N.bin its bytes. A job is
 * STEPS runs, each of which takes the first FED outputs of the one before as its first inputs.
 * The outputs of every step of the last job go to output_N.bin, and the median time of JOBS jobs, in
 * milliseconds, to time.txt. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model.h"

enum { MOST_TENSORS = 16, WARM_UP_JOBS = 3, SEED = 1234 };

static void *driver, *stream;
static const char *folder;
static model_program *program;
static pipeline_tensor inputs[MOST_TENSORS], outputs[MOST_TENSORS];
static void *given[MOST_TENSORS], *workspace;
static size_t workspace_bytes;

static void require(int holds, const char *failure) {
  if (holds) return;
  fprintf(stderr, "error: %s\n", failure);
  exit(1);
}

#define CHECK(call) ((call) ? require(0, model_error()) : (void)0)
#define CUDA(name, types, ...) require(!((int(*) types)dlsym(driver, #name))(__VA_ARGS__), #name)

static FILE *open_file(const char *format, int number, const char *mode) {
  char name[64], path[4200];
  snprintf(name, sizeof name, format, number);
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE *file = fopen(path, mode);
  require(file != NULL, path);
  return file;
}

static size_t bytes_of(const pipeline_tensor *x) {
  static const int itemsizes[] = {0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 1, 1, 2, 2, 4, 8};
  size_t bytes = itemsizes[x->dtype];
  for (int dim = 0; dim < x->rank; dim++) bytes *= x->sizes[dim];
  return bytes;
}

static void *on_gpu(size_t bytes) {
  void *address = NULL;
  CUDA(cuMemAlloc_v2, (void **, size_t), &address, bytes ? bytes : 1);
  return address;
}

static void wait_for_gpu(void) { CUDA(cuStreamSynchronize, (void *), stream); }

static void upload(int input) {
  CUDA(cuMemcpyHtoDAsync_v2, (void *, void *, size_t, void *), inputs[input].data, given[input],
       bytes_of(&inputs[input]), stream);
}

static void open_gpu(void) {
  int device;
  void *context;
  require((driver = dlopen("libcuda.so.1", RTLD_NOW)) != NULL, "there is no CUDA driver");
  CUDA(cuDeviceGet, (int *, int), &device, 0);
  CUDA(cuDevicePrimaryCtxRetain, (void **, int), &context, device);
  CUDA(cuCtxPushCurrent_v2, (void *), context);
  CUDA(cuStreamCreate, (void **, unsigned), &stream, 1);
}

static void prepare_tensors(void) {
  require(model_input_count() <= MOST_TENSORS && model_output_count() <= MOST_TENSORS,
          "there are too many tensors");
  FILE *shapes = open_file("inputs.txt", 0, "r");
  for (int i = 0; i < model_input_count(); i++) {
    pipeline_tensor *x = &inputs[i];
    require(fscanf(shapes, "%" SCNd32 "%" SCNd32, &x->dtype, &x->rank) == 2, "inputs.txt is short");
    for (int dim = 0; dim < x->rank; dim++)
      require(fscanf(shapes, "%" SCNd64, &x->sizes[dim]) == 1, "inputs.txt is short");
    FILE *data = open_file("input_%d.bin", i, "rb");
    given[i] = malloc(bytes_of(x));
    require(fread(given[i], 1, bytes_of(x), data) == bytes_of(x), "an input's file is short");
    fclose(data);
    x->data = on_gpu(bytes_of(x));
    upload(i);
  }
  fclose(shapes);
  CHECK(model_output_sizes(inputs, outputs));
  CHECK(model_workspace_size(inputs, &workspace_bytes));
  for (int i = 0; i < model_output_count(); i++) outputs[i].data = on_gpu(bytes_of(&outputs[i]));
  workspace = on_gpu(workspace_bytes);
}

static void append_outputs(const char *mode) {
  wait_for_gpu();
  for (int i = 0; i < model_output_count(); i++) {
    size_t bytes = bytes_of(&outputs[i]);
    void *copy = malloc(bytes);
    CUDA(cuMemcpyDtoH_v2, (void *, void *, size_t), copy, outputs[i].data, bytes);
    FILE *file = open_file("output_%d.bin", i, mode);
    require(fwrite(copy, 1, bytes, file) == bytes && !fclose(file), "cannot write an output");
    free(copy);
  }
}

static double now_ms(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static double job(int steps, int fed, int is_saved) {
  for (int i = 0; i < fed; i++) upload(i);
  CHECK(model_seed(program, SEED, stream));
  wait_for_gpu();
  double start = now_ms();
  for (int step = 0; step < steps; step++) {
    CHECK(model_run(program, inputs, outputs, workspace, workspace_bytes, stream));
    if (is_saved) append_outputs(step ? "ab" : "wb");
    for (int i = 0; i < fed; i++) {
      void *last = inputs[i].data;
      inputs[i].data = outputs[i].data;
      outputs[i].data = last;
    }
  }
  wait_for_gpu();
  return now_ms() - start;
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
  require(argc == 5 && atoi(argv[4]) > 0, "usage: from_c FOLDER STEPS FED JOBS");
  int steps = atoi(argv[2]), fed = atoi(argv[3]), jobs = atoi(argv[4]);
  double times[jobs];
  folder = argv[1];
  CHECK(model_load(NULL, 0, &program));
  open_gpu();
  prepare_tensors();
  for (int i = 0; i < WARM_UP_JOBS && i + 1 < jobs; i++) job(steps, fed, 0);
  for (int i = 0; i < jobs; i++) times[i] = job(steps, fed, 0);
  job(steps, fed, 1);
  qsort(times, jobs, sizeof *times, ascending);
  FILE *file = open_file("time.txt", 0, "w");
  require(fprintf(file, "%f\n", times[jobs / 2]) > 0 && !fclose(file), "cannot write the time");
  void *context;
  CUDA(cuCtxPopCurrent_v2, (void **), &context);
  model_free(program);
  return 0;
}
