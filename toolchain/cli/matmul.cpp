module;
#include <algorithm>
#include <array>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module cubist.cli;

import cubist.kernels;
import cubist.kernels.tuning;
import cubist.reference;

namespace cubist::cli {
namespace {

struct NamedActivation {
  const char* name;
  Activation in_kernel;
  f64 (*exact)(f64);
};

constexpr std::array activations{
    NamedActivation{"linear", Activation::linear, reference::linear},
    NamedActivation{"relu", Activation::relu, reference::relu},
    NamedActivation{"gelu", Activation::gelu, reference::gelu},
    NamedActivation{"silu", Activation::silu, reference::silu},
};

std::optional<TensorView> find(const Tensors& tensors, const std::string& name) {
  return tensors.contains(name) ? std::optional(tensors.at(name)) : std::nullopt;
}

Tensors with_result(Tensors tensors, std::optional<DType> out_dtype) {
  const TensorView& a = tensors.at("a");
  tensors["out"] = {nullptr, out_dtype.value_or(matmul_result_type(a.dtype())),
                    matmul_extents(a, tensors.at("b"))};
  // The library takes these in the result's type.
  for (const std::string name : {"c", "bias"}) {
    const std::optional<TensorView> addend = find(tensors, name);
    if (addend && addend->dtype() == a.dtype() && out_dtype == DType::f32) {
      tensors[name] = {nullptr, DType::f32, addend->extents()};
    }
  }
  return tensors;
}

std::string scaled(f32 factor, const std::string& term) {
  std::ostringstream text;
  text << factor << " * " << term;
  return factor == 1 ? term : text.str();
}

class Matmul final : public Operation {
 public:
  [[nodiscard]] std::string name() const override { return "matmul"; }
  [[nodiscard]] std::string summary() const override {
    return "out = epilogue(alpha * a @ b + beta * c + bias), for a [..., M, K] and b [..., K, N]";
  }

  Options options() override {
    std::vector<std::string> names(activations.size());
    std::ranges::transform(activations, names.begin(), &NamedActivation::name);
    return {factor("--alpha", "Scales the product (default: 1)", alpha_),
            factor("--beta", "Scales c (default: 1 if the file has a c, else 0)", beta_),
            choice("--epilogue", "The activation (default: linear)", names, epilogue_)};
  }

  Options shape_options() override {
    constexpr i64 most = std::numeric_limits<i32>::max();
    return {integer("--m", "Rows of a", 0, most, m_), integer("--n", "Columns of b", 0, most, n_),
            integer("--k", "Columns of a, and rows of b", 0, most, k_),
            choice("--b-major", "The contiguous axis of b (default: k, as in a linear layer)",
                   {"k", "n"}, b_major_),
            flag("--bias", "Add a bias", bias_)};
  }

  [[nodiscard]] Tensors layouts(const InputFiles& file,
                                std::optional<DType> out_dtype) const override {
    Tensors tensors{{"a", file.layout("a")}, {"b", file.layout("b")}};
    if (beta_ && beta_ != 0.0F && !file.contains("c")) {
      throw InputError("--beta scales the tensor \"c\", and the file has none");
    }
    for (const std::string name : {"row_scales", "column_scales"}) {
      if (file.contains(name)) {
        throw InputError("the command does not apply \"" + name +
                         "\"; save the operands with their scales applied");
      }
    }
    if (beta_ != 0.0F && file.contains("c")) {
      tensors["c"] = file.layout("c");
    }
    if (file.contains("bias")) {
      tensors["bias"] = file.layout("bias");
    }
    return with_result(tensors, out_dtype);
  }

  [[nodiscard]] Tensors layouts(DType generated, std::optional<DType> out_dtype) const override {
    if (!m_ || !n_ || !k_) {
      throw InputError("matmul needs --inputs FILE, or all of --m, --n and --k");
    }
    const auto layout = [&](auto... extents) {
      return TensorView(nullptr, generated, {extents...});
    };
    Tensors tensors{{"a", layout(*m_, *k_)},
                    {"b", b_major_ == "k" ? layout(*n_, *k_).transposed() : layout(*k_, *n_)}};
    const DType result = out_dtype.value_or(matmul_result_type(generated));
    if (beta_.value_or(0) != 0) {
      tensors["c"] = {nullptr, result, {*m_, *n_}};
    }
    if (bias_) {
      tensors["bias"] = {nullptr, result, {*n_}};
    }
    return with_result(tensors, out_dtype);
  }

