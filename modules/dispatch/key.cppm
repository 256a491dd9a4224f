// What measurements are filed under. `import cubist.dispatch;` exports it.
module;
#include <algorithm>
#include <bit>
#include <compare>
#include <cstddef>
#include <functional>
#include <limits>
#include <span>
#include <string>
#include <vector>

export module cubist.dispatch.key;

import cubist.runtime;

export namespace cubist {

/// Which rule turns an operation's operands into a `SizeClass`.
enum class OpKind : u8 { other, matmul, attention };

/// Problems whose sizes have the same logarithms, rounded down. `key()` is its stored form.
class SizeClass {
 public:
  constexpr SizeClass() = default;
  constexpr explicit SizeClass(u32 key) : key_(key) {}

  static constexpr SizeClass from_elem_count(u64 count) { return packed(1, 1, count); }

  static constexpr SizeClass matmul(u64 m, u64 n, u64 k) { return packed(times(m, n), m, k); }

  static constexpr SizeClass attention(u64 query_heads, u64 keys, u64 head_size) {
    return packed(times(times(query_heads, keys), head_size), keys, head_size);
  }

  /// From a [..., M, K] and b [..., K, N]; or from q [B, H, S, D] and k [..., keys, D]. Any other
  /// operands are classed by the first one's count of elements.
  static constexpr SizeClass for_op(OpKind kind, std::span<const Extents> operands) {
    if (operands.empty()) {
      return {};
    }
    const Extents& first = operands[0];
    const bool has_second_matrix = operands.size() >= 2 && operands[1].size() >= 2;
    if (kind == OpKind::matmul && has_second_matrix && first.size() >= 2) {
      return matmul(from_end(first, 2), from_end(operands[1], 1), from_end(first, 1));
    }
    if (kind == OpKind::attention && has_second_matrix && first.size() >= 4) {
      return attention(first[1], from_end(operands[1], 2), from_end(first, 1));
    }
    u64 count = 1;
    for (const i64 extent : first) {
      count = times(count, extent);
    }
    return from_elem_count(count);
  }

  [[nodiscard]] constexpr u32 key() const { return key_; }

  friend constexpr std::strong_ordering operator<=>(const SizeClass&, const SizeClass&) = default;

 private:
  static constexpr u64 times(u64 a, u64 b) {
    constexpr u64 most = std::numeric_limits<u64>::max();
    return b != 0 && a > most / b ? most : a * b;
  }

  static constexpr u32 lg(u64 n) {
    return static_cast<u32>(std::bit_width(std::max<u64>(n, 1)) - 1);
  }

  static constexpr SizeClass packed(u64 high, u64 middle, u64 low) {
    return SizeClass(lg(high) << 16 | lg(middle) << 8 | lg(low));
  }

  static constexpr u64 from_end(const Extents& extents, int place) {
    return extents[extents.size() - place];
  }

  u32 key_ = 0;
};

/// One problem of one kernel on one card. Problems share winners only if the first four agree.
struct TableKey {
  std::string card;           ///< see `card_of`
  std::string kernel;         ///< such as "matmul"
  std::string candidate_set;  ///< see `candidate_set_of`
  std::string variant;        ///< types and options

  SizeClass size_class;
  std::vector<i64> shape;
  std::string layout;  ///< strides and alignments

  friend bool operator==(const TableKey&, const TableKey&) = default;
};

}  // namespace cubist

template <>
struct std::hash<cubist::SizeClass> {
  std::size_t operator()(cubist::SizeClass size_class) const noexcept { return size_class.key(); }
};
