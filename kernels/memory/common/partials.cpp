module;
#include <span>
#include <vector>

module cubist.kernels.memory;

import :partials;

namespace cubist::memory {
namespace {

constexpr u64 is_published = u64{1} << 32;

}  // namespace

std::vector<RegisterTile<u32>> Partial::words() const {
  std::vector<RegisterTile<u32>> all;
  for (const UntypedTile& part : parts) {
    const bool is_long = size_of(part.dtype()) == 8;
    const UntypedTile bits = part.reinterpreted(is_long ? DType::u64 : DType::u32);
    all.push_back(bits.as<u32>());
    if (is_long) {
      all.push_back(cast<u32>(bits.as<u64>() >> 32));
    }
  }
  return all;
}

Partial Partial::from_words(std::span<const RegisterTile<u32>> words) const {
  Partial partial;
  for (const UntypedTile& part : parts) {
    const bool is_long = size_of(part.dtype()) == 8;
    const UntypedTile bits =
        is_long ? UntypedTile{cast<u64>(words[0]) | (cast<u64>(words[1]) << 32)} : words[0];
    partial.parts.push_back(bits.reinterpreted(part.dtype()));
    words = words.subspan(is_long ? 2 : 1);
  }
  return partial;
}

StatusArray::StatusArray(Scope& s, const Size& slots, const Partial& identity, bool orders)
    : identity_(identity),
      words_(static_cast<int>(identity.words().size())),
      cells_(s.zeroed_workspace<u64>("status", slots, words_)),
      orders_(orders) {}

void StatusArray::publish(const Value<i64>& first, const Partial& partials) const {
  for (int word = 0; const RegisterTile<u32>& column : partials.words()) {
    column.for_each([&](const Value<u32>& bits, const Value<i32>& row, const Value<i32>& /*zero*/) {
      atomic_store(cells_.pointer(first + cast<i64>(row), word), cast<u64>(bits) | is_published,
                   ordering(word, MemoryOrder::release));
    });
    ++word;
  }
}

// Each thread polls all of its cells at once, so that it waits for one round trip.
Partial StatusArray::wait(const RegisterTile<i64>& slots) const {
  Scope& s = Scope::current();
  const TileLayout layout = slots.layout();
  const std::vector<Value<i64>> own = slots.elements(layout);
  std::vector cells(words_, std::vector<Var<u64>>(own.size(), Var<u64>{is_published}));
  s.loop([&] {
    for (int place = 0; place < layout.registers(); ++place) {
      s.if_(own[place] >= 0, [&] {
        for (int word = 0; word < words_; ++word) {
          cells[word][place] =
              atomic_load(cells_.pointer(own[place], word), ordering(word, MemoryOrder::acquire));
        }
      });
    }
    Value<u64> flags = is_published;
    for (const std::vector<Var<u64>>& of_word : cells) {
      for (const Var<u64>& cell : of_word) {
        flags &= cell;
      }
    }
    s.if_(flags != 0, [&] { s.break_(); });
  });
  std::vector<RegisterTile<u32>> words;
  words.reserve(words_);
  for (const std::vector<Var<u64>>& of_word : cells) {
    words.push_back(
        cast<u32>(RegisterTile<u64>::from_elements(layout, {of_word.begin(), of_word.end()})));
  }
  return select(slots >= 0, identity_.from_words(words), identity_);
}

}  // namespace cubist::memory
