// A `RowWindow`'s loads and stores.
module;
#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.tile;

import :column_order;
import :digits;
import :node;
import :row_window_state;

namespace cubist {
namespace {

using detail::AnyTensor;
using detail::AnyValue;
using detail::AnyVariable;
using detail::Bundle;
using detail::Segment;
using detail::WindowState;

constexpr int word_bytes = 4;

bool are_same(const Size& a, const Size& b) {
  return a.known() || b.known() ? a.known() == b.known() : a.expression() == b.expression();
}

bool are_same(const Index& a, const Index& b) {
  return a.staged && b.staged
             ? a.staged->kind == b.staged->kind && a.staged->payload == b.staged->payload
             : !a.staged && !b.staged && are_same(a.host, b.host);
}

/// Whether each element of `x` lies as far past a multiple of `count` elements as that of `lead`.
bool are_in_step(const AnyTensor& x, const AnyTensor& lead, int count) {
  const auto axes_agree = [&](const detail::Axis& a, const detail::Axis& b) {
    return (a.origin && b.origin ? are_same(*a.origin, *b.origin) : !a.origin && !b.origin) &&
           (are_same(a.stride, b.stride) || (a.stride - b.stride).is_multiple_of(count) ||
            b.root_extent.is(1));
  };
  const auto fixed_agree = [&](const detail::FixedAxis& a, const detail::FixedAxis& b) {
    return axes_agree(a.axis, b.axis) && are_same(a.index, b.index);
  };
  const auto* own = std::get_if<detail::GlobalStorage>(&x.storage);
  const auto* other = std::get_if<detail::GlobalStorage>(&lead.storage);
  const bool starts_agree =
      (x.alignment >= count * size_of(x.type) && lead.alignment >= count * size_of(lead.type)) ||
      (own != nullptr && other != nullptr && are_same(own->address, other->address));
  return starts_agree && std::ranges::equal(x.axes, lead.axes, axes_agree) &&
         std::ranges::equal(x.fixed, lead.fixed, fixed_agree);
}

bool is_one_row(const AnyTensor& x) {
  return x.rank() == 2 && x.axis(0).extent.is(1);
}

/// `count` words, from `bytes` into the first of `words`' two aligned vectors.
Bundle funnel_shifted(const Bundle& words, int count, const Value<u32>& bytes) {
  std::vector<Value<u32>> rest(words.values.begin(), words.values.end());
  for (int jump = (words.size() - count) / 2; jump >= 1; jump /= 2) {
    for (int i = 0; i < count + jump; ++i) {
      rest[i] = select((bytes & (word_bytes * jump)) != 0, rest[i + jump], rest[i]);
    }
  }
  return Bundle::generate(count, [&](int i) {
    return permute_bytes(rest[i], rest[i + 1], 0x3210 + 0x1111 * (bytes & 3)).any();
  });
}

/// A window's segments in one tensor.
class Accessor {
 public:
  /// How a whole vector moves.
  enum class Way : u8 {
    elements,
    vector,
    vector_if_aligned,  ///< and else elements
    two_vectors,        ///< those that it straddles
  };

  Accessor(const WindowState& window, const AnyTensor& tensor)
      : window_(window),
        missing_axes_(is_one_row(window.lead) ? 0 : window.lead.rank() - tensor.rank()),
        tensor_(with_axes_added(tensor.unchecked())),
        unit_(std::min(window.vector * size_of(tensor.type), detail::vector_bytes)),
        way_(choose_way()) {
    const detail::Axis& columns = tensor_.axis(-1);
    tensor_.check_index_count(window.lead.axes.size());
    if (columns.origin && columns.origin->staged) {
      refuse(tensor.name, " is sliced at a staged column; give the window that column instead");
    }
    if (const Size& length = window.lead.axis(-1).extent; !are_same(columns.extent, length)) {
      detail::require(
          columns.extent == length,
          detail::concat("the rows of ", tensor.name, " have {} elements, but those of ",
                         window.lead.name, ", for which the window is made, have {}"),
          {columns.extent, length});
    }
  }

