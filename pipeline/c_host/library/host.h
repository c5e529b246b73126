/* What the generated program.c and the rest of the library know of each other. */
#ifndef PIPELINE_HOST_INTERNALS
#define PIPELINE_HOST_INTERNALS

#include <math.h>
#include <pthread.h>
#include <stdbool.h>

#include "include/NAME.h"
#include "driver.h"

typedef struct {
  const char *name;
  int dtype, rank; /* an output's rank may differ at small sizes */
  bool written;
} Port; /* an input or output */

typedef struct {
  const char *name;
  const uint64_t *cubin;
  unsigned threads, shared_bytes;
  int64_t most_early_programs; /* a grid up to this size may start before the last kernel ends */
} Binary;

typedef struct {
  int capability;
  int input_count, output_count, binary_count;
  const Port *inputs, *outputs;
  uint64_t weight_bytes;
  uint32_t weight_crc;
  int64_t blas_bytes; /* at the start of the workspace; 0 if there are no matrix products */
  int least_cuda;     /* the major version that the driver must support */
  const char *least_driver;
  bool draws;   /* random numbers */
  bool replays; /* runs as CUDA graphs */
} Description;

enum { MOST_RECORDINGS = 32 };

typedef struct {
  int64_t *key;      /* the addresses and sizes of a run */
  void *graph;       /* NULL until that run comes again */
  uint64_t last_run; /* 0 if there was none */
} Recording;

struct NAME_program {
  Driver driver;
  int device, multiprocessors, shared_bytes; /* the last is that of each */
  int cuda_version;                          /* the driver's, as 12030 for 12.3 */
  void *context, *blas, *lt;
  pthread_mutex_t lock; /* of the recordings, and of `blas`, which has one stream and workspace */
  Address weights, seed;
  void *recorder; /* the stream on which graphs are recorded; NULL if none are */
  Recording recordings[MOST_RECORDINGS];
  uint64_t runs;
  struct {
    void *module, *function;
  } kernels[];
};

/* Early programs go wherever there is room first, so a small grid would crowd into a few
   multiprocessors. It asks for enough shared memory to prevent that. */
static inline unsigned spreading_bytes(const NAME_program *program, const Binary *binary,
                                       int64_t programs) {
  int64_t each = (programs - 1) / program->multiprocessors + 1;
  bool spreads = binary->most_early_programs && programs > 1 && each <= 4;
  unsigned wanted = spreads ? (unsigned)(program->shared_bytes / (each + 1)) : 0;
  return wanted > binary->shared_bytes ? wanted : binary->shared_bytes;
}

/* One call of the interface. After a failure, every function that takes it does nothing. */
typedef struct {
  bool failed;
  const pipeline_tensor *inputs;
  pipeline_tensor *sized; /* receives the outputs' sizes, if not NULL */
  int64_t needed;         /* bytes of workspace */
  /* The rest is for a run. */
  NAME_program *program;
  const pipeline_tensor *outputs;
  Address workspace;
  size_t workspace_bytes;
  void *stream;
  bool started, locked;
  Recording *recording; /* which this run makes or replays, and then launches on `callers_stream` */
  void *callers_stream;
} Call;

/* A kernel's argument. The driver reads as many bytes as the parameter has, low ones first. */
typedef union {
  int64_t i;
  Address p;
  float f;
  double d;
} Slot;

typedef struct {
  Address data;
  int64_t batch_stride, row_stride, column_stride;
} Matrix;

#define MAYBE_UNUSED __attribute__((unused))
#define LIST(...) ((const int64_t[]){__VA_ARGS__})
#define SLOTS(...) sizeof((Slot[]){__VA_ARGS__}) / sizeof(Slot), (Slot[]){__VA_ARGS__}

/* binaries.c */
extern const Binary binaries[];

/* program.c */
extern const Description description;
void walk(Call *c); /* checks and computes the sizes; then, if `start` agrees, queues the steps */

/* call.c */
void fail(Call *c, const char *format, ...) __attribute__((format(printf, 2, 3)));
bool succeeded(Call *c, int status, const char *action, const char *object);
void expect_input(Call *c, int index, const int64_t *sizes);
void declare_output(Call *c, int index, int rank, const int64_t *sizes);
int64_t reserve(Call *c, int64_t offset, int64_t bytes); /* gives the end of that workspace */
bool start(Call *c);

/* steps.c */
void launch(Call *c, int binary, const int64_t grid[3], size_t count, Slot *arguments);
void copy(Call *c, int binary, int itemsize, int rank, const int64_t *sizes, Address to,
          Address from, const int64_t *strides); /* `to` is contiguous */
void next_seed(Call *c, int binary, Address to);
void set_seed(Call *c, uint64_t seed, void *stream);

/* products.c */
/* result = alpha * a @ b + beta * result, where the sizes are batch, rows, columns and depth. */
void product(Call *c, int dtype, const int64_t sizes[4], double alpha, Matrix a, Matrix b,
             double beta, Address result);
/* result = epilogue(alpha * a @ b + bias), for a row `bias`. False if cuBLAS has no such kernel. */
bool biased_product(Call *c, int dtype, const int64_t sizes[4], double alpha, Matrix a, Matrix b,
                    Address bias, int epilogue, Address result);

/* replay.c */
void open_recordings(Call *c);
void close_recordings(NAME_program *program);
bool begin_replay(Call *c); /* whether a graph has this run's steps; else it may redirect them */
void end_replay(Call *c);

/* Python's integer arithmetic. Sizes and products stay so far below 2^63 that sums are safe. */
#define LARGEST (INT64_C(1) << 55)

static inline int64_t mul(Call *c, int64_t a, int64_t b) {
  int64_t result;
  if (!__builtin_mul_overflow(a, b, &result) && -LARGEST <= result && result <= LARGEST)
    return result;
  fail(c, "the inputs are too large: a size overflows");
  return 0;
}

static inline int64_t floordiv(Call *c, int64_t a, int64_t b) {
  if (b) return a / b - (a % b != 0 && (a < 0) != (b < 0));
  fail(c, "the inputs' sizes lead to a division by zero");
  return 0;
}

static inline int64_t power(Call *c, int64_t base, int64_t exponent) {
  int64_t result = 1;
  if (exponent < 0) fail(c, "the inputs' sizes lead to a negative power");
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2) result = mul(c, result, base);
    if (exponent > 1) base = mul(c, base, base);
  }
  return result;
}

static inline int64_t mod(Call *c, int64_t a, int64_t b) { return a - floordiv(c, a, b) * b; }
static inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }

#endif
