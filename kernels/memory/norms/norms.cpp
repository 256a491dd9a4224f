module;
#include <optional>
#include <string>
#include <string_view>
#include <vector>

module cubist.kernels.memory;

import :views;

namespace cubist::library {
namespace {

rowwise::Forms rows_of(const auto& problem) {
  return {{problem.x}, {problem.out}};
}

auto checked(const char* name, auto& x, const rowwise::Affine<TensorView, f32>& affine) {
  x.out.infer(x.x.dtype(), x.x.extents());
  x.eps = affine.eps;
  rowwise::check(name, {{"x", &x.x}, {"out", &x.out}}, affine);
  auto problem = op::forms_of(x);
  problem.out.in_place_with = memory::is_in_place(x.x, x.out) ? "x" : "";
  return problem;
}

op::Reference by_rows(rowwise::Kind kind, const TensorView& x,
                      const rowwise::Affine<TensorView, f32>& affine) {
  return {.row = [=](std::string_view /*output*/, const Extents& row) {
    return rowwise::exact(kind, rowwise::values_of(x, row), affine);
  }};
}

}  // namespace

// ---- Softmax ----

Softmax::Problem Softmax::check(Operands<op::Views>& x, const Settings& /*settings*/) {
  return checked(name, x, {});
}

Softmax::Problem Softmax::dynamic(Problem problem, op::Range range) {
  rowwise::make_dynamic(rows_of(problem), {&problem.x, &problem.out}, range);
  return problem;
}

std::vector<MemoryTiling> Softmax::candidates(const Target& target, const Problem& problem) {
  return rowwise::candidates(target, rows_of(problem));
}

void Softmax::kernel(Scope& s, const Problem& problem, const Config& tiling,
                     const Operands<op::Staged>& x) {
  rowwise::kernel(s, rowwise::Kind::softmax, rows_of(problem), tiling,
                  {{x.x}, {x.out}, {.eps = x.eps.as<f32>()}});
}

op::Reference Softmax::reference(const Operands<op::Views>& x, const Settings& /*settings*/) {
  return by_rows(rowwise::Kind::softmax, x.x, {});
}

Softmax::Operands<op::Views> Softmax::example(const Sizes& sizes, const op::ExampleTypes& types,
                                              const Settings& /*settings*/) {
  return {.x = sizes.layout(types.input)};
}

std::string Softmax::formula(const Operands<op::Views>& /*x*/, const Settings& /*settings*/) {
  return "out = softmax(x)";
}

// ---- The norms ----

template <rowwise::Kind Kind>
auto Norm<Kind>::check(Operands<op::Views>& x, const Settings& settings) -> Problem {
  return checked(name, x, {x.weight, x.bias, settings.eps});
}

template <rowwise::Kind Kind>
auto Norm<Kind>::dynamic(Problem problem, op::Range range) -> Problem {
  rowwise::make_dynamic(rows_of(problem), {&problem.x, &problem.out}, range);
  return problem;
}

template <rowwise::Kind Kind>
std::vector<MemoryTiling> Norm<Kind>::candidates(const Target& target, const Problem& problem) {
  return rowwise::candidates(target, rows_of(problem));
}

template <rowwise::Kind Kind>
void Norm<Kind>::kernel(Scope& s, const Problem& problem, const Config& tiling,
                        const Operands<op::Staged>& x) {
  rowwise::kernel(s, Kind, rows_of(problem), tiling,
                  {{x.x}, {x.out}, {x.weight, x.bias, x.eps.as<f32>()}});
}

template <rowwise::Kind Kind>
op::Reference Norm<Kind>::reference(const Operands<op::Views>& x, const Settings& settings) {
  return by_rows(Kind, x.x, {x.weight, x.bias, settings.eps});
}

template <rowwise::Kind Kind>
auto Norm<Kind>::example(const Sizes& sizes, const op::ExampleTypes& types,
                         const Settings& /*settings*/) -> Operands<op::Views> {
  const std::optional<TensorView> row = TensorView{nullptr, types.input, {sizes.columns}};
  return {.x = {nullptr, types.input, {sizes.rows, sizes.columns}},
          .weight = sizes.weight ? row : std::nullopt,
          .bias = sizes.bias ? row : std::nullopt};
}

template <rowwise::Kind Kind>
std::string Norm<Kind>::formula(const Operands<op::Views>& x, const Settings& /*settings*/) {
  return cubist::detail::concat("out = ", name, "(x)", x.weight ? " * weight" : "",
                                x.bias ? " + bias" : "");
}

template struct Norm<rowwise::Kind::layer_norm>;
template struct Norm<rowwise::Kind::rms_norm>;

}  // namespace cubist::library

namespace cubist {

void softmax(const Device& device, const TensorView& x, const TensorView& out, Stream stream) {
  op::run<library::Softmax>(device, {x, out}, {}, {.stream = stream});
}

void layer_norm(const Device& device, const TensorView& x, const TensorView& out,
                const NormOptions& options, Stream stream) {
  op::run<library::LayerNorm>(device, {x, out, {}, options.weight, options.bias}, {options.eps},
                              {.stream = stream, .exact = options.exact});
}

void rms_norm(const Device& device, const TensorView& x, const TensorView& out,
              const NormOptions& options, Stream stream) {
  op::run<library::RmsNorm>(device, {x, out, {}, options.weight, options.bias}, {options.eps},
                            {.stream = stream, .exact = options.exact});
}

MemoryJob softmax_job(const TensorView& x, const TensorView& out) {
  return op::call<library::Softmax>({x, out});
}

MemoryJob layer_norm_job(const TensorView& x, const TensorView& out, const NormOptions& options) {
  return op::call<library::LayerNorm>({x, out, {}, options.weight, options.bias}, {options.eps});
}

MemoryJob rms_norm_job(const TensorView& x, const TensorView& out, const NormOptions& options) {
  return op::call<library::RmsNorm>({x, out, {}, options.weight, options.bias}, {options.eps});
}

}  // namespace cubist