  /// A load that has been started. Narrow elements stay in 32-bit words, so that none is unpacked
  /// before the next load starts.
  struct Pending {
    AnyVariable words;
    int count;
    std::optional<Value<u32>> shift;  ///< in bytes
  };

  [[nodiscard]] Pending load(const Segment& segment, const AnyValue& other) const {
    const DType type = tensor_.type;
    const int bytes = segment.count * size_of(type);
    const bool straddles = way_ == Way::two_vectors && segment.count > 1;
    const DType word = bytes % word_bytes == 0 && type != DType::boolean ? DType::u32 : type;
    const int count = segment.count + (straddles ? unit_ / size_of(type) : 0);
    const Bundle fill = detail::reinterpret(Bundle::of(other).broadcast_to(count), word);
    Pending pending{.words = {fill, tensor_.name}, .count = segment.count};
    pending.words.write(fill);

    Value<bool> fits = is_aligned(segment);
    Value<i32> early = 0;
    if (straddles) {
      early = misalignment(segment);
      const Value<i32> first = segment.column() - early / size_of(type);
      fits = (first >= window_.row_begin) & (first + count <= window_.row_end);
      pending.shift.emplace(select(fits & is_whole(segment), cast<u32>(early), 0));
    }
    const auto place = hoisted_address(segment);
    const auto whole = [&] {
      const auto element = [&](int i) { return tensor_.load(indices(segment, i), 1).values[0]; };
      const Bundle line = way_ == Way::elements ? Bundle::generate(count, element)
                                                : place().plus_bytes(-early).load_bundle(
                                                      type, count, alignment(segment));
      pending.words.write(detail::reinterpret(line, word));
    };
    where_held(segment, fits, whole, [&](int i) {
      Bundle line = detail::reinterpret(pending.words.read(), type);
      line.values[i] = tensor_.load(indices(segment, i), 1).values.front();
      pending.words.write(detail::reinterpret(line, word));
    });
    return pending;
  }

  [[nodiscard]] Bundle finish(const Pending& pending) const {
    const Bundle words = pending.words.read();
    const int count = pending.count * size_of(tensor_.type) / word_bytes;
    return detail::reinterpret(pending.shift ? funnel_shifted(words, count, *pending.shift) : words,
                               tensor_.type);
  }

  /// By cp.async where it can be.
  void load_into(const Address& slot, const Segment& segment, const AnyValue& other) const {
    const int bytes = segment.count * size_of(tensor_.type);
    const bool can_be_async =
        way_ == Way::vector && tensor_.is_global() && bytes == unit_ && bytes >= word_bytes;
    const auto place = hoisted_address(segment);
    Scope::current().if_(
        can_be_async ? is_whole(segment) : Value<bool>{false},
        [&] { copy_async(slot, place(), bytes); },
        [&] {
          slot.store_bundle(can_be_async && !window_.may_cut_vectors
                                ? Bundle::of(other).broadcast_to(segment.count)
                                : finish(load(segment, other)),
                            bytes);
        });
  }

  void store(const Segment& segment, const Bundle& line) const {
    const auto one = [&](int i) { tensor_.store(indices(segment, i), Bundle::of(line.values[i])); };
    const auto place = hoisted_address(segment);
    const auto whole = [&] {
      if (way_ != Way::elements) {
        place().store_bundle(line, alignment(segment));
        return;
      }
      for (int i = 0; i < segment.count; ++i) {
        one(i);
      }
    };
    where_held(segment, is_aligned(segment), whole, one);
  }

  [[nodiscard]] std::string describe(const char* accesses) const {
    if (way_ == Way::elements) {
      return detail::concat("single elements; not vectors, as its spec promises ",
                            window_.column_major ? "no aligned columns" : "no contiguous rows");
    }
    const char* condition = way_ == Way::vector_if_aligned
                                ? ", in rows that lie as those of the window do"
                                : (way_ == Way::two_vectors ? ", two for each vector" : "");
    return detail::concat(unit_, "-byte ", accesses, condition);
  }

