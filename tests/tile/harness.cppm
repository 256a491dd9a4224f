module;
#include <string>
#include <vector>

export module cubist.tile_harness;

export import cubist;
export import cubist.reference;
export import cubist.testing;

export namespace cubist::testing {

/// Runs a program on the test device. Beside the simulator it also compiles it, for its own target
/// and, if that is sm_80, for one of the others that the same features serve.
template <class... Arguments>
void run(const Device& device, const Program& program, const Arguments&... arguments) {
  if (device.is_simulator()) {
    static int turn = 0;
    const std::vector<Target> portable{sm_80, sm_89, sm_120};
    const Target target =
        program.target == sm_80 ? portable[turn++ % portable.size()] : program.target;
    static_cast<void>(compile_to_cubin(program, {.architecture = target}));
  }
  device.load(program)(arguments...);
}

/// A kernel that is specialised for exactly these tensors.
template <class Kernel, class... Tensors>
void run_on(const Device& device, const Target& target, const Kernel& kernel,
            const Tensors&... tensors) {
  run(device, expand(target, kernel, tensors...), tensors...);
}

/// The simulator's verdict on a kernel that is specialised for exactly these tensors.
template <class Kernel, class... Tensors>
Verdict verdict_of(const Kernel& kernel, const Tensors&... tensors) {
  return simulate(expand(sm_90a, kernel, tensors...), {}, tensors...);
}

/// The elements of a tensor on `device`, with the last index running fastest.
std::vector<f64> values_on(const Device& device, const TensorView& view) {
  const Tensor host = Device::simulator().allocate(view.dtype(), view.extents());
  device.download(view, host);
  return reference::values_of(host);
}

Tensor integers_on(const Device& device, DType dtype, const Extents& extents, u64 seed,
                   int limit = 3) {
  return device.upload(reference::random_integers(dtype, extents, seed, limit));
}

Tensor zeros_on(const Device& device, DType dtype, const Extents& extents) {
  Tensor tensor = device.allocate(dtype, extents);
  device.fill_bytes(tensor, 0);
  return tensor;
}

/// Of row-major matrices, with `depth` columns in the first and as many rows in the second.
std::vector<f64> product_of(const std::vector<f64>& a, const std::vector<f64>& b,
                            std::size_t depth) {
  const std::size_t rows = a.size() / depth;
  const std::size_t columns = b.size() / depth;
  std::vector<f64> product(rows * columns);
  for (std::size_t i = 0; i < product.size(); ++i) {
    for (std::size_t k = 0; k < depth; ++k) {
      product[i] += a[i / columns * depth + k] * b[k * columns + i % columns];
    }
  }
  return product;
}

}  // namespace cubist::testing
