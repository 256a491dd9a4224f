module;
#include <concepts>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.bench.gemm;

import :peers;
import cubist;
import cubist.bench.cublas;
import cubist.bench.toolbox;

namespace cubist::bench {
namespace {

/// A fused row adds either C or a bias before its ReLU.
TensorView addend_of(const GemmShape& shape, const GemmTensors& tensors) {
  return shape.bias ? tensors.bias.broadcast_to(tensors.out.extents()) : tensors.c;
}

auto epilogue_pass(const Rig& rig, const GemmShape& shape, const GemmTensors& tensors,
                   const TensorView& product) {
  return add_and_rectify(rig, product, addend_of(shape, tensors), shape.bias ? 1 : shape.beta);
}

/// `out = silu(gate) * up`, from the two halves of each row of `product`.
template <class T, class Exact>
void gate_kernel(Scope& s, In<T, 3> product, Out<T, 3> out) {
  constexpr int width = 16 / sizeof(T);
  constexpr int threads = 256;
  s.require(out.extent(2) % width == 0, "the separate pass needs N in sixteens");
  s.grid({ceil_div(out.extent(2), width * threads), out.extent(1), out.extent(0)}, threads);
  const auto column = (s.block_index(0) * threads + s.thread_index()) * width;
  s.if_(column < out.extent(2), [&] {
    const auto half = [&](const Size& first) {
      return cast<Exact>(
          product.template load<width>({s.block_index(2), s.block_index(1), column + first}));
    };
    const auto gate = half(0);
    const auto up = half(out.extent(2));
    if constexpr (std::same_as<Exact, f64>) {
      out.store({s.block_index(2), s.block_index(1), column}, gate / (1 + exp(-gate)) * up);
    } else {
      out.store({s.block_index(2), s.block_index(1), column},
                cast<T>(gate * fast::reciprocal(1 + fast::exp(-gate)) * up));
    }
  });
}

auto gate_halves(const Rig& rig, const TensorView& product, const TensorView& out) {
  const Executable pass = out.dtype() == DType::f64
                              ? compile(rig.device, gate_kernel<f64, f64>, product, out)
                              : compile(rig.device, gate_kernel<bf16, f32>, product, out);
  return [&rig, pass](const TensorView& from, const TensorView& to) {
    pass.launch({.stream = rig.stream}, from, to);
  };
}

/// Adds the pass that the vendor's product needs to become the row's result.
Call with_separate_pass(const Rig& rig, const GemmRow& row, const GemmTensors& model,
                        const std::shared_ptr<Tensor>& ungated, const Call& product) {
  if (row.swiglu) {
    return [product, ungated, pass = gate_halves(rig, *ungated, model.out)](GemmTensors tensors) {
      const TensorView out = std::exchange(tensors.out, *ungated);
      product(tensors);
      pass(*ungated, out);
    };
  }
  return
      [product, row, pass = epilogue_pass(rig, row, model, model.out)](const GemmTensors& tensors) {
        product(tensors);
        pass(tensors.out, addend_of(row, tensors));
      };
}

}  // namespace

Tensor exact_result(const Rig& rig, const GemmRow& shape, const GemmTensors& tensors) {
  Tensor result = exact_product(rig, tensors.a, tensors.weight);
  if (shape.relu) {
    const auto pass = epilogue_pass(rig, shape, tensors, result);
    pass(result, addend_of(shape, tensors));
    rig.device.synchronize(rig.stream);
  }
  if (shape.swiglu) {
    Tensor gated = rig.device.allocate(DType::f64, tensors.out.extents());
    gate_halves(rig, result, gated)(result, gated);
    rig.device.synchronize(rig.stream);
    return gated;
  }
  return result;
}

NamedCalls peer_calls(const Rig& rig, const Cublas& cublas, const GemmRow& row,
                      const GemmTensors& model) {
  const auto ungated = std::make_shared<Tensor>(
      rig.device.allocate(row.output, {row.swiglu ? row.batch : 0, row.m, row.n}));
  const Call product = [cublas, row](const GemmTensors& tensors) { cublas.multiply(row, tensors); };
  NamedCalls calls;
  if (row.relu || row.swiglu) {
    calls.emplace_back("cublas+pass", with_separate_pass(rig, row, model, ungated, product));
  } else if (size_of(row.input) > 1) {  // fp8 is in cuBLASLt alone
    calls.emplace_back("cublas", product);
  }
  for (const Call& call : cublas.heuristics(row, 8)) {
    if (row.swiglu) {
      calls.emplace_back("cublaslt+pass", with_separate_pass(rig, row, model, ungated, call));
    } else {
      calls.emplace_back("cublaslt", call);
    }
  }
  return calls;
}

}  // namespace cubist::bench