 private:
  [[nodiscard]] AnyTensor with_axes_added(AnyTensor tensor) const {
    while (tensor.rank() < window_.lead.rank()) {
      tensor = tensor.broadcast(0, missing_axes_ == 0 ? 1 : window_.vector);
    }
    return tensor;
  }

  [[nodiscard]] Way choose_way() const {
    const int alignment = (window_.column_major ? tensor_.transposed() : tensor_).row_alignment();
    if (alignment == 0 || tensor_.type == DType::boolean) {
      return Way::elements;
    }
    if (window_.is_aligned ? alignment >= unit_
                           : !window_.moves_rows && are_in_step(tensor_, window_.lead,
                                                                unit_ / size_of(tensor_.type))) {
      return Way::vector;
    }
    if (window_.column_major) {
      return Way::elements;
    }
    // Its neighbours can be read too only if no thread writes them.
    return !tensor_.written_as() && unit_ >= word_bytes ? Way::two_vectors : Way::vector_if_aligned;
  }

  /// Of the segment's row, at this distance from the window's first column.
  [[nodiscard]] std::vector<Index> at(const Segment& segment, const Index& column) const {
    std::vector<Index> all(missing_axes_, 0);
    const std::vector<Index>& row = window_.rows[segment.row].indices;
    all.insert(all.end(), row.begin() + missing_axes_, row.end());
    all.push_back(column);
    return all;
  }

  [[nodiscard]] std::vector<Index> indices(const Segment& segment, int element) const {
    const bool down = window_.column_major;
    std::vector<Index> all =
        at(segment, detail::add(window_.column, segment.column(down ? 0 : element)));
    Index& row = all[all.size() - 2];
    row = down ? detail::add(row, element) : row;
    return all;
  }

  [[nodiscard]] Address origin(const Segment& segment) const {
    return tensor_.address(at(segment, detail::add(window_.column, segment.origin)));
  }

  [[nodiscard]] Address address(const Segment& segment) const {
    return origin(segment).plus_bytes(tensor_.axis(-1).stride *
                                      (segment.further * size_of(tensor_.type)));
  }

  /// Gives the segment's address under its mask. With a dynamic extent the mask stays in the code,
  /// and a row's segments share the arithmetic only if it comes before their masks.
  [[nodiscard]] std::function<Address()> hoisted_address(const Segment& segment) const {
    const auto is_static = [](const detail::Axis& axis) { return axis.extent.known().has_value(); };
    if (way_ == Way::elements || std::ranges::all_of(window_.lead.axes, is_static)) {
      return [this, &segment] { return address(segment); };
    }
    return [early = address(segment)] { return early; };
  }

  [[nodiscard]] int alignment(const Segment& segment) const {
    return segment.count == 1 ? size_of(tensor_.type) : unit_;
  }

  /// In bytes. The vectors of a row have the same.
  [[nodiscard]] Value<i32> misalignment(const Segment& segment) const {
    return cast<i32>(origin(segment).bits()) & (unit_ - 1);
  }

  [[nodiscard]] Value<bool> is_aligned(const Segment& segment) const {
    return way_ == Way::vector_if_aligned && segment.count > 1 ? misalignment(segment) == 0
                                                               : Value<bool>{true};
  }

  [[nodiscard]] Value<bool> has_row(const Segment& segment) const {
    return detail::both(window_.rows[segment.row].held,
                        tensor_.contains(at(segment, detail::zero_like(window_.column))));
  }

  [[nodiscard]] Value<bool> is_whole(const Segment& segment) const {
    return detail::both(has_row(segment), window_.has(segment, 0, segment.count));
  }

  /// Calls `whole` if all of the segment is in range and it `fits`, and else `one` for each element
  /// that is in range.
  void where_held(const Segment& segment, const Value<bool>& fits, FunctionRef<void()> whole,
                  FunctionRef<void(int)> one) const {
    Scope& s = Scope::current();
    if (fits.known() == true && (segment.count == 1 || !window_.may_cut_vectors)) {
      s.if_(is_whole(segment), whole);
      return;
    }
    s.if_(detail::both(is_whole(segment), fits), whole, [&] {
      s.if_(has_row(segment) & (segment.column() < window_.end), [&] {
        for (int i = 0; i < segment.count; ++i) {
          s.if_(window_.has(segment, i), [&] { one(i); });
        }
      });
    });
  }

