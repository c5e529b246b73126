/* The interface's calls on tensors, and their checks. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "host.h"

enum { TENSOR_ALIGNMENT = 16, WORKSPACE_ALIGNMENT = 256 };

static const struct {
  const char *name;
  int bytes;
} dtypes[] = {{"an unknown dtype", 0}, {"bool", 1},    {"int8", 1},          {"int16", 2},
              {"int32", 4},            {"int64", 8},   {"uint8", 1},         {"uint16", 2},
              {"uint32", 4},           {"uint64", 8},  {"float8_e4m3fn", 1}, {"float8_e5m2", 1},
              {"float16", 2},          {"bfloat16", 2}, {"float32", 4},      {"float64", 8}};

static _Thread_local char error[1024];

void fail(Call *c, const char *format, ...) {
  if (c->failed) return;
  c->failed = true;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(error, sizeof error, format, arguments);
  va_end(arguments);
}

bool succeeded(Call *c, int status, const char *action, const char *object) {
  if (status) {
    const char *reason = NULL;
    c->program->driver.cuGetErrorString(status, &reason);
    fail(c, "CUDA error %d while %s %s: %s", status, action, object, reason ? reason : "unknown");
  }
  return !c->failed;
}

static void check_kind(Call *c, const Port *port, const pipeline_tensor *given) {
  int known = given->dtype > 0 && given->dtype <= PIPELINE_FLOAT64 ? given->dtype : 0;
  if (given->dtype != port->dtype)
    fail(c, "%s must be %s, not %s", port->name, dtypes[port->dtype].name, dtypes[known].name);
  if (given->rank != port->rank)
    fail(c, "%s must have %d dimensions, not %d", port->name, port->rank, (int)given->rank);
  for (int dim = 0; dim < port->rank; dim++)
    if (given->sizes[dim] < 0 || given->sizes[dim] > LARGEST)
      fail(c, "dimension %d of %s cannot be %" PRId64, dim, port->name, given->sizes[dim]);
}

static void check_sizes(Call *c, const Port *port, const int64_t *given, const int64_t *sizes) {
  for (int dim = 0; dim < port->rank; dim++)
    if (given[dim] != sizes[dim])
      fail(c, "dimension %d of %s must be %" PRId64 ", not %" PRId64, dim, port->name, sizes[dim],
           given[dim]);
}

void expect_input(Call *c, int index, const int64_t *sizes) {
  check_sizes(c, &description.inputs[index], c->inputs[index].sizes, sizes);
}

void declare_output(Call *c, int index, int rank, const int64_t *sizes) {
  Port declared = description.outputs[index], *port = &declared;
  port->rank = rank;
  if (c->outputs) {
    check_kind(c, port, &c->outputs[index]);
    check_sizes(c, port, c->outputs[index].sizes, sizes);
  } else if (c->sized && !c->failed) {
    pipeline_tensor *output = &c->sized[index];
    output->dtype = port->dtype;
    output->rank = port->rank;
    for (int dim = 0; dim < PIPELINE_MAX_RANK; dim++)
      output->sizes[dim] = dim < port->rank ? sizes[dim] : 0;
  }
}

int64_t reserve(Call *c, int64_t offset, int64_t bytes) {
  int64_t blocks = (offset + max(bytes, 0) + WORKSPACE_ALIGNMENT - 1) / WORKSPACE_ALIGNMENT;
  int64_t end = mul(c, blocks, WORKSPACE_ALIGNMENT);
  c->needed = max(c->needed, end);
  return end;
}

typedef struct {
  const char *name;
  Address start, bytes;
  bool written;
} Region;

static Region checked_region(Call *c, Region region, int alignment) {
  if (region.bytes && !region.start) fail(c, "%s is a null pointer", region.name);
  if (region.bytes && region.start % alignment)
    fail(c, "the address of %s must be a multiple of %d", region.name, alignment);
  return region;
}

static Region region_of(Call *c, const Port *port, const pipeline_tensor *tensor) {
  int64_t bytes = dtypes[port->dtype].bytes;
  for (int dim = 0; dim < tensor->rank; dim++) bytes = mul(c, bytes, tensor->sizes[dim]);
  Region region = {port->name, (Address)tensor->data, (Address)bytes, port->written};
  return checked_region(c, region, TENSOR_ALIGNMENT);
}

static void check_memory(Call *c) {
  if (c->workspace_bytes < (size_t)c->needed)
    fail(c, "the workspace has %zu bytes, but these sizes need %" PRId64, c->workspace_bytes,
         c->needed);
  Region regions[description.input_count + description.output_count + 1];
  Region workspace = {"the workspace", c->workspace, (Address)c->needed, true};
  int count = 0;
  for (int i = 0; i < description.input_count; i++)
    regions[count++] = region_of(c, &description.inputs[i], &c->inputs[i]);
  for (int i = 0; i < description.output_count; i++)
    regions[count++] = region_of(c, &description.outputs[i], &c->outputs[i]);
  regions[count++] = checked_region(c, workspace, WORKSPACE_ALIGNMENT);
  for (const Region *a = regions; a < regions + count; a++)
    for (const Region *b = regions; b < a; b++)
      if ((a->written || b->written) && a->bytes && b->bytes && a->start < b->start + b->bytes &&
          b->start < a->start + a->bytes)
        fail(c, "%s shares memory with %s, and the program writes to one of them", a->name, b->name);
}

bool start(Call *c) {
  NAME_program *program = c->program;
  if (c->failed || !program) return false;
  check_memory(c);
  const Driver *driver = &program->driver;
  if (c->failed) return false;
  if (!succeeded(c, driver->cuCtxPushCurrent_v2(program->context), "entering", "the context"))
    return false;
  c->started = true;
  c->locked = program->blas || program->recorder;
  if (c->locked) pthread_mutex_lock(&program->lock);
  if (begin_replay(c)) return false;
  if (program->blas) {
    int status = driver->cublasSetStream_v2(program->blas, c->stream); /* resets the workspace */
    if (!status)
      status = driver->cublasSetWorkspace_v2(program->blas, (void *)c->workspace,
                                             (size_t)description.blas_bytes);
    if (status) fail(c, "cuBLAS error %d while setting the stream and workspace", status);
  }
  return !c->failed;
}

