module;
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numbers>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

module cubist.kernels.memory;

import cubist.reference;
import :map_kernel;
import :row_tiling;
import :size_classes;
import :views;

namespace cubist::library {
namespace {

using memory::MapForms;
using memory::reject;
using memory::ViewList;

/// The axis, other than the last, along which a view's elements are closest.
std::optional<int> closer_axis(const TensorView& view) {
  std::optional<int> closest;
  for (int axis = 0; axis < view.rank() - 1; ++axis) {
    if (view.stride(axis) != 0 && view.stride(axis) < view.stride(closest.value_or(-1))) {
      closest = axis;
    }
  }
  return closest;
}

/// Sorts and merges the axes by the output's strides. If an input's elements are closest along
/// another axis than the last, that one becomes the last but one. Gives whether the last axis is
/// still a row of the output as it was given.
bool lay_out(TensorView& out, std::span<TensorView> inputs) {
  const TensorView given = out;
  ViewList views{out};
  views.insert(views.end(), inputs.begin(), inputs.end());
  views = memory::sorted_and_merged(views);
  std::optional<int> other;
  for (std::size_t i = 1; i < views.size() && !other; ++i) {
    other = closer_axis(views[i]);
  }
  for (std::size_t i = 0; i < views.size(); ++i) {
    const TensorView& view = views[i];
    (i == 0 ? out : inputs[i - 1]) =
        other ? memory::with_axis_of(memory::without_axis(view, *other), view, *other).transposed()
              : view;
  }
  return out.rank() > 1 && memory::is_row_length(out.extent(-1), given);
}

/// For views with the same extents.
bool is_same_view(const TensorView& a, const TensorView& b) {
  const ViewList both = memory::merged({a, b});
  return a.data() == b.data() && a.dtype() == b.dtype() && both[0].strides() == both[1].strides();
}

/// An output that is not given has the type of the first input, and the extents that all broadcast
/// to. Then the inputs are broadcast.
void check_operands(const char* name, op::OutputView& out, std::span<TensorView> inputs) {
  if (out.is_given()) {
    out.infer(out.dtype(), out.extents());
  } else if (inputs.empty()) {
    reject(name, " has no input that gives its extents, so it needs an out");
  } else {
    Extents extents = std::ranges::max(inputs, {}, &TensorView::rank).extents();
    for (const TensorView& input : inputs) {
      for (int axis = -input.rank(); axis < 0; ++axis) {
        i64& extent = extents[extents.size() + axis];
        extent = extent == 1 ? input.extent(axis) : extent;
      }
    }
    out.infer(inputs.front().dtype(), extents);
  }
  memory::check_numbers(name, "out", out);
  for (TensorView& input : inputs) {
    memory::check_numbers(name, "an input", input);
    input = input.broadcast_to(out.extents());
  }
}

/// A row up to this long shares a block with others, so each doubling is a size class.
constexpr int longest_short_row = 2048;

/// The output comes first.
void make_dynamic(const std::vector<TensorForm*>& forms, bool has_fixed_length, op::Range range) {
  const int rank = forms.front()->extents.size();
  const auto is_transposed = [](const TensorForm* form) { return memory::is_transposed(*form); };
  if (rank == 1) {
    memory::make_length_dynamic(forms, range);
  } else if (std::ranges::any_of(forms, is_transposed)) {
    memory::make_transpose_dynamic(forms, range);
  } else {
    if (!has_fixed_length) {
      const i64 length = forms.front()->extents[rank - 1];
      memory::make_length_dynamic(forms, range,
                                  length > longest_short_row
                                      ? memory::many_tiles
                                      : memory::power_of_two(length, 2, longest_short_row));
    }
    memory::make_rows_dynamic(forms, rank - 1, range);
  }
}

MapForms forms_of(const Map::Problem& problem) {
  MapForms forms{problem.out};
  forms.insert(forms.end(), problem.x.begin(), problem.x.end());
  return forms;
}

/// That of `input` which is broadcast to a row of `out`.
TensorView row_of(const TensorView& input, const TensorView& out, const Extents& row) {
  TensorView view = input.broadcast_to(out.extents());
  for (const i64 index : row) {
    view = view.select(0, index);
  }
  return view.rank() == 0 ? view.reshaped({1}) : view;
}

/// 1 + erf cancels in the tail. The polynomial for 16-bit results does not, but is less close.
op::Exact exact_gelu(f64 x, DType result) {
  const f64 value = x == -infinity ? 0 : x * std::erfc(-x / std::numbers::sqrt2) / 2;
  return {value, result == DType::f32 ? std::abs(x) * 0x1p-22 + 0x1p-149
                                      : std::abs(value) * (x < -4.5 ? 5e-4 : 5e-5) + 1e-36};
}

}  // namespace

// ---- A user's function ----

Map::Problem Map::check(Operands<op::Views>& x, const Settings& settings) {
  if (!settings.function) {
    reject("map needs a function, which only C++ can give");
  }
  const Elementwise& function = *settings.function;
  if (std::ssize(x.x) != function.inputs()) {
    reject("the function takes ", function.inputs(), " inputs, but ", x.x.size(), " are given");
  }
  check_operands(name, x.out, x.x);

  // The output can be in place with only one argument, which then serves all inputs that equal it.
  ViewList distinct;
  std::vector<int> sources;
  std::vector<DType> types;
  std::optional<int> in_place;
  for (const TensorView& input : x.x) {
    types.push_back(input.dtype());
    if (in_place && is_same_view(input, distinct[*in_place])) {
      sources.push_back(*in_place);
      continue;
    }
    sources.push_back(static_cast<int>(distinct.size()));
    in_place = !in_place && memory::is_in_place(input, x.out) ? sources.back() : in_place;
    distinct.push_back(input);
  }
  x.x = distinct;
  const bool has_fixed_length = lay_out(x.out, x.x);

  const auto apply = [&](std::span<const UntypedLine> each) { return function.apply(each); };
  Problem problem{op::forms_of(x),
                  sources,
                  {function, memory::code_of(types, x.out.dtype(), apply)},
                  has_fixed_length};
  problem.out.in_place_with = in_place ? cubist::detail::concat("x", *in_place) : "";
  return problem;
}

Map::Problem Map::dynamic(Problem problem, op::Range range) {
  std::vector<TensorForm*> forms{&problem.out};
  for (TensorForm& input : problem.x) {
    forms.push_back(&input);
  }
  make_dynamic(forms, problem.has_fixed_length, range);
  return problem;
}

std::vector<MemoryTiling> Map::candidates(const Target& target, const Problem& problem) {
  return memory::map_tilings(target, library::forms_of(problem));
}

void Map::kernel(Scope& s, const Problem& problem, const Config& tiling,
                 const Operands<op::Staged>& x) {
  const auto apply = [&](std::span<const UntypedLine> distinct) {
    std::vector<UntypedLine> all;
    all.reserve(problem.sources.size());
    for (const int source : problem.sources) {
      all.push_back(distinct[source]);
    }
    return problem.user.function.value().apply(all);
  };
  memory::map_elements(s, library::forms_of(problem), {apply, {x.x.begin(), x.x.end()}, x.out},
                       tiling);
}

/// A user's function has no form in f64, so the simulator applies it, with a thread to an element.
/// The card's approximate instructions may differ from it in their last digits.
op::Reference Map::reference(const Operands<op::Views>& x, const Settings& settings) {
  const auto one_by_one = [&](Scope& s, std::vector<UntypedIn> inputs, UntypedOut out) {
    s.grid(ceil_div(out.extent(0), warp_size), warp_size);
    const Value<i32> i = s.global_index();
    s.if_(i < out.extent(0), [&] {
      std::vector<UntypedLine> elements;
      elements.reserve(inputs.size());
      for (const UntypedIn& input : inputs) {
        elements.push_back(input.load_vector({i}, 1));
      }
      out.store_vector({i}, settings.function.value().apply(elements));
    });
  };
  const TensorSpec line = shape(cubist::dynamic);
  std::vector<TypedSpec> specs;
  specs.reserve(x.x.size());
  for (const TensorView& input : x.x) {
    specs.push_back({input.dtype(), line});
  }
  const Device cpu = Device::simulator();
  const DType type = is_float(x.out.dtype()) ? DType::f64 : x.out.dtype();
  const Executable apply = compile(cpu, one_by_one, specs, TypedSpec{type, line});
  const auto row = [=](std::string_view /*output*/, const Extents& at) {
    std::vector<KernelArgument> arguments;
    arguments.reserve(x.x.size() + 1);
    for (const TensorView& input : x.x) {
      arguments.emplace_back(cpu.upload(row_of(input, x.out, at)));
    }
    const Tensor out = cpu.allocate(type, row_of(x.out, x.out, at).extents());
    arguments.emplace_back(out);
    apply.launch({}, arguments);
    std::vector<op::Exact> elements;
    for (const f64 value : reference::values_of(out)) {
      elements.push_back({value, is_float(type) ? (std::abs(value) + 1) * 0x1p-19 : 0});
    }
    return elements;
  };
  return {.terms = 4096, .row = row};
}

// ---- The library's functions ----

template <Unary Function>
auto UnaryMap<Function>::check(Operands<op::Views>& x, const Settings& /*settings*/) -> Problem {
  if (is_gelu) {
    memory::check_float(name, "x", x.x);
  }
  check_operands(name, x.out, {&x.x, 1});
  if (is_gelu) {
    memory::check_float(name, "out", x.out);
  }
  const bool has_fixed_length = lay_out(x.out, {&x.x, 1});
  Problem problem{op::forms_of(x), has_fixed_length};
  problem.out.in_place_with = memory::is_in_place(x.x, x.out) ? "x" : "";
  return problem;
}

template <Unary Function>
auto UnaryMap<Function>::dynamic(Problem problem, op::Range range) -> Problem {
  make_dynamic({&problem.out, &problem.x}, problem.has_fixed_length, range);
  return problem;
}

template <Unary Function>
std::vector<MemoryTiling> UnaryMap<Function>::candidates(const Target& target,
                                                         const Problem& problem) {
  return memory::map_tilings(target, {problem.out, problem.x});
}

template <Unary Function>
void UnaryMap<Function>::kernel(Scope& s, const Problem& problem, const Config& tiling,
                                const Operands<op::Staged>& x) {
  const auto apply = [&](std::span<const UntypedLine> one) {
    return is_gelu ? UntypedLine{memory::gelu_for(problem.out.dtype, one[0].value<f32>())} : one[0];
  };
  memory::map_elements(s, {problem.out, problem.x}, {apply, {x.x}, x.out}, tiling);
}

template <Unary Function>
op::Reference UnaryMap<Function>::reference(const Operands<op::Views>& x,
                                            const Settings& /*settings*/) {
  return {.row = [x](std::string_view /*output*/, const Extents& at) {
    const DType type = x.out.dtype();
    std::vector<op::Exact> elements;
    for (const f64 value : reference::values_of(row_of(x.x, x.out, at))) {
      const f64 converted = is_float(type) ? value : decode(type, encode(type, value));
      elements.push_back(is_gelu ? exact_gelu(value, type) : op::Exact{converted});
    }
    return elements;
  }};
}

template <Unary Function>
auto UnaryMap<Function>::example(const Sizes& sizes, const op::ExampleTypes& types,
                                 const Settings& /*settings*/) -> Operands<op::Views> {
  return {.x = sizes.layout(types.input)};
}

template struct UnaryMap<Unary::convert>;
template struct UnaryMap<Unary::gelu>;

}  // namespace cubist::library

namespace cubist {

void map(const Device& device, const Elementwise& function, const std::vector<TensorView>& inputs,
         const TensorView& out, Stream stream) {
  op::run<library::Map>(device, {inputs, out}, {function}, {.stream = stream});
}

void convert(const Device& device, const TensorView& x, const TensorView& out, Stream stream) {
  op::run<library::Convert>(device, {x, out}, {}, {.stream = stream});
}

void transpose(const Device& device, const TensorView& x, const TensorView& out, Stream stream) {
  convert(device, x.transposed(), out, stream);
}

void gelu(const Device& device, const TensorView& x, const TensorView& out, Stream stream) {
  op::run<library::Gelu>(device, {x, out}, {}, {.stream = stream});
}

MemoryJob map_job(const Elementwise& function, const std::vector<TensorView>& inputs,
                  const TensorView& out) {
  return op::call<library::Map>({inputs, out}, {function});
}

MemoryJob convert_job(const TensorView& x, const TensorView& out) {
  return op::call<library::Convert>({x, out});
}

MemoryJob gelu_job(const TensorView& x, const TensorView& out) {
  return op::call<library::Gelu>({x, out});
}

}  // namespace cubist
