module;
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <utility>
#include <vector>

module cubist.cli;

import cubist.reference;
import cubist.safetensors;

namespace cubist::cli {
namespace {

Tensor widened(const TensorView& narrow) {
  const std::vector<f64> values = reference::values_of(narrow);
  return Device::simulator().upload(std::vector<f32>(values.begin(), values.end()),
                                    narrow.extents());
}

}  // namespace

Tensors views_of(const Storage& storage) {
  return {storage.begin(), storage.end()};
}

Tensor arranged_as(const TensorView& view, Tensor elements) {
  const TensorView arranged(elements.data(), view.dtype(), view.extents(), view.strides());
  return {arranged, std::make_shared<Tensor>(std::move(elements))};
}

Inputs::Inputs(const Operation& operation, const Source& source) {
  if (source.files.empty()) {
    layouts_ = operation.layouts(source.dtype.value_or(DType::bf16), source.out_dtype);
    return;
  }
  layouts_ = operation.layouts(files_.emplace(source.files), source.out_dtype);
  std::vector<std::string> used;
  for (const auto& [name, layout] : layouts_) {
    if (name != "out") {
      used.push_back(name);
    }
  }
  files_->check_use(used);
}

void Inputs::check_size() const {
  i64 left = max_gibibytes << 30;
  for (const auto& [name, layout] : layouts_) {
    if (layout.size_bytes() > left) {
      throw InputError(detail::concat(name, " is ", layout.describe(), ", of ", layout.size_bytes(),
                                      " bytes, and the limit for all tensors together is ",
                                      max_gibibytes, " GiB"));
    }
    left -= layout.size_bytes();
  }
}

Storage Inputs::load(u64 seed) const {
  check_size();
  const Device host = Device::simulator();
  std::mt19937_64 seeds(seed);
  Storage storage;
  for (const auto& [name, layout] : layouts_) {
    if (name == "out") {
      storage[name] = host.allocate(layout.dtype(), layout.extents());
      host.fill_bytes(storage[name], 0xFF);
    } else if (files_) {
      Tensor stored = files_->read(name);
      storage[name] = stored.dtype() == layout.dtype() ? std::move(stored) : widened(stored);
    } else {
      storage[name] =
          arranged_as(layout, reference::random_normal(layout.dtype(), {layout.size()}, seeds()));
    }
  }
  return storage;
}

}  // namespace cubist::cli