static int perform(Call *c) {
  if (description.input_count && !c->inputs) fail(c, "inputs is a null pointer");
  for (int i = 0; i < description.input_count && !c->failed; i++)
    check_kind(c, &description.inputs[i], &c->inputs[i]);
  c->needed = description.blas_bytes;
  if (!c->failed) walk(c);
  if (c->started) {
    void *context;
    end_replay(c);
    if (c->locked) pthread_mutex_unlock(&c->program->lock);
    c->program->driver.cuCtxPopCurrent_v2(&context);
  }
  return c->failed;
}

const char *NAME_error(void) { return error; }
int NAME_input_count(void) { return description.input_count; }
int NAME_output_count(void) { return description.output_count; }

int NAME_input_dtype(int index) {
  return index >= 0 && index < description.input_count ? description.inputs[index].dtype : 0;
}

int NAME_output_dtype(int index) {
  return index >= 0 && index < description.output_count ? description.outputs[index].dtype : 0;
}

int NAME_output_sizes(const pipeline_tensor *inputs, pipeline_tensor *outputs) {
  Call c = {.inputs = inputs, .sized = outputs};
  if (description.output_count && !outputs) fail(&c, "outputs is a null pointer");
  return perform(&c);
}

int NAME_workspace_size(const pipeline_tensor *inputs, size_t *bytes) {
  Call c = {.inputs = inputs};
  if (!bytes) fail(&c, "bytes is a null pointer");
  if (!perform(&c) && bytes) *bytes = (size_t)c.needed;
  return c.failed;
}

int NAME_run(NAME_program *program, const pipeline_tensor *inputs, const pipeline_tensor *outputs,
             void *workspace, size_t workspace_bytes, void *stream) {
  Call c = {.inputs = inputs,
            .program = program,
            .outputs = outputs,
            .workspace = (Address)workspace,
            .workspace_bytes = workspace_bytes,
            .stream = stream};
  if (!program) fail(&c, "program is a null pointer");
  if (description.output_count && !outputs) fail(&c, "outputs is a null pointer");
  return perform(&c);
}

int NAME_seed(NAME_program *program, uint64_t seed, void *stream) {
  Call call = {.program = program}, *c = &call;
  if (!program) {
    fail(c, "program is a null pointer");
  } else if (description.draws && succeeded(c, program->driver.cuCtxPushCurrent_v2(program->context),
                                            "entering", "the context")) {
    void *context;
    set_seed(c, seed, stream);
    program->driver.cuCtxPopCurrent_v2(&context);
  }
  return c->failed;
}
