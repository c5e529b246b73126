// Runs the exported block at three batch sizes, compares it with eager, and times the host's part.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>
#include <vector>

#include "mlp.h"

namespace {

constexpr int64_t kWidth = 512;

[[noreturn]] void stop(const std::string &reason) {
  std::fprintf(stderr, "error: %s\n", reason.c_str());
  std::exit(1);
}

void check(int status) {
  if (status) stop(mlp_error());
}

void cuda(cudaError_t status) {
  if (status != cudaSuccess) stop(cudaGetErrorString(status));
}

std::vector<float> read_floats(const std::string &path, size_t count) {
  std::vector<float> values(count);
  std::ifstream file(path, std::ios::binary);
  if (!file.read(reinterpret_cast<char *>(values.data()), count * sizeof(float)))
    stop("cannot read " + path);
  return values;
}

bool run_batch(mlp_program *program, cudaStream_t stream, const std::string &folder, int batch,
               int calls) {
  pipeline_tensor input = {nullptr, PIPELINE_FLOAT32, 2, {batch, kWidth}}, output = {};
  size_t workspace_bytes = 0;
  check(mlp_output_sizes(&input, &output));
  check(mlp_workspace_size(&input, &workspace_bytes));

  std::string suffix = std::to_string(batch) + ".bin";
  auto x = read_floats(folder + "/input_" + suffix, batch * kWidth);
  auto eager = read_floats(folder + "/eager_" + suffix, output.sizes[0] * output.sizes[1]);
  std::vector<float> y(eager.size());
  size_t x_bytes = x.size() * sizeof(float), y_bytes = y.size() * sizeof(float);
  void *workspace = nullptr;
  cuda(cudaMalloc(&input.data, x_bytes));
  cuda(cudaMalloc(&output.data, y_bytes));
  cuda(cudaMalloc(&workspace, workspace_bytes));

  cuda(cudaMemcpyAsync(input.data, x.data(), x_bytes, cudaMemcpyHostToDevice, stream));
  check(mlp_run(program, &input, &output, workspace, workspace_bytes, stream));
  cuda(cudaMemcpyAsync(y.data(), output.data, y_bytes, cudaMemcpyDeviceToHost, stream));
  cuda(cudaStreamSynchronize(stream));

  bool equal = true;
  float worst = 0;
  for (size_t i = 0; i < y.size(); i++) {
    float error = std::fabs(y[i] - eager[i]);
    equal &= error <= 1e-5f + 1.3e-6f * std::fabs(eager[i]);  // torch.testing's tolerance
    worst = std::max(worst, error);
  }

  std::vector<double> times;
  for (int call = 0; call < calls; call++) {
    auto start = std::chrono::steady_clock::now();
    check(mlp_run(program, &input, &output, workspace, workspace_bytes, stream));
    std::chrono::duration<double, std::micro> taken = std::chrono::steady_clock::now() - start;
    times.push_back(taken.count());
    cuda(cudaStreamSynchronize(stream));  // a full queue would make the host wait
  }
  std::sort(times.begin(), times.end());
  std::printf("batch %3d: %s eager (largest difference %.1e), host time %.1f us a call\n", batch,
              equal ? "equals" : "DIFFERS from", worst, times[times.size() / 2]);

  for (void *memory : {input.data, output.data, workspace}) cuda(cudaFree(memory));
  return equal;
}

}  // namespace

int main(int argc, char **argv) {
  if (argc < 2) stop("usage: run_mlp FOLDER [TIMED_CALLS]");
  int calls = argc > 2 ? std::max(1, std::atoi(argv[2])) : 200;
  cudaStream_t stream;
  cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  mlp_program *program = nullptr;
  check(mlp_load(nullptr, 0, &program));
  bool equal = true;
  for (int batch : {1, 37, 256}) equal &= run_batch(program, stream, argv[1], batch, calls);
  mlp_free(program);
  cuda(cudaStreamDestroy(stream));
  return equal ? 0 : 1;
}