  [[nodiscard]] std::string formula(const Tensors& tensors) const override {
    const MatmulOptions options = options_for(tensors);
    const std::string sum = scaled(options.alpha, "a @ b") +
                            (tensors.contains("c") ? " + " + scaled(options.beta, "c") : "") +
                            (tensors.contains("bias") ? " + bias" : "");
    return "out = " + (epilogue_ == "linear" ? sum : epilogue_ + "(" + sum + ")");
  }

  [[nodiscard]] f64 multiply_adds(const Tensors& tensors) const override {
    const auto padded = [](i64 extent, i64 tile) {
      return static_cast<f64>(ceil_div(extent, tile) * tile);
    };
    const TensorView& out = tensors.at("out");
    constexpr f64 epilogue = 256;  // costs as much as this many terms
    f64 work = padded(tensors.at("a").extent(-1), 64) + epilogue;
    for (int axis = 0; axis < out.rank(); ++axis) {
      work *= padded(out.extent(axis), axis < out.rank() - 2 ? 1 : 128);
    }
    return work;
  }

  [[nodiscard]] Program program(const Target& target, const Tensors& tensors) const override {
    return matmul_program(target, MatmulProblem::of(tensors.at("a"), tensors.at("b"),
                                                    tensors.at("out"), options_for(tensors)));
  }

  [[nodiscard]] std::vector<KernelArgument> arguments(const Tensors& tensors) const override {
    return matmul_arguments(tensors.at("a"), tensors.at("b"), tensors.at("out"),
                            options_for(tensors));
  }

  [[nodiscard]] reference::Comparison check(const Tensors& on_host) const override {
    const MatmulOptions options = options_for(on_host);
    return reference::check_matmul(on_host.at("a"), on_host.at("b"), on_host.at("out"),
                                   {.alpha = options.alpha,
                                    .beta = options.beta,
                                    .c = find(on_host, "c"),
                                    .bias = find(on_host, "bias"),
                                    .activation = activation().exact});
  }

  [[nodiscard]] Tuner tuner() const override {
    return [this](const Device& device, const Tensors& tensors, const TuningOptions& tuning) {
      return tune_matmul(device, tensors.at("a"), tensors.at("b"), tensors.at("out"),
                         options_for(tensors), tuning);
    };
  }

 private:
  /// A `real` that notes when f32 rounds it, which an exact result must not hide.
  Option factor(const std::string& name, std::string help, std::optional<f32>& variable) {
    return {name, "X", std::move(help), [this, name, &variable](const std::string& text) {
              variable = parse_real(text);
              if (!is_exact_in_f32(text)) {
                rounded_factor_ = name + " " + text;
              }
            }};
  }

  [[nodiscard]] const NamedActivation& activation() const {
    return *std::ranges::find(activations, epilogue_, &NamedActivation::name);
  }

  [[nodiscard]] MatmulOptions options_for(const Tensors& tensors) const {
    if (rounded_factor_ && tensors.at("out").dtype() == DType::i32) {
      throw InputError(*rounded_factor_ +
                       ": an i32 result takes whole numbers that f32 holds, as it does all up to "
                       "2^24; ask for a float result with --out-dtype");
    }
    return {.alpha = alpha_.value_or(1),
            .beta = tensors.contains("c") ? beta_.value_or(1) : 0,
            .c = find(tensors, "c"),
            .bias = find(tensors, "bias"),
            .activation = activation().in_kernel};
  }

  std::optional<f32> alpha_;
  std::optional<f32> beta_;
  std::optional<std::string> rounded_factor_;
  std::string epilogue_ = "linear";
  std::optional<i64> m_;
  std::optional<i64> n_;
  std::optional<i64> k_;
  std::string b_major_ = "k";
  bool bias_ = false;
};

}  // namespace

std::unique_ptr<Operation> matmul_operation() {
  return std::make_unique<Matmul>();
}

}  // namespace cubist::cli
