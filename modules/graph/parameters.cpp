// From a checkpoint's tensors to the bytes of a DAG's constants, on the host.
module;
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <sstream>
#include <string>
#include <vector>

module cubist.graph;

namespace cubist {

std::vector<std::string> ParameterSource::names() const {
  std::vector<std::string> names = file_ ? file_->names() : std::vector<std::string>{};
  for (const auto& [name, tensor] : tensors_) {
    names.push_back(name);
  }
  return names;
}

std::optional<TensorView> ParameterSource::layout(const std::string& name) const {
  if (file_) {
    return file_->contains(name) ? std::optional{file_->layout(name)} : std::nullopt;
  }
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? std::nullopt : std::optional{found->second};
}

Tensor ParameterSource::read(const std::string& name) const {
  if (!layout(name)) {
    graphs::reject("there is no parameter '", name, "'");
  }
  if (!file_ && tensors_.at(name).data() == nullptr) {
    graphs::reject("the parameter '", name, "' has no memory");
  }
  return file_ ? file_->read(name) : Tensor{tensors_.at(name), nullptr};
}

}  // namespace cubist

namespace cubist::graphs {
namespace {

using detail::concat;

/// Whether `bits` of the float type `dtype` are `number`, but for rounding. fp8 saturates.
bool is_rounding_of(f64 number, DType dtype, u64 bits) {
  // The narrowest float reaches 448, so most numbers need no second look.
  if (std::abs(number) <= 448 || std::isnan(number)) {
    return true;
  }
  const f64 stored = decode(dtype, bits);
  return stored == number ||
         std::abs(stored / number - 1) <= (dtype == DType::e5m2 ? 0x1p-3 : 0x1p-4);
}

/// Some numbers of any tensor may be too small for its new type, but not its largest.
void check_underflow(f64 largest, DType dtype, const std::string& name) {
  const f64 stored = decode(dtype, encode(dtype, largest));
  if (largest < 1 && std::abs(stored - largest) > largest / 8) {
    std::ostringstream text;
    text << "'" << name << "' holds no number above " << largest << " in size, which "
         << name_of(dtype) << " rounds to " << stored << "; give it a wider type, or scale it";
    reject(text.str());
  }
}

Tensor values_of(const std::string& name, const ParameterSource& source,
                 const Quantisations& quantised) {
  return quantised.contains(name) ? dequantised(name, quantised.at(name), source)
                                  : source.read(name);
}

ConstantRecipe::Values computed(const DagBuffer& buffer, const ParameterSource& source,
                                const Quantisations& quantised) {
  std::vector<ConstantRecipe::Values> inputs;
  for (const ParameterType& parameter : buffer.recipe.parameters) {
    const Tensor wide =
        converted(values_of(parameter.name, source, quantised), DType::f64, parameter.name);
    const auto* first = static_cast<const f64*>(wide.data());
    inputs.emplace_back(first, first + wide.size());
  }
  ConstantRecipe::Values values = buffer.recipe.compute(inputs);
  if (std::ssize(values) != buffer.view.size()) {
    reject("the recipe of '", buffer.name, "' gave ", values.size(), " numbers for ",
           buffer.view.describe());
  }
  return values;
}

}  // namespace

Tensor converted(const TensorView& source, DType dtype, const std::string& name) {
  const Device host = Device::simulator();
  const Tensor copy = source.is_dense() ? Tensor{} : host.upload(source);
  const auto* from = static_cast<const std::byte*>(source.is_dense() ? source.data() : copy.data());
  Tensor result = host.allocate(dtype, source.extents());
  auto* to = static_cast<std::byte*>(result.data());
  const int from_size = size_of(source.dtype());
  const int to_size = size_of(dtype);
  f64 largest = 0;
  for (i64 left = source.size(); left > 0; --left, from += from_size, to += to_size) {
    u64 bits = 0;
    std::memcpy(&bits, from, from_size);
    const f64 number = decode(source.dtype(), bits);
    largest = std::max(largest, std::abs(number));
    // i64 and u64 share their bits wherever both hold a number, which f64 would round.
    const bool keeps_bits =
        is_integer(source.dtype()) && is_integer(dtype) && from_size == 8 && to_size == 8;
    bool fits = bits >> 63 == 0 || source.dtype() == dtype;
    if (!keeps_bits) {
      bits = encode(dtype, number);
      fits = is_float(dtype) ? is_rounding_of(number, dtype, bits) : decode(dtype, bits) == number;
    }
    if (!fits) {
      reject("'", name, "' holds ", std::to_string(number), ", which ", name_of(dtype), " cannot");
    }
    std::memcpy(to, &bits, to_size);
  }
  check_underflow(largest, dtype, name);
  return result;
}

Quantisations check_parameters(const std::vector<ParameterType>& wanted,
                               const ParameterSource& source) {
  Quantisations quantised = find_quantised(wanted, source);
  std::vector<std::string> faults;
  for (const ParameterType& parameter : wanted) {
    const std::string type = TensorView{nullptr, parameter.dtype, parameter.extents}.describe();
    const std::optional<TensorView> found = source.layout(parameter.name);
    if (!found) {
      faults.push_back(concat("'", parameter.name, "', ", type, ", is missing"));
    } else if (found->extents() != parameter.extents ||
               (is_float(found->dtype()) != is_float(parameter.dtype) &&
                !quantised.contains(parameter.name))) {
      faults.push_back(
          concat("'", parameter.name, "' is ", found->describe(), ", but the graph has ", type));
    }
  }
  if (!faults.empty()) {
    const std::size_t shown = std::min<std::size_t>(faults.size(), 8);
    reject("cannot load the parameters: ", detail::join(std::span{faults}.first(shown), "; "),
           shown < faults.size() ? concat("; and ", faults.size() - shown, " more") : "");
  }
  return quantised;
}

std::vector<std::byte> make_constant(const DagBuffer& buffer, const ParameterSource& source,
                                     const Quantisations& quantised) {
  const TensorView& layout = buffer.view;
  std::vector<std::byte> bytes(layout.span_bytes());
  const auto store = [&](const TensorView& values) {
    const TensorView to{bytes.data(), layout.dtype(), layout.extents(), layout.strides()};
    if (values.dtype() == layout.dtype()) {
      copy_on_host(to, values);
    } else {
      copy_on_host(to, converted(values, layout.dtype(), buffer.name));
    }
  };
  if (buffer.recipe.compute) {
    ConstantRecipe::Values values = computed(buffer, source, quantised);
    store({values.data(), DType::f64, layout.extents()});
  } else {
    store(values_of(buffer.recipe.parameters.front().name, source, quantised));
  }
  return bytes;
}

}  // namespace cubist::graphs
