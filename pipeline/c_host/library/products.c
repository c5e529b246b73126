/* Matrix products, through cuBLAS. */
#include <inttypes.h>
#include <limits.h>

#include "host.h"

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

static int blas_type(int dtype) {
  return dtype == PIPELINE_FLOAT16    ? BLAS_F16
         : dtype == PIPELINE_BFLOAT16 ? BLAS_BF16
         : dtype == PIPELINE_FLOAT64  ? BLAS_F64
                                      : BLAS_F32;
}

void product(Call *c, int dtype, const int64_t sizes[4], double alpha, Matrix a, Matrix b,
             double beta, Address result) {
  int64_t batch = sizes[0], rows = sizes[1], columns = sizes[2], depth = sizes[3];
  if (c->failed || !batch || !rows || !columns) return;
  const Driver *driver = &c->program->driver;
  bool wide = dtype == PIPELINE_FLOAT64;
  int type = blas_type(dtype);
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

/* The largest power of two, up to 256, that divides an address. */
static uint32_t alignment_of(Address address) {
  address |= 256;
  return (uint32_t)(address & -address);
}

bool biased_product(Call *c, int dtype, const int64_t sizes[4], double alpha, Matrix a, Matrix b,
                    Address bias, int epilogue, Address result) {
  int64_t rows = sizes[1], columns = sizes[2], depth = sizes[3];
  if (c->failed || !rows || !columns) return true;
  if (!depth) return false;
  const Driver *driver = &c->program->driver;
  Operand left = operand(a, rows, depth), right = operand(b, depth, columns);
  void *operation = NULL, *wishes = NULL, *layouts[3] = {0};
  int status = driver->cublasLtMatmulDescCreate(&operation, BLAS_COMPUTE_F32, BLAS_F32);
  if (!status) status = driver->cublasLtMatmulPreferenceCreate(&wishes);

  /* Each is the rows and the columns that cuBLAS finds in memory, and its leading dimension. */
  const int64_t shapes[3][3] = {
      {right.transposed ? depth : columns, right.transposed ? columns : depth, right.leading},
      {left.transposed ? rows : depth, left.transposed ? depth : rows, left.leading},
      {columns, rows, columns}};
  for (int i = 0; i < 3 && !status; i++)
    status = driver->cublasLtMatrixLayoutCreate(&layouts[i], blas_type(dtype), (uint64_t)shapes[i][0],
                                                (uint64_t)shapes[i][1], shapes[i][2]);

  uint64_t room = (uint64_t)description.blas_bytes;
#define SET(kind, object, name, type, value) \
  if (!status) status = driver->cublasLtMatmul##kind##SetAttribute(object, name, &(type){value}, sizeof(type))
  SET(Desc, operation, LT_TRANSPOSE_A, int32_t, right.transposed);
  SET(Desc, operation, LT_TRANSPOSE_B, int32_t, left.transposed);
  SET(Desc, operation, LT_EPILOGUE, int32_t, epilogue);
  SET(Desc, operation, LT_BIAS, Address, bias);
  SET(Preference, wishes, LT_WORKSPACE_BYTES, uint64_t, room);
  SET(Preference, wishes, LT_REDUCTIONS, uint32_t, LT_FULL_PRECISION_SUMS);
  SET(Preference, wishes, LT_ALIGNMENT_A, uint32_t, alignment_of(b.data));
  SET(Preference, wishes, LT_ALIGNMENT_B, uint32_t, alignment_of(a.data));
  SET(Preference, wishes, LT_ALIGNMENT_C, uint32_t, alignment_of(result | bias));
  SET(Preference, wishes, LT_ALIGNMENT_D, uint32_t, alignment_of(result | bias));
#undef SET

  Heuristic best = {0};
  int found = 0;
  float scale = (float)alpha, keep = 0;
  if (!status)
    status = driver->cublasLtMatmulAlgoGetHeuristic(c->program->lt, operation, layouts[0], layouts[1],
                                                    layouts[2], layouts[2], wishes, 1, &best, &found);
  if (!status && found)
    status = driver->cublasLtMatmul(c->program->lt, operation, &scale, (void *)b.data, layouts[0],
                                    (void *)a.data, layouts[1], &keep, (void *)result, layouts[2],
                                    (void *)result, layouts[2], best.algorithm, (void *)c->workspace,
                                    room, c->stream);
  for (int i = 0; i < 3; i++)
    if (layouts[i]) driver->cublasLtMatrixLayoutDestroy(layouts[i]);
  if (wishes) driver->cublasLtMatmulPreferenceDestroy(wishes);
  if (operation) driver->cublasLtMatmulDescDestroy(operation);
  if (status && status != BLAS_NOT_SUPPORTED) fail(c, "cuBLAS error %d in a matrix product", status);
  return c->failed || (found && !status);
}
