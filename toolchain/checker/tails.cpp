// Finds an output whose end is left out, as it is by a grid of `n / 128` blocks. Many outputs are
// partial by design, or only because their sizes were guessed. So a tail counts only if the kernel
// fills a larger tensor whole, and neither result depends on the data.
module;
#include <algorithm>
#include <cstddef>
#include <functional>
#include <map>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

module cubist.checker;

namespace cubist::checker {
namespace {

using Numbers = std::vector<i64>;

/// A partial output is studied only so often, since each time takes several runs.
constexpr int most_studies = 3;
constexpr u64 data_sets = 4;
constexpr i64 most_bytes = i64{1} << 24;

i64 product_of(const Numbers& numbers) {
  return std::accumulate(numbers.begin(), numbers.end(), i64{1}, std::multiplies{});
}

/// Of the element that is at `position` in row-major order.
Numbers coordinates_of(const TensorView& tensor, i64 position) {
  Numbers coordinates(tensor.rank());
  for (int axis = tensor.rank() - 1; axis >= 0; --axis) {
    coordinates[axis] = position % tensor.extent(axis);
    position /= tensor.extent(axis);
  }
  return coordinates;
}

std::string bytes_at(const TensorView& tensor, i64 position) {
  const Numbers coordinates = coordinates_of(tensor, position);
  const i64 offset =
      std::inner_product(coordinates.begin(), coordinates.end(), tensor.strides().begin(), i64{0});
  const int size = size_of(tensor.dtype());
  return {static_cast<const char*>(tensor.data()) + (offset * size),
          static_cast<std::size_t>(size)};
}

}  // namespace

/// The elements of an output that a run wrote.
struct TailFinder::Written {
  Numbers extents;
  Numbers reach;  ///< on each axis, one more than the highest index
  i64 count = 0;
  i64 end = 0;  ///< one more than the highest position in row-major order

  [[nodiscard]] bool is_whole() const { return count == product_of(extents); }
  [[nodiscard]] bool is_box() const { return count == product_of(reach); }

  friend bool operator==(const Written&, const Written&) = default;
};

void TailFinder::before_run(const Call& call) {
  ends_.clear();
  if (options_.synchronisation_only || !options_.clusters.empty()) {
    return;
  }
  for (int number = 0; number < std::ssize(call.arguments); ++number) {
    const ir::Argument& argument = program_.plan.arguments[number];
    const TensorView& tensor = call.arguments[number].tensor;
    if (argument.is_tensor && argument.access == Access::out && tensor.size() > 1 &&
        !uses_.arguments[number].is_atomic && studies_[number] < most_studies) {
      ends_[number] = {bytes_at(tensor, 0), bytes_at(tensor, tensor.size() - 1)};
    }
  }
}

std::optional<Tail> TailFinder::after_run(const Call& call, const std::vector<i64>& lengths) {
  for (const auto& [number, before] : ends_) {
    const TensorView& tensor = call.arguments[number].tensor;
    if (bytes_at(tensor, 0) != before.first &&
        bytes_at(tensor, tensor.size() - 1) == before.second) {
      ++studies_[number];
      if (std::optional<Tail> tail = study(number, lengths)) {
        return tail;
      }
    }
  }
  return std::nullopt;
}

std::optional<TailFinder::Written> TailFinder::measure(int number, const Sizes& sizes,
                                                       u64 data_set) const {
  const std::vector<ir::ArgumentValue> layouts = sizer_.constraints.arguments(sizes);
  const auto is_large = [](const ir::ArgumentValue& each) {
    return each.is_tensor && each.span_bytes() > most_bytes;
  };
  if (sizer_.constraints.refusal(sizes) || std::ranges::any_of(layouts, is_large)) {
    return std::nullopt;
  }
  // No value can equal both fillings. An even seed puts no output in place of an input.
  std::vector<bool> is_changed;
  TensorView tensor;
  for (const u8 filling : {u8{0}, u8{0xFF}}) {
    const Call call =
        make_call(program_, uses_, given_, sizes, layouts, 2 * (options_.seed + data_set));
    tensor = call.arguments[number].tensor;
    Device::simulator().fill_bytes(tensor, filling);
    if (simulate(program_, options_, call.arguments).outcome != Outcome::clean) {
      return std::nullopt;
    }
    is_changed.resize(tensor.size());
    const std::string untouched(size_of(tensor.dtype()), static_cast<char>(filling));
    for (i64 i = 0; i < std::ssize(is_changed); ++i) {
      is_changed[i] = is_changed[i] || bytes_at(tensor, i) != untouched;
    }
  }

  Written written{{tensor.extents().begin(), tensor.extents().end()}, Numbers(tensor.rank())};
  for (i64 i = 0; i < std::ssize(is_changed); ++i) {
    if (is_changed[i]) {
      std::ranges::transform(written.reach, coordinates_of(tensor, i), written.reach.begin(),
                             [](i64 reach, i64 index) { return std::max(reach, index + 1); });
      ++written.count;
      written.end = i + 1;
    }
  }
  return written;
}

/// What was written is a whole number of the kernel's blocks, and so is twice that. A tail is less
/// than one block.
std::vector<std::map<int, i64>> TailFinder::round_sizes(int number, const Written& part) const {
  std::vector<std::map<int, i64>> choices;
  if (part.is_box()) {
    std::map<int, i64>& chosen = choices.emplace_back();
    for (int axis = 0; axis < std::ssize(part.extents); ++axis) {
      if (2 * part.reach[axis] <= part.extents[axis]) {
        return {};
      }
      if (part.reach[axis] < part.extents[axis]) {
        chosen[sizer_.group_of(uses_.first_unknown[number] + axis)] = 2 * part.reach[axis];
      }
    }
  }
  // A flat index covers a product of extents, and one round factor makes that round.
  if (part.count == part.end && 2 * part.count > product_of(part.extents)) {
    for (const int group : sizer_.open_groups()) {
      choices.push_back({{group, 2 * part.count}});
    }
  }
  return choices;
}

std::optional<Tail> TailFinder::study(int number, const std::vector<i64>& lengths) const {
  const Sizes sizes = sizer_.sizes(lengths);
  const std::optional<Written> part = measure(number, sizes, 0);
  if (!part || part->is_whole()) {
    return std::nullopt;
  }
  const i64 size = product_of(part->extents);
  for (const std::map<int, i64>& chosen : round_sizes(number, *part)) {
    const Sizes round = sizer_.sizes(lengths, chosen);
    const auto first = round.begin() + uses_.first_unknown[number];
    const Numbers extents(first, first + std::ssize(part->extents));
    bool is_shown = product_of(extents) > size;
    for (u64 data_set = 0; is_shown && data_set < data_sets; ++data_set) {
      const std::optional<Written> whole = measure(number, round, data_set);
      is_shown = whole && whole->is_whole() && measure(number, sizes, data_set) == part;
    }
    if (is_shown) {
      const std::string& name = program_.plan.arguments[number].name;
      return Tail{concat("missing tail: ", size - part->count, " of the ", size, " elements of ",
                         name, '[', join(part->extents), "] are never written, though all of ",
                         name, '[', join(extents),
                         "] are.\nA grid or a loop seems to round down: use ceil_div, and guard "
                         "the accesses past the end."),
                  round};
    }
  }
  return std::nullopt;
}

}  // namespace cubist::checker
