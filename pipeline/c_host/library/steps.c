/* What a program queues on its stream: kernels, copies and seeds. */
#include <inttypes.h>
#include <limits.h>

#include "host.h"

enum { MAX_GRID_YZ = 65535, COPY_RANK = 4, COPY_BLOCK = 512 }; /* the last two are copy.ttir's */

void launch(Call *c, int index, const int64_t grid[3], size_t count, Slot *arguments) {
  const Binary *binary = &binaries[index];
  if (c->failed || grid[0] <= 0 || grid[1] <= 0 || grid[2] <= 0) return;
  if (grid[0] > INT_MAX || grid[1] > MAX_GRID_YZ || grid[2] > MAX_GRID_YZ) {
    fail(c, "the grid of %s, (%" PRId64 ", %" PRId64 ", %" PRId64 "), is too large", binary->name,
         grid[0], grid[1], grid[2]);
    return;
  }
  Address no_scratch = 0; /* two null pointers end every Triton kernel's arguments */
  void *pointers[count + 2];
  for (size_t i = 0; i < count; i++) pointers[i] = &arguments[i];
  pointers[count] = pointers[count + 1] = &no_scratch;
  LaunchAttribute early = {LAUNCH_EARLY, {1}};
  LaunchConfig config = {{(unsigned)grid[0], (unsigned)grid[1], (unsigned)grid[2]},
                         {binary->threads, 1, 1},
                         spreading_bytes(c->program, binary, grid[0] * grid[1] * grid[2]),
                         c->stream,
                         &early,
                         grid[0] * grid[1] * grid[2] <= binary->most_early_programs};
  void *function = c->program->kernels[index].function;
  int status = c->program->driver.cuLaunchKernelEx(&config, function, pointers, NULL);
  succeeded(c, status, "launching", binary->name);
}

void copy(Call *c, int binary, int itemsize, int rank, const int64_t *sizes, Address to,
          Address from, const int64_t *strides) {
  /* Dimensions merge from the innermost on, for as long as the kernel has room for them. */
  int64_t size[COPY_RANK] = {1, 1, 1, 1}, stride[COPY_RANK] = {0}, count = 1;
  int at = 0, outer = rank;
  for (; outer > 0; outer--) {
    int64_t n = sizes[outer - 1], step = strides[outer - 1];
    if (n == 0) return;
    if (n == 1) continue;
    if (size[at] > 1 && step != size[at] * stride[at]) {
      if (at + 1 == COPY_RANK) break;
      at++;
    }
    if (size[at] == 1) stride[at] = step;
    size[at] *= n;
    count *= n;
  }
  int64_t parts = 1;
  for (int dim = 0; dim < outer; dim++) parts *= sizes[dim];
  for (int64_t part = 0; part < parts; part++) {
    int64_t offset = 0, rest = part;
    for (int dim = outer - 1; dim >= 0; rest /= sizes[dim--])
      offset += rest % sizes[dim] * strides[dim];
    launch(c, binary, LIST((count + COPY_BLOCK - 1) / COPY_BLOCK, 1, 1),
           SLOTS({.p = to + part * count * itemsize}, {.p = from + offset * itemsize}, {count},
                 {size[0]}, {size[1]}, {size[2]}, {stride[0]}, {stride[1]}, {stride[2]},
                 {stride[3]}));
  }
}

void next_seed(Call *c, int binary, Address to) {
  launch(c, binary, LIST(1, 1, 1), SLOTS({.p = to}, {.p = c->program->seed}));
}

void set_seed(Call *c, uint64_t seed, void *stream) {
  const NAME_program *program = c->program;
  int status = program->driver.cuMemsetD32Async(program->seed, (uint32_t)seed, 1, stream);
  if (!status)
    status = program->driver.cuMemsetD32Async(program->seed + 4, (uint32_t)(seed >> 32), 1, stream);
  succeeded(c, status, "setting", "the seed");
}
