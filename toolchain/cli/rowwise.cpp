// The operations over the last axis of one tensor.
module;
#include <algorithm>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.cli;

import cubist.kernels.memory;
import cubist.reference;
import cubist.reference.memory;

namespace cubist::cli {
namespace {

/// A sum of integers has no slack, as long as f64 holds it exactly.
reference::Exact sum_of(const TensorView& x, DType result) {
  constexpr f64 slack_of_2_to_53 = 0x1p33;
  reference::Exact exact = reference::sum(x);
  if (!is_float(x.dtype()) && is_integer(result)) {
    std::ranges::replace_if(exact.slack, [](f64 slack) { return slack < slack_of_2_to_53; }, 0);
  }
  return exact;
}

class Rowwise final : public Operation {
 public:
  explicit Rowwise(std::string name) : name_(std::move(name)) {}

  [[nodiscard]] std::string name() const override { return name_; }
  [[nodiscard]] std::string summary() const override {
    return "out = " + name_ + "(x)" + (is_norm() ? " * weight + bias" : "") +
           ", over the last axis";
  }

  Options options() override {
    if (!is_norm()) {
      return {};
    }
    return {real("--eps", "What a norm adds to the variance (default: 1e-5)", eps_)};
  }

  Options shape_options() override {
    constexpr i64 most = std::numeric_limits<i32>::max();
    Options options{integer("--rows", "Rows of x", 0, most, rows_),
                    integer("--cols", "Columns of x", 0, most, columns_)};
    if (is_norm()) {
      options.push_back(flag("--weight", "Multiply by a weight", weight_));
      options.push_back(flag("--bias", "Add a bias", bias_));
    }
    return options;
  }

  [[nodiscard]] Tensors layouts(const InputFiles& file,
                                std::optional<DType> out_dtype) const override {
    Tensors tensors{{"x", file.layout("x")}};
    for (const std::string name : {"weight", "bias"}) {
      if (is_norm() && file.contains(name)) {
        tensors[name] = file.layout(name);
      }
    }
    return with_result(tensors, out_dtype);
  }

  [[nodiscard]] Tensors layouts(DType generated, std::optional<DType> out_dtype) const override {
    if (!rows_ || !columns_) {
      throw InputError(name_ + " needs --inputs FILE, or both of --rows and --cols");
    }
    Tensors tensors{{"x", {nullptr, generated, {*rows_, *columns_}}}};
    if (weight_) {
      tensors["weight"] = {nullptr, generated, {*columns_}};
    }
    if (bias_) {
      tensors["bias"] = {nullptr, generated, {*columns_}};
    }
    return with_result(tensors, out_dtype);
  }

  [[nodiscard]] std::string formula(const Tensors& tensors) const override {
    return "out = " + name_ + "(x)" + (tensors.contains("weight") ? " * weight" : "") +
           (tensors.contains("bias") ? " + bias" : "");
  }

  [[nodiscard]] f64 multiply_adds(const Tensors& tensors) const override {
    constexpr f64 per_element = 512;  // it takes the simulator as long as this many
    return per_element *
           static_cast<f64>(std::max(tensors.at("x").size(), tensors.at("out").size()));
  }

  [[nodiscard]] Program program(const Target& target, const Tensors& tensors) const override {
    return job(tensors).program(target);
  }

  [[nodiscard]] std::vector<KernelArgument> arguments(const Tensors& tensors) const override {
    return job(tensors).arguments();
  }

  [[nodiscard]] reference::Comparison check(const Tensors& on_host) const override {
    const TensorView& x = on_host.at("x");
    if (!is_norm()) {
      return reference::compare(on_host.at("out"), name_ == "sum"
                                                       ? sum_of(x, on_host.at("out").dtype())
                                                       : reference::softmax(x));
    }
    const auto [weight, bias, eps] = norm_options(on_host);
    const auto norm = name_ == "layer_norm" ? reference::layer_norm : reference::rms_norm;
    return reference::compare(on_host.at("out"), norm(x, {weight, bias, eps}));
  }

 private:
  [[nodiscard]] bool is_norm() const { return name_.ends_with("norm"); }

  [[nodiscard]] DType result_type(DType input) const {
    if (name_ == "sum" && !is_float(input)) {
      return input == DType::u64 ? input : DType::i64;
    }
    return size_of(input) == 1 ? DType::bf16 : input;
  }

  [[nodiscard]] Tensors with_result(Tensors tensors, std::optional<DType> out_dtype) const {
    const TensorView x = tensors.at("x");
    Extents extents;
    for (int axis = 0; axis < x.rank() - (name_ == "sum" ? 1 : 0); ++axis) {
      extents.push_back(x.extent(axis));
    }
    tensors["out"] = {nullptr, out_dtype.value_or(result_type(x.dtype())), extents};
    return tensors;
  }

  [[nodiscard]] NormOptions norm_options(const Tensors& tensors) const {
    const auto find = [&](const std::string& name) {
      return tensors.contains(name) ? std::optional(tensors.at(name)) : std::nullopt;
    };
    return {
        .weight = find("weight"), .bias = find("bias"), .eps = eps_.value_or(NormOptions{}.eps)};
  }

  [[nodiscard]] MemoryJob job(const Tensors& tensors) const {
    const TensorView& x = tensors.at("x");
    const TensorView& out = tensors.at("out");
    if (!is_norm()) {
      return name_ == "sum" ? reduce_job(Reduction::sum, x, out) : softmax_job(x, out);
    }
    return (name_ == "layer_norm" ? layer_norm_job : rms_norm_job)(x, out, norm_options(tensors));
  }

  std::string name_;
  std::optional<f32> eps_;
  std::optional<i64> rows_;
  std::optional<i64> columns_;
  bool weight_ = false;
  bool bias_ = false;
};

}  // namespace

std::unique_ptr<Operation> rowwise_operation(std::string name) {
  return std::make_unique<Rowwise>(std::move(name));
}

}  // namespace cubist::cli
