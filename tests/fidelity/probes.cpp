module;
#include <cmath>
#include <cstddef>
#include <cstring>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

module fidelity.probes;

namespace fidelity {
namespace {

/// FNV-1a.
u64 hash(std::span<const std::byte> bytes, u64 state = 0xCBF29CE484222325U) {
  for (const std::byte byte : bytes) {
    state = (state ^ static_cast<u64>(byte)) * 0x100000001B3U;
  }
  return state;
}

}  // namespace

Array::Array(DType element, const Extents& shape)
    : type(element), extents(shape), bytes(TensorView(nullptr, element, shape).size_bytes()) {}

void Array::put(i64 byte_offset, int width, u64 bits) {
  for (int i = 0; i < width; ++i) {
    bytes.at(byte_offset + i) = static_cast<std::byte>(bits >> (8U * i));
  }
}

Random::Random(std::string_view seed) : state_(hash(std::as_bytes(std::span(seed)))) {}

// SplitMix64.
u64 Random::bits() {
  u64 x = state_ += 0x9E3779B97F4A7C15U;
  x = (x ^ (x >> 30U)) * 0xBF58476D1CE4E5B9U;
  x = (x ^ (x >> 27U)) * 0x94D049BB133111EBU;
  return x ^ (x >> 31U);
}

int Random::between(int low, int high) {
  return low + static_cast<int>(bits() % static_cast<u64>(high - low + 1));
}

f64 Random::normal(int exponent) {
  constexpr int fraction_bits = 26;
  i64 sum = -(i64{6} << fraction_bits);
  for (int term = 0; term < 12; ++term) {
    sum += static_cast<i64>(bits() >> (64U - fraction_bits));
  }
  return std::ldexp(static_cast<f64>(sum), exponent - fraction_bits);
}

Array Random::noise(DType type, const Extents& extents) {
  Array array{type, extents};
  for (std::byte& byte : array.bytes) {
    byte = static_cast<std::byte>(bits());
  }
  return array;
}

std::string Probe::fingerprint() const {
  return std::to_string(hash(output.bytes, hash(input.bytes)));
}

std::vector<std::byte> Probe::run(const Device& device) const {
  const Tensor from = device.upload_bytes(input.bytes, input.type, input.extents);
  const Tensor to = device.upload_bytes(output.bytes, output.type, output.extents);
  // If the hardware brings fewer bytes than the model says, the probe must fail rather than hang.
  const Executable kernel = device.load(expand(like(from), like(to)), {.wait_timeout_ms = 1000});
  kernel(from, to);
  return device.download_bytes(to);
}

std::vector<Probe> all_probes() {
  std::vector<Probe> probes;
  add_copy_probes(probes);
  add_product_probes(probes);
  return probes;
}

}  // namespace fidelity
