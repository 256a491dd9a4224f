// Lesson 22: a chunked gated delta rule. The kernels are in gated_delta_rule.cppm.
#include <cmath>
#include <cstddef>
#include <numeric>
#include <string>
#include <vector>

import cubist;
import samples.gated_delta_rule;
import samples.lesson;

using namespace cubist;

namespace {

constexpr int size = 128;

std::vector<f64> normal(i64 count, u64 seed) {
  return reference::values_of(reference::random_normal(DType::bf16, {count}, seed));
}

/// Rounds `values` to `T`, and puts them on the device.
template <class T>
Tensor upload(const Device& device, std::vector<f64>& values) {
  std::vector<T> elements;
  for (f64& value : values) {
    value = static_cast<f32>(elements.emplace_back(static_cast<f32>(value)));
  }
  return device.upload(elements);
}

f64 relative_error(const Tensor& result, const std::vector<f64>& exact) {
  f64 errors = 0;
  for (std::size_t i = 0; const f64 found : reference::values_of(result)) {
    errors += std::pow(found - exact[i++], 2);
  }
  return std::sqrt(errors / std::inner_product(exact.begin(), exact.end(), exact.begin(), 0.0));
}

/// Every key has `likeness` times one common vector in it. A gate is about `-forgetting`.
void check(samples::Lesson& lesson, const std::string& what, const Extents& extents, f64 likeness,
           f64 forgetting) {
  const i64 batch = extents[0];
  const i64 tokens = extents[1];
  const i64 heads = extents[2];
  const i64 count = batch * tokens * heads;
  std::vector<f64> q = normal(count * size, 1);
  std::vector<f64> k = normal(count * size, 2);
  std::vector<f64> v = normal(count * size, 3);
  std::vector<f64> g = normal(count, 4);
  std::vector<f64> beta = normal(count, 5);
  const std::vector<f64> common = normal(size, 6);
  for (i64 token = 0; token < count; ++token) {
    f64* key = &k[token * size];
    for (int i = 0; i < size; ++i) {
      key[i] += likeness * common[i];
    }
    const f64 length = std::sqrt(std::inner_product(key, key + size, key, 0.0));
    for (int i = 0; i < size; ++i) {
      key[i] /= length;
    }
    g[token] = -forgetting * std::abs(g[token]);
    beta[token] = 1 / (1 + std::exp(-1 - beta[token]));
  }
  const Device& device = lesson.device;
  const Extents wide{batch, tokens, heads, size};
  const auto [out, state] = samples::gated_delta_rule(
      device, upload<bf16>(device, q).reshaped(wide), upload<bf16>(device, k).reshaped(wide),
      upload<bf16>(device, v).reshaped(wide), upload<f32>(device, g).reshaped(extents),
      upload<bf16>(device, beta).reshaped(extents));

  // The recurrence itself, token by token, for one column of the state at a time.
  std::vector<f64> exact_out(count * size);
  std::vector<f64> exact_state(batch * heads * size * size);
  for (i64 column = 0; column < batch * heads * size; ++column) {
    const i64 head = column / size;
    std::vector<f64> held(size);
    for (i64 step = 0; step < tokens; ++step) {
      const i64 token = (head / heads * tokens + step) * heads + head % heads;
      const f64* key = &k[token * size];
      const f64 decay = std::exp(g[token]);
      const f64 recalled = decay * std::inner_product(key, key + size, held.begin(), 0.0);
      const f64 correction = beta[token] * (v[token * size + column % size] - recalled);
      for (int i = 0; i < size; ++i) {
        held[i] = decay * held[i] + key[i] * correction;
        exact_out[token * size + column % size] += q[token * size + i] * held[i] / std::sqrt(size);
        exact_state[(head * size + i) * size + column % size] = held[i];
      }
    }
  }
  // A few roundings to bf16, of 0.002 each.
  const f64 out_error = relative_error(lesson.on_host(out), exact_out);
  const f64 state_error = relative_error(lesson.on_host(state), exact_state);
  lesson.expect(out_error < 0.008, what + ": output, error " + std::to_string(out_error));
  lesson.expect(state_error < 0.008, what + ": state, error " + std::to_string(state_error));
}

}  // namespace

int main() {
  samples::Lesson lesson{"Lesson 22: a chunked gated delta rule", sm_90a};
  check(lesson, "random keys", {2, lesson.size(70, 333), 2}, 0, 0.05);
  check(lesson, "keys that are alike", {1, 270, 1}, 3, 0.001);
  return lesson.status();
}
