module;
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

module cubist.cli;

import cubist.kernels.attention;
import cubist.reference.attention;

namespace cubist::cli {
namespace {

std::optional<TensorView> tensor_if_any(const Tensors& tensors, const std::string& name) {
  return tensors.contains(name) ? std::optional(tensors.at(name)) : std::nullopt;
}

class Attention final : public Operation {
 public:
  [[nodiscard]] std::string name() const override { return "attention"; }
  [[nodiscard]] std::string summary() const override {
    return "out = softmax(scale * q @ k^T) @ v, for q [B, Hq, Sq, D] and k, v [B, Hkv, Sk, D]";
  }

  Options options() override {
    return {
        flag("--causal", "The last query sees every key, and each before it one fewer", causal_),
        real("--scale", "Scales the scores (default: 1 / sqrt(D))", scale_)};
  }

  Options shape_options() override {
    constexpr i64 most = std::numeric_limits<i32>::max();
    return {integer("--batch", "Sequences (default: 1)", 0, most, batch_),
            integer("--hq", "Heads of q (default: 1)", 0, most, heads_),
            integer("--hkv", "Heads of k and v (default: those of q)", 0, most, key_heads_),
            integer("--sq", "Queries of each sequence", 0, most, queries_),
            integer("--sk", "Keys of each sequence", 0, most, keys_),
            integer("--d", "The head dimension", 0, most, depth_)};
  }

  [[nodiscard]] Tensors layouts(const InputFiles& file,
                                std::optional<DType> out_dtype) const override {
    Tensors tensors{{"q", file.layout("q")}, {"k", file.layout("k")}, {"v", file.layout("v")}};
    for (const std::string optional : {"lengths", "page_table"}) {
      if (file.contains(optional)) {
        tensors[optional] = file.layout(optional);
      }
    }
    return with_result(tensors, out_dtype);
  }

  [[nodiscard]] Tensors layouts(DType generated, std::optional<DType> out_dtype) const override {
    if (!queries_ || !keys_ || !depth_) {
      throw InputError("attention needs --inputs FILE, or all of --sq, --sk and --d");
    }
    const TensorView q{nullptr, generated, {batch_, heads_, *queries_, *depth_}};
    const TensorView k{nullptr, generated, {batch_, key_heads_.value_or(heads_), *keys_, *depth_}};
    return with_result({{"q", q}, {"k", k}, {"v", k}}, out_dtype);
  }

  [[nodiscard]] std::string formula(const Tensors& tensors) const override {
    std::ostringstream text;
    text << "out = " << (causal_ ? "causal_softmax" : "softmax") << "(q @ k^T";
    if (scale_) {
      text << " * " << *scale_;
    } else {
      text << " / sqrt(" << tensors.at("q").extent(-1) << ")";
    }
    return text.str() + ") @ v";
  }

  [[nodiscard]] f64 multiply_adds(const Tensors& tensors) const override {
    const auto padded = [](i64 extent, i64 tile) {
      return static_cast<f64>(ceil_div(extent, tile) * tile);
    };
    const TensorView& q = tensors.at("q");
    const auto table = tensor_if_any(tensors, "page_table");
    const f64 keys = padded((tensors.at("k").extent(2) * (table ? table->extent(1) : 1)) + 1, 64);
    constexpr f64 softmax = 256;  // costs as much as this many terms
    return padded(q.extent(0) * q.extent(1) * q.extent(2), 16) * keys *
           ((2 * padded(q.extent(3), 32)) + softmax);
  }

  [[nodiscard]] Program program(const Target& target, const Tensors& tensors) const override {
    return attention_program(target, problem_of(tensors));
  }

  [[nodiscard]] std::vector<KernelArgument> arguments(const Tensors& tensors) const override {
    return attention_arguments(tensors.at("q"), tensors.at("k"), tensors.at("v"), tensors.at("out"),
                               options_for(tensors));
  }

  [[nodiscard]] reference::Comparison check(const Tensors& on_host) const override {
    return reference::check_attention({.q = on_host.at("q"),
                                       .k = on_host.at("k"),
                                       .v = on_host.at("v"),
                                       .causal = causal_,
                                       .scale = scale_,
                                       .lengths = tensor_if_any(on_host, "lengths"),
                                       .page_table = tensor_if_any(on_host, "page_table")},
                                      on_host.at("out"));
  }

 private:
  [[nodiscard]] Tensors with_result(Tensors tensors, std::optional<DType> out_dtype) const {
    const TensorView& q = tensors.at("q");
    tensors["out"] = {nullptr, out_dtype.value_or(q.dtype()), q.extents()};
    static_cast<void>(problem_of(tensors));  // refuses what the other members cannot take
    return tensors;
  }

  [[nodiscard]] AttentionOptions options_for(const Tensors& tensors) const {
    return {.causal = causal_,
            .scale = scale_,
            .lengths = tensor_if_any(tensors, "lengths"),
            .page_table = tensor_if_any(tensors, "page_table")};
  }

  [[nodiscard]] AttentionProblem problem_of(const Tensors& tensors) const {
    return AttentionProblem::of(tensors.at("q"), tensors.at("k"), tensors.at("v"),
                                tensors.at("out"), options_for(tensors));
  }

  bool causal_ = false;
  std::optional<f32> scale_;
  i64 batch_ = 1;
  i64 heads_ = 1;
  std::optional<i64> key_heads_;
  std::optional<i64> queries_;
  std::optional<i64> keys_;
  std::optional<i64> depth_;
};

}  // namespace

std::unique_ptr<Operation> attention_operation() {
  return std::make_unique<Attention>();
}

}  // namespace cubist::cli
