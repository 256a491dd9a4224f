module;
#include <algorithm>
#include <array>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.cli;

import cubist.kernels.conv;
import cubist.kernels.tuning;
import cubist.reference;

namespace cubist::cli {
namespace {

constexpr i64 most = std::numeric_limits<i32>::max();

/// One number for both axes, or the height's and the width's.
Option both_axes(std::string name, std::string help, i64 least, std::array<int, 2>& variable) {
  return {std::move(name), "N[,N]", std::move(help), [least, &variable](const std::string& text) {
            const std::vector<i64> sizes = parse_integers(text, least, most);
            if (sizes.size() > 2) {
              throw InputError("expected one number, or a height and a width, not '" + text + "'");
            }
            variable = {static_cast<int>(sizes.front()), static_cast<int>(sizes.back())};
          }};
}

class Conv2d final : public Operation {
 public:
  [[nodiscard]] std::string name() const override { return "conv2d"; }
  [[nodiscard]] std::string summary() const override {
    return "out = conv2d(x, weight) + bias, for x [N, H, W, C] and weight [K, R, S, C / groups]";
  }

  Options options() override {
    return {
        both_axes("--stride", "Between windows (default: 1)", 1, options_.stride),
        both_axes("--padding", "Zeros on each side (default: 0)", 0, options_.padding),
        both_axes("--dilation", "Between taps (default: 1)", 1, options_.dilation),
        integer("--groups", "Of channels and of filters (default: 1)", 1, most, options_.groups),
        flag("--tf32", "Let f32 be rounded to tf32", options_.tf32)};
  }

  Options shape_options() override {
    return {integer("--n", "Images (default: 1)", 0, most, images_),
            both_axes("--hw", "Their height and width", 1, image_),
            integer("--c", "Their channels", 0, most, channels_),
            integer("--k", "Filters", 0, most, filters_),
            both_axes("--filter", "Their height and width (default: 3)", 1, filter_),
            flag("--bias", "Add a bias", bias_)};
  }

  [[nodiscard]] Tensors layouts(const InputFiles& file,
                                std::optional<DType> out_dtype) const override {
    Tensors tensors{{"x", file.layout("x")}, {"weight", file.layout("weight")}};
    if (file.contains("bias")) {
      tensors["bias"] = file.layout("bias");
    }
    return with_result(tensors, out_dtype);
  }

  [[nodiscard]] Tensors layouts(DType generated, std::optional<DType> out_dtype) const override {
    if (image_[0] == 0 || !channels_ || !filters_) {
      throw InputError("conv2d needs --inputs FILE, or all of --hw, --c and --k");
    }
    Tensors tensors{
        {"x", {nullptr, generated, {images_, image_[0], image_[1], *channels_}}},
        {"weight",
         {nullptr, generated, {*filters_, filter_[0], filter_[1], *channels_ / options_.groups}}}};
    if (bias_) {
      tensors["bias"] = {nullptr, generated, {*filters_}};
    }
    return with_result(tensors, out_dtype);
  }

  [[nodiscard]] std::string formula(const Tensors& tensors) const override {
    return std::string{"out = conv2d(x, weight)"} + (tensors.contains("bias") ? " + bias" : "");
  }

  [[nodiscard]] f64 multiply_adds(const Tensors& tensors) const override {
    const TensorView& weight = tensors.at("weight");
    constexpr f64 epilogue = 256;  // costs as much as this many terms
    const auto taps = static_cast<f64>(weight.extent(1) * weight.extent(2));
    const auto channels = static_cast<f64>(std::max<i64>(weight.extent(3), 64));
    return static_cast<f64>(tensors.at("out").size()) * (taps * channels + epilogue);
  }

  [[nodiscard]] Program program(const Target& target, const Tensors& tensors) const override {
    return conv2d_program(target, Conv2dProblem::of(tensors.at("x"), tensors.at("weight"),
                                                    tensors.at("out"), options_for(tensors)));
  }

  [[nodiscard]] std::vector<KernelArgument> arguments(const Tensors& tensors) const override {
    return conv2d_arguments(tensors.at("x"), tensors.at("weight"), tensors.at("out"),
                            options_for(tensors));
  }

  [[nodiscard]] reference::Comparison check(const Tensors& on_host) const override {
    return conv2d_call(on_host.at("x"), on_host.at("weight"), on_host.at("out"),
                       options_for(on_host))
        .compare(on_host)[0]
        .second;
  }

  [[nodiscard]] Tuner tuner() const override {
    return [this](const Device& device, const Tensors& tensors, const TuningOptions& tuning) {
      return tune_conv2d(device, tensors.at("x"), tensors.at("weight"), tensors.at("out"),
                         options_for(tensors), tuning);
    };
  }

 private:
  [[nodiscard]] Tensors with_result(Tensors tensors, std::optional<DType> out_dtype) const {
    const TensorView x = tensors.at("x");
    if (options_.tf32 && x.dtype() != DType::f32) {
      throw InputError("--tf32 is for f32 inputs, but x is " + x.describe());
    }
    tensors["out"] = {nullptr, out_dtype.value_or(x.dtype()),
                      conv2d_extents(x, tensors.at("weight"), options_)};
    // The library takes it in the result's type.
    if (tensors.contains("bias") && tensors["bias"].dtype() == x.dtype() &&
        out_dtype == DType::f32) {
      tensors["bias"] = {nullptr, DType::f32, tensors["bias"].extents()};
    }
    return tensors;
  }

  [[nodiscard]] Conv2dOptions options_for(const Tensors& tensors) const {
    Conv2dOptions options = options_;
    if (tensors.contains("bias")) {
      options.bias = tensors.at("bias");
    }
    return options;
  }

  Conv2dOptions options_;
  i64 images_ = 1;
  std::array<int, 2> image_{0, 0};
  std::array<int, 2> filter_{3, 3};
  std::optional<i64> channels_;
  std::optional<i64> filters_;
  bool bias_ = false;
};

}  // namespace

std::unique_ptr<Operation> conv2d_operation() {
  return std::make_unique<Conv2d>();
}

}  // namespace cubist::cli
