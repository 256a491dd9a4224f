module;
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

module cubist.dispatch;

import cubist.ir;
import :scratch;

namespace cubist {
namespace {

/// A multiple of every alignment that matters, so that a copy is aligned as its original is.
constexpr i64 guard_bytes = 1024;

/// A pair is two numbers.
DType number_type(DType dtype) {
  if (is_pair(dtype)) {
    return dtype == DType::f16x2 ? DType::f16 : DType::bf16;
  }
  return dtype;
}

bool is_same_view(const TensorView& a, const TensorView& b) {
  return a.data() != nullptr && a.data() == b.data() && a.dtype() == b.dtype() &&
         a.extents() == b.extents() && a.strides() == b.strides();
}

f64 random_number(DType dtype, std::mt19937_64& engine) {
  if (is_float(dtype)) {
    return (static_cast<f64>(engine() >> 11) * 0x1p-52) - 1;
  }
  return static_cast<f64>(engine() % 7) - (is_signed_integer(dtype) ? 3 : 0);
}

/// Floats from -1 to 1, and small integers. They come from a pool, since rounding each is slow.
void fill_randomly(std::span<std::byte> bytes, DType dtype, u64 seed) {
  constexpr std::size_t pool_size = 4096;
  std::mt19937_64 engine(seed);
  std::vector<u64> pool(pool_size);
  std::ranges::generate(pool, [&] { return encode(dtype, random_number(dtype, engine)); });
  const std::size_t size = size_of(dtype);
  for (std::size_t at = 0; at < bytes.size(); at += size) {
    std::memcpy(&bytes[at], &pool[engine() % pool_size], size);
  }
}

}  // namespace

f64 Output::at(i64 element) const {
  u64 bits = 0;
  std::memcpy(&bits, &bytes[element * size_of(dtype)], size_of(dtype));
  return decode(dtype, bits);
}

f64 Output::typical_size() const {
  constexpr i64 samples = 1 << 14;
  f64 squares = 0;
  f64 count = 0;
  for (i64 element = 0; element < size(); element += (size() / samples) | 1) {
    if (const f64 value = at(element); std::isfinite(value)) {
      squares += value * value;
      ++count;
    }
  }
  return std::sqrt(squares / std::max(count, 1.0));
}

bool only_writes(const Program& program, std::span<const int> arguments) {
  return std::ranges::all_of(arguments, [&](int argument) {
    return program.plan.arguments[argument].access == Access::out;
  });
}

Scratch::Scratch(Device device, std::span<const KernelArgument> arguments,
                 std::span<const Use> uses, bool random_inputs, Stream stream)
    : device_(std::move(device)), arguments_(arguments.begin(), arguments.end()) {
  for (int i = 0; i < std::ssize(arguments); ++i) {
    if (!arguments[i].is_tensor) {
      continue;
    }
    const auto same = std::ranges::find_if(buffers_, [&](const Buffer& buffer) {
      return is_same_view(arguments[buffer.arguments.front()].tensor, arguments[i].tensor);
    });
    Buffer& buffer = same == buffers_.end() ? buffers_.emplace_back(Buffer{.use = uses[i]}) : *same;
    buffer.use.is_read |= uses[i].is_read;
    buffer.use.is_written |= uses[i].is_written;
    buffer.arguments.push_back(i);
  }
  for (Buffer& buffer : buffers_) {
    fill(buffer, random_inputs, stream);
  }
}

void Scratch::fill(Buffer& buffer, bool random_inputs, Stream stream) const {
  const TensorView& given = arguments_[buffer.arguments.front()].tensor;
  buffer.offset = guard_bytes + static_cast<i64>(reinterpret_cast<u64>(given.data()) % 256);
  buffer.image.assign(buffer.offset + given.span_bytes() + guard_bytes, std::byte{poison});
  if (!buffer.use.is_read || given.size() == 0) {
    return;
  }
  const auto span = std::span(buffer.image).subspan(buffer.offset, given.span_bytes());
  if (random_inputs || given.data() == nullptr) {
    fill_randomly(span, number_type(given.dtype()), buffer.arguments.front());
  } else {
    device_.download({given.data(), DType::u8, {span.size()}},
                     {span.data(), DType::u8, {span.size()}}, stream);
  }
}

TensorView Scratch::view_in(const void* memory, const Buffer& buffer) const {
  const TensorView& given = arguments_[buffer.arguments.front()].tensor;
  auto* const first = static_cast<std::byte*>(const_cast<void*>(memory)) + buffer.offset;
  return {first, given.dtype(), given.extents(), given.strides()};
}

void Scratch::place(const void* memory, const Buffer& buffer,
                    std::vector<KernelArgument>& into) const {
  for (const int argument : buffer.arguments) {
    into[argument] = view_in(memory, buffer);
  }
}

i64 Scratch::bytes() const {
  i64 total = 0;
  for (const Buffer& buffer : buffers_) {
    total += std::ssize(buffer.image);
  }
  return total;
}

std::vector<KernelArgument> Scratch::on_host() const {
  std::vector<KernelArgument> arguments = arguments_;
  for (const Buffer& buffer : buffers_) {
    place(buffer.image.data(), buffer, arguments);
  }
  return arguments;
}

Copy Scratch::upload() const {
  Copy copy{.arguments = arguments_};
  for (const Buffer& buffer : buffers_) {
    copy.memory.push_back(device_.upload_bytes(buffer.image, DType::u8, {buffer.image.size()}));
    place(copy.memory.back().data(), buffer, copy.arguments);
  }
  return copy;
}

void Scratch::reset(Copy& copy, const Program& next, u8 filler, Stream stream) const {
  for (std::size_t i = 0; i < buffers_.size(); ++i) {
    const Buffer& buffer = buffers_[i];
    Tensor& memory = copy.memory[i];
    if (buffer.use.is_written && buffer.use.is_read) {
      memory = device_.upload_bytes(buffer.image, DType::u8, {buffer.image.size()});
      place(memory.data(), buffer, copy.arguments);
    } else if (buffer.use.is_written) {
      device_.fill_bytes(memory, poison, stream);
    }
    // Another candidate may read it, and then its image may well hold the right result already.
    if (only_writes(next, buffer.arguments) && (buffer.use.is_read || filler != poison)) {
      device_.fill_bytes(view_in(memory.data(), buffer), filler, stream);
    }
  }
}

Output Scratch::download(const Buffer& buffer, const Tensor& memory, Stream stream) const {
  const TensorView view = view_in(memory.data(), buffer);
  Output output{.name = buffer.use.name,
                .arguments = buffer.arguments,
                .dtype = number_type(view.dtype()),
                .bytes = std::vector<std::byte>(view.size_bytes())};
  const TensorView elements{output.bytes.data(), view.dtype(), view.extents()};
  // A large output is mostly dense, and then only its guards need to be read beside it.
  if (view.is_dense()) {
    device_.download(view, elements, stream);
    const auto has_changed = [&](i64 first, i64 end) {
      return !std::ranges::equal(
          device_.download_bytes(memory.slice(0, first, end - first), stream),
          std::span(buffer.image).subspan(first, end - first));
    };
    output.has_strays = has_changed(0, buffer.offset) ||
                        has_changed(buffer.offset + view.span_bytes(), memory.size());
    return output;
  }
  const std::vector<std::byte> after = device_.download_bytes(memory, stream);
  copy_on_host(elements, view_in(after.data(), buffer));
  copy_on_host(view_in(after.data(), buffer), view_in(buffer.image.data(), buffer));
  output.has_strays = std::memcmp(after.data(), buffer.image.data(), after.size()) != 0;
  return output;
}

std::vector<Output> Scratch::download(const Copy& copy, Stream stream) const {
  std::vector<Output> outputs;
  for (std::size_t i = 0; i < buffers_.size(); ++i) {
    if (buffers_[i].use.is_written) {
      outputs.push_back(download(buffers_[i], copy.memory[i], stream));
    }
  }
  return outputs;
}

f64 default_tolerance(DType dtype) {
  switch (dtype) {
    case DType::e5m2:
      return 0x1p-2;
    case DType::e4m3:
      return 0x1p-3;
    case DType::bf16:
      return 0x1p-6;
    case DType::f16:
    case DType::tf32:
      return 0x1p-8;
    case DType::f32:
      return 0x1p-13;
    case DType::f64:
      return 0x1p-36;
    default:
      return 0;
  }
}

bool is_near(DType dtype, f64 found, f64 expected, f64 typical_size, f64 tolerance) {
  if (std::isnan(found) || std::isnan(expected)) {
    return std::isnan(found) && std::isnan(expected);
  }
  if (dtype == DType::f16) {
    // Two good sums may fall on either side of its largest number.
    found = std::clamp(found, -0x1p16, 0x1p16);
    expected = std::clamp(expected, -0x1p16, 0x1p16);
  }
  if (found == expected || (is_float(dtype) && found == decode(dtype, encode(dtype, expected)))) {
    return true;
  }
  return std::isfinite(expected) &&
         std::abs(found - expected) <= tolerance * (std::abs(expected) + typical_size);
}

std::optional<Mismatch> first_mismatch(const Output& found, const Output& expected, f64 tolerance) {
  const f64 typical_size = expected.typical_size();
  // An f64 cannot tell all 64-bit integers apart.
  const bool is_exact = tolerance == 0 && !is_float(found.dtype);
  const i64 size = size_of(found.dtype);
  constexpr i64 stretch = 1024;  // of elements; most are the same to the bit
  const auto differ = [&](i64 first, i64 count) {
    return std::memcmp(&found.bytes[first * size], &expected.bytes[first * size], count * size) !=
           0;
  };
  for (i64 first = 0; first < found.size(); first += stretch) {
    const i64 end = std::min(first + stretch, found.size());
    if (!differ(first, end - first)) {
      continue;
    }
    for (i64 element = first; element < end; ++element) {
      if (!differ(element, 1)) {
        continue;
      }
      const Mismatch mismatch{element, found.at(element), expected.at(element)};
      if (is_exact ||
          !is_near(found.dtype, mismatch.found, mismatch.expected, typical_size, tolerance)) {
        return mismatch;
      }
    }
  }
  return std::nullopt;
}

bool is_filled(const Output& output, u8 filler, i64 element) {
  const i64 size = size_of(output.dtype);
  return std::ranges::all_of(std::span(output.bytes).subspan(element * size, size),
                             [&](std::byte byte) { return byte == std::byte{filler}; });
}

std::optional<i64> first_filled(const Output& output, u8 filler, i64 start) {
  const i64 size = size_of(output.dtype);
  for (i64 element = start; element < output.size(); ++element) {
    const auto rest = std::span(output.bytes).subspan(element * size);
    const void* const next = std::memchr(rest.data(), filler, rest.size());
    if (next == nullptr) {
      break;
    }
    element += (static_cast<const std::byte*>(next) - rest.data()) / size;
    if (is_filled(output, filler, element)) {
      return element;
    }
  }
  return std::nullopt;
}

}  // namespace cubist