  const WindowState& window_;
  int missing_axes_;
  AnyTensor tensor_;
  int unit_;  ///< the bytes of one access
  Way way_;
};

AnyValue fill_for(const AnyTensor& from, f64 other) {
  if (!from.may_be_read()) {
    refuse(from.name, " is an Out tensor, which cannot be read; declare it InOut");
  }
  return AnyValue::constant(from.type, encode(from.type, other));
}

void append(Bundle& to, const Bundle& line) {
  to.values.insert(to.values.end(), line.values.begin(), line.values.end());
}

}  // namespace

Bundle RowWindow::load_bundle(const AnyTensor& from, f64 other) const {
  const Accessor accessor{*state_, from};
  const AnyValue fill = fill_for(from, other);
  std::vector<Accessor::Pending> loads;
  for (const Segment& segment : state_->segments) {
    loads.push_back(accessor.load(segment, fill));
  }
  Bundle values;
  for (const Accessor::Pending& load : loads) {
    append(values, accessor.finish(load));
  }
  detail::remark("copy from " + from.name + " to a window: " + accessor.describe("loads"));
  return detail::window_tile(state_, std::move(values));
}

std::function<Bundle()> RowWindow::buffer_bundle(const AnyTensor& from, f64 other) const {
  const Accessor accessor{*state_, from};
  const AnyValue fill = fill_for(from, other);
  const Team team = current_team();
  const int vector = state_->vector;
  const i64 vectors = std::ranges::count(state_->segments, vector, &Segment::count);
  AnyTensor slots = Scope::allocate_shared(
      "window of " + from.name, from.type,
      {team.count, std::max<i64>(vectors, 1), team.size(), vector}, detail::vector_bytes);
  slots.writable = true;

  // The single elements of a row's ends stay in registers.
  std::vector<std::variant<Address, Bundle>> places;
  for (int slot = 0; const Segment& segment : state_->segments) {
    if (segment.count != vector) {
      places.emplace_back(accessor.finish(accessor.load(segment, fill)));
      continue;
    }
    const Address own =
        slots.unchecked().address(std::vector<Index>{team.index, slot++, team.thread, 0});
    accessor.load_into(own, segment, fill);
    places.emplace_back(own);
  }
  copy_async_commit();
  detail::remark("copy from " + from.name +
                 " to a window in shared memory: " + accessor.describe("copies"));
  return [places, vector, type = from.type, window = state_] {
    copy_async_wait();
    Bundle values;
    for (const auto& place : places) {
      const auto* slot = std::get_if<Address>(&place);
      append(values, slot != nullptr ? slot->load_bundle(type, vector, vector * size_of(type))
                                     : std::get<Bundle>(place));
    }
    return detail::window_tile(window, std::move(values));
  };
}

void RowWindow::store_bundle(const AnyTensor& to, const Bundle& tile) const {
  if (!to.writable) {
    refuse(to.name, " is read-only; declare it Out or InOut");
  }
  if (to.rank() < state_->lead.rank() && !is_one_row(state_->lead)) {
    refuse(to.name, " has rank ", to.rank(), ", but the window is made for ", state_->lead.name,
           ", of rank ", state_->lead.rank(), "; only a load is broadcast");
  }
  if (detail::common_order({&tile, 1}).kind == detail::ColumnOrder::Kind::plain) {
    refuse(
        "a RowWindow stores tiles whose columns are in its own order; store this one with copy()");
  }
  const Accessor accessor{*state_, to};
  const Bundle values = detail::registers_in(detail::convert(tile, to.type), state_->layout);
  for (int place = 0; const Segment& segment : state_->segments) {
    accessor.store(segment,
                   Bundle::generate(segment.count, [&](int /*i*/) { return values.at(place++); }));
  }
  detail::remark("copy from a window to " + to.name + ": " + accessor.describe("stores"));
}

}  // namespace cubist
