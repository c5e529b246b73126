/* What a program queues on its stream: kernels, copies and matrix products. */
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

typedef struct {
  int transposed;
  int64_t leading;
} Operand;

/* cuBLAS is column-major, so it sees a row-major matrix as the transpose that `product` needs.
 * program.c has copied any matrix that is neither row-major nor column-major. */
static Operand operand(Matrix m, int64_t rows, int64_t columns) {
  if ((columns <= 1 || m.column_stride == 1) && (rows <= 1 || m.row_stride >= columns))
    return (Operand){0, max(rows > 1 ? m.row_stride : columns, 1)};
  return (Operand){1, max(columns > 1 ? m.column_stride : rows, max(rows, 1))};
}

void product(Call *c, int dtype, const int64_t sizes[4], double alpha, Matrix a, Matrix b,
             double beta, Address result) {
  int64_t batch = sizes[0], rows = sizes[1], columns = sizes[2], depth = sizes[3];
  if (c->failed || !batch || !rows || !columns) return;
  const Driver *driver = &c->program->driver;
  bool wide = dtype == PIPELINE_FLOAT64;
  int type = dtype == PIPELINE_FLOAT16    ? BLAS_F16
             : dtype == PIPELINE_BFLOAT16 ? BLAS_BF16
             : wide                       ? BLAS_F64
                                          : BLAS_F32;
  if (!depth && beta == 0) {
    size_t bytes = (size_t)(batch * rows * columns) * (wide ? 8 : type == BLAS_F32 ? 4 : 2);
    succeeded(c, driver->cuMemsetD8Async(result, 0, bytes, c->stream), "clearing", "a product");
    return;
  }
  Operand left = operand(a, rows, depth), right = operand(b, depth, columns);
  int64_t most = max(max(max(batch, rows), max(columns, depth)), max(left.leading, right.leading));
  if (most > INT_MAX) {
    fail(c, "a matrix product has the size or stride %" PRId64 ", too large for cuBLAS", most);
    return;
  }
  float narrow_alpha = (float)alpha, narrow_beta = (float)beta;
  const void *scale = wide ? (void *)&alpha : (void *)&narrow_alpha;
  const void *keep = wide ? (void *)&beta : (void *)&narrow_beta;
  int compute = wide ? BLAS_COMPUTE_F64 : BLAS_COMPUTE_F32, status;
  if (batch == 1)
    status = driver->cublasGemmEx(c->program->blas, right.transposed, left.transposed, (int)columns,
                                  (int)rows, (int)depth, scale, (void *)b.data, type,
                                  (int)right.leading, (void *)a.data, type, (int)left.leading, keep,
                                  (void *)result, type, (int)columns, compute,
                                  BLAS_DEFAULT_ALGORITHM);
  else
    status = driver->cublasGemmStridedBatchedEx(
        c->program->blas, right.transposed, left.transposed, (int)columns, (int)rows, (int)depth,
        scale, (void *)b.data, type, (int)right.leading, b.batch_stride, (void *)a.data, type,
        (int)left.leading, a.batch_stride, keep, (void *)result, type, (int)columns, rows * columns,
        (int)batch, compute, BLAS_DEFAULT_ALGORITHM);
  if (status) fail(c, "cuBLAS error %d in a matrix product", status);
}
