// Writes the CUDA source of some kernels into a folder, to be compared between host compilers.
#include <array>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

import cubist.cuda;
import cubist.kernels;
import samples.gemm;

using namespace cubist;

namespace {

void scale_rows(Scope& s, In<f32, 2> x, In<f32> gain, Out<f32, 2> y) {
  s.grid(x.extent(0), 256);
  const auto row = s.block_index();
  for (const auto column : s.range(s.thread_index(), x.extent(1), s.block_size())) {
    y(row, column) = x(row, column) * gain(row);
  }
}

bool simulates_correctly() {
  const Device device = Device::simulator();
  const Tensor x = device.upload(std::vector<f32>{1, 2, 3, 4, 5, 6}, {2, 3});
  const Tensor gain = device.upload(std::vector<f32>{10, -1});
  const Tensor y = device.allocate(DType::f32, {2, 3});
  compile(device, scale_rows)(x, gain, y);
  return device.download<f32>(y) == std::vector<f32>{10, 20, 30, -4, -5, -6};
}

/// A tensor with no memory behind it.
TensorView form(const Extents& extents, DType dtype = DType::bf16) {
  return {nullptr, dtype, extents};
}

Program matmul_of(const Target& target, i64 m, i64 n, i64 k, const MatmulOptions& options = {}) {
  return matmul_program(target,
                        MatmulProblem::of(form({m, k}), form({k, n}), form({m, n}), options));
}

Program attention_of(const Target& target, i64 queries, i64 keys) {
  const TensorView q = form({2, 8, queries, 128});
  const TensorView kv = form({2, 2, keys, 128});
  return attention_program(target, AttentionProblem::of(q, kv, kv, q, {.causal = true}));
}

Program conv_of(const Target& target, i64 channels, int groups) {
  const TensorView x = form({8, 56, 56, channels});
  const TensorView weight = form({64, 3, 3, channels / groups});
  const Conv2dOptions options{.padding = {1, 1}, .groups = groups};
  return conv2d_program(target, Conv2dProblem::of(x, weight, form({8, 56, 56, 64}), options));
}

void write_all(const std::filesystem::path& folder, const Target& target, const std::string& tag) {
  const auto write = [&](const std::string& name, const Program& program) {
    std::ofstream file;
    file.exceptions(std::ios::failbit | std::ios::badbit);
    file.open(folder / (name + "." + tag + ".cu"));
    file << cuda::emit_cuda(program).text;
    file.close();
  };

  const TensorSpec square = shape(4096, 4096);
  const TensorSpec any_rows = shape(dynamic, 4096);
  write("scale_rows", expand(target, scale_rows));
  write("gemm", expand(target, samples::gemm, square, square, square));
  write("gemm_any_m", expand(target, samples::gemm, any_rows, square, any_rows));

  write("matmul", matmul_of(target, 4096, 4096, 4096));
  write("matmul_small_m", matmul_of(target, 16, 4096, 4096));
  write("matmul_unaligned", matmul_of(target, 333, 555, 777));
  write("matmul_epilogue",
        matmul_of(target, 2048, 1024, 512,
                  {.alpha = 2, .bias = form({1024}), .residual = form({2048, 1024})}));

  write("prefill", attention_of(target, 2048, 2048));
  write("decode", attention_of(target, 1, 8192));

  write("conv", conv_of(target, 64, 1));
  write("conv_halo", conv_of(target, 3, 1));
  write("conv_depthwise", conv_of(target, 64, 64));

  const TensorView rows = form({512, 4096});
  write("softmax", softmax_job(rows, rows).program(target));
  write("layer_norm", layer_norm_job(rows, rows, {.weight = form({4096})}).program(target));
  write("sum", reduce_job(Reduction::sum, rows, form({512})).program(target));
  write("scan", scan_job(Reduction::sum, rows, rows).program(target));
  write("gelu", gelu_job(rows, rows).program(target));
  write("random", random_job(Distribution::normal, {}, rows).program(target));
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fputs("Usage: write-expansions FOLDER\n", stderr);
    return 2;
  }
  if (!simulates_correctly()) {
    std::fputs("scale_rows is wrong on the simulator\n", stderr);
    return 1;
  }
  write_all(argv[1], sm_90a, "sm_90a");
  write_all(argv[1], sm_80, "sm_80");
}
