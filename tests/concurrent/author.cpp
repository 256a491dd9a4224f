module;
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module concurrent;

import :author;

namespace concurrent {

u64 Random::next() {
  u64 bits = state_ += 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31U);
}

u32 mix(u32 word, u32 other) {
  return (word ^ (word >> 15U)) * 0x2C1B3C6DU + other;
}

Value<u32> mix(const Value<u32>& word, const Value<u32>& other) {
  return (word ^ (word >> 15U)) * 0x2C1B3C6DU + other;
}

u32 dot_of_bytes(u32 a, u32 b) {
  u32 total = 0;
  for (u32 shift = 0; shift < 32; shift += 8) {
    total += (a >> shift & 0xFFU) * (b >> shift & 0xFFU);
  }
  return total;
}

Author::Author(Scope& scope, Specimen& specimen, Random& source, const In<u32>& x,
               const Size& groups, const Value<i32>& nothing)
    : s(scope),
      random(source),
      group(specimen.group),
      input(x),
      thread(s.thread_index()),
      lane(s.lane()),
      block(s.block_index() % group.blocks),
      group_index(s.block_index() / group.blocks),
      member(block * group.threads + thread),
      word(Value<u32>{x(member)}, "word"),
      specimen_(specimen),
      groups_(groups),
      zero_(nothing),
      weakening_percent_(random.among({0, 6, 12, 12, 25})) {}

void Author::note(std::string_view feature) {
  specimen_.features.emplace(feature);
}

std::string_view Author::weakening(std::initializer_list<std::string_view> ways) {
  if (!random.chance(weakening_percent_ * (is_tempted_ ? 6 : 1))) {
    return "";
  }
  // Two weakenings are seldom both harmless, so each makes the next less likely.
  weakening_percent_ /= 2;
  const std::string_view way = random.among(ways);
  specimen_.weakenings.emplace(way);
  return way;
}

void Author::tempted(FunctionRef<void()> body) {
  is_tempted_ = true;
  body();
  is_tempted_ = false;
}

void Author::on_host(std::function<void(Words&)> step) {
  specimen_.steps.push_back(std::move(step));
}

int Author::any_span() {
  if (group.blocks > 1 && random.chance(70)) {
    return group.size();
  }
  const int half = group.threads > warp_size ? group.threads / 2 : warp_size;
  return random.among({warp_size, warp_size, half, group.threads});
}

Pointer<u32> Author::shared(int words) {
  shared_words_left_ -= words;
  note("shared memory");
  return s.shared<u32>("cells", words).pointer(0);
}

void Author::consume(const std::vector<Value<u32>>& values, int times) {
  if (times > 1) {
    note("use in a later loop");
  }
  repeat(times, [&](const Trip&) {
    for (const Value<u32>& value : values) {
      absorb(value);
    }
  });
}

void Author::dawdle() {
  if (!random.chance(20)) {
    return;
  }
  note("slow warps");
  const int run = random.among({warp_size, group.threads});
  const int side = random.below(2);
  Var<u32> idle = word.read();
  for (const auto i : s.range(select(member / run % 2 == side, unknown(24), unknown(0)))) {
    idle = mix(idle, cast<u32>(i));
  }
  keep(idle);
}

void Author::diverge(FunctionRef<void()> body) {
  if (!random.chance(15)) {
    return body();
  }
  note("accesses on divergent paths");
  const Value<u32> bits = word;
  const auto late = [&] {
    for (const auto i : s.range(cast<i32>(bits >> 29U) + 1)) {
      s.if_(i == cast<i32>(bits >> 29U), body, [&] { keep(cast<u32>(i)); });
    }
  };
  s.if_((bits & 64U) == 0U, body, [&] { s.if_((bits & 512U) == 0U, late, body); });
}

void Author::retry(FunctionRef<Value<bool>()> attempt) {
  constexpr int most_attempts = 1 << 22;
  for (const auto i : s.range(most_attempts)) {
    s.if_(attempt(), [&] { s.break_(); });
    s.assert_(i < most_attempts - 1, "a spin ends");
  }
}

void Author::repeat(int count, FunctionRef<void(const Trip&)> body) {
  if (count == 1) {
    return body({});
  }
  for (const auto index : s.range(unknown(count))) {
    body({index, count});
  }
}

}  // namespace concurrent
