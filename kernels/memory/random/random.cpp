module;
#include <array>
#include <cmath>
#include <cstring>
#include <numbers>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

module cubist.kernels.memory;

import :size_classes;
import :views;

namespace cubist::library {
namespace {

using memory::reject;
using Words = std::array<u32, FillRandom::words_per_counter>;

Words philox_on_host(u64 seed, u64 sequence, u64 counter) {
  const auto low = [](u64 x) { return static_cast<u32>(x); };
  const auto high = [](u64 x) { return static_cast<u32>(x >> 32); };
  Words words{low(counter), high(counter), low(sequence), high(sequence)};
  for (u32 round = 0; round < 10; ++round) {
    const u64 first = u64{words[0]} * 0xD2511F53U;
    const u64 second = u64{words[2]} * 0xCD9E8D57U;
    words = {high(second) ^ words[1] ^ (low(seed) + round * 0x9E3779B9U), low(second),
             high(first) ^ words[3] ^ (high(seed) + round * 0xBB67AE85U), low(first)};
  }
  return words;
}

/// A pair of words gives two normal numbers, by the Box-Muller transform.
op::Exact number_from(const Words& words, int place, Distribution distribution, DType dtype) {
  if (distribution == Distribution::uniform) {
    const int digits = FillRandom::digits_of(dtype);
    return {std::ldexp(words[place] >> (32 - digits), -digits)};
  }
  const f64 radius = std::sqrt(-2 * std::log((words[place & 2] + 0.5) * 0x1p-32));
  const f64 angle = words[place | 1] * 0x1p-31 * std::numbers::pi;
  // The logarithm's error counts for more where it is near 0.
  const f64 slack = dtype == DType::f32 ? 1e-5 + 0x1p-23 / radius : 1e-4 + 0x1p-21 / radius;
  return {radius * (place % 2 == 0 ? std::cos(angle) : std::sin(angle)), slack};
}

}  // namespace

FillRandom::Problem FillRandom::check(Operands<op::Views>& x, const Settings& settings) {
  if (!x.out.is_given()) {
    reject("fill_random has no input that gives its extents, so it needs an out");
  }
  x.out.infer(x.out.dtype(), x.out.extents());
  memory::check_float(name, "out", x.out);
  if (x.offset) {
    const TensorView offset = *x.offset;
    if (offset.size() != 1 || (offset.dtype() != DType::u64 && offset.dtype() != DType::i64)) {
      reject("a random key's offset is one u64 or i64, not ", offset.describe());
    }
    x.offset = TensorView{offset.data(), DType::u64, {1}};
  }
  if (x.out.size() == 0) {
    x.offset.reset();
  }
  x.seed = settings.seed;
  x.sequence = settings.sequence;
  const TensorView given = x.out;
  x.out = memory::merged({given}).front();
  return {op::forms_of(x), settings.distribution,
          x.out.rank() > 1 && memory::is_row_length(x.out.extent(-1), given)};
}

FillRandom::Problem FillRandom::dynamic(Problem problem, op::Range range) {
  if (!problem.has_fixed_length) {
    memory::make_length_dynamic({&problem.out}, range);
  }
  memory::make_rows_dynamic({&problem.out}, problem.out.extents.size() - 1, range);
  return problem;
}

/// The offset is the one from before the call.
op::Reference FillRandom::reference(const Operands<op::Views>& x, const Settings& settings) {
  u64 offset = 0;
  if (x.offset) {
    std::memcpy(&offset, x.offset->data(), sizeof(offset));
  }
  const auto element = [=](const Extents& at) {
    i64 number = 0;
    for (int axis = 0; axis < at.size(); ++axis) {
      number = number * x.out.extent(axis) + at[axis];
    }
    return number_from(
        philox_on_host(settings.seed, settings.sequence, offset + number / words_per_counter),
        static_cast<int>(number % words_per_counter), settings.distribution, x.out.dtype());
  };
  const auto row = [=](std::string_view output, const Extents& at) {
    const auto moved = static_cast<f64>(offset + ceil_div(x.out.size(), words_per_counter));
    return output == "offset" ? std::vector{op::Exact{moved}}
                              : memory::exact_row(x.out, at, element);
  };
  return {.terms = 64, .row = row};
}

std::vector<op::FixedOption> FillRandom::options(const Problem& problem) {
  return {{"distribution", problem.distribution == Distribution::normal ? "normal" : "uniform"}};
}

void FillRandom::fill(const Operands<op::Views>& on_host, const Settings& /*settings*/) {
  if (on_host.offset) {
    std::memset(on_host.offset->data(), 0, sizeof(u64));
  }
}

const char* FillRandom::objection_to_capture(const Problem& problem) {
  return problem.offset
             ? nullptr
             : "every replay of this CUDA graph would draw the same random numbers; give "
               "the RandomKey an .offset, which is one zeroed u64 on the device";
}

}  // namespace cubist::library

namespace cubist {

void fill_random(const Device& device, Distribution distribution, const RandomKey& key,
                 const TensorView& out, Stream stream) {
  op::run<library::FillRandom>(device, {.offset = key.offset, .out = out},
                               {distribution, key.seed, key.sequence}, {.stream = stream});
}

MemoryJob random_job(Distribution distribution, const RandomKey& key, const TensorView& out) {
  return op::call<library::FillRandom>({.offset = key.offset, .out = out},
                                       {distribution, key.seed, key.sequence});
}

}  // namespace cubist
