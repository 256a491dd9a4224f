// A warp's values: 32 lanes of bits, with taint tracking of the bytes that hold no real data.
module;
#include <algorithm>
#include <array>
#include <bit>

module cubist.sim:lanes;

import cubist.ir;

namespace cubist::sim {

using LaneMask = u32;
constexpr LaneMask all_lanes = ~0U;

constexpr LaneMask lane_bit(int lane) {
  return 1U << static_cast<u32>(lane);
}

constexpr int first_lane(LaneMask lanes) {
  return std::countr_zero(lanes);
}

/// A mask of the lowest `count` bits, up to 32.
constexpr u32 low_bits(u32 count) {
  return static_cast<u32>((u64{1} << count) - 1);
}

/// The set bits of a mask, as a range.
class EachLane {
 public:
  explicit EachLane(LaneMask lanes) : lanes_(lanes) {}

  [[nodiscard]] EachLane begin() const { return *this; }
  [[nodiscard]] static EachLane end() { return EachLane(0); }
  int operator*() const { return first_lane(lanes_); }
  void operator++() { lanes_ &= lanes_ - 1; }
  bool operator==(const EachLane&) const = default;

 private:
  LaneMask lanes_;
};

/// Why bytes hold no real data. Values past the named ones stand for the first read of bytes that
/// nothing wrote. Where two meet, the larger is kept.
enum class Origin : u16 { none, skipped, never_written };

/// Which bytes of a value, or of 16 bytes of memory, hold no real data.
struct Taint {
  u16 bytes = 0;
  Origin origin = Origin::none;

  static constexpr Taint of(u32 bytes, Origin origin) {
    const auto mask = static_cast<u16>(bytes);
    return mask == 0 || origin == Origin::none ? Taint{} : Taint{.bytes = mask, .origin = origin};
  }
  static constexpr Taint whole(int size, Origin origin) { return of(low_bits(size), origin); }

  explicit operator bool() const { return bytes != 0; }

  /// That of `size` bytes from `offset` on.
  [[nodiscard]] Taint part(u32 offset, u32 size) const {
    return of((u32{bytes} >> offset) & low_bits(size), origin);
  }
  [[nodiscard]] Taint moved_up(u32 offset) const { return of(u32{bytes} << offset, origin); }

  friend Taint operator|(Taint a, Taint b) {
    return of(a.bytes | b.bytes, std::max(a.origin, b.origin));
  }
};

struct Register {
  std::array<u64, warp_size> bits{};
  std::array<Taint, warp_size> taints{};  ///< meaningful in the tainted lanes alone
  LaneMask tainted = 0;

  [[nodiscard]] Taint taint(int lane) const {
    return (tainted & lane_bit(lane)) != 0 ? taints[lane] : Taint{};
  }

  void set_taint(int lane, Taint taint) {
    taints[lane] = taint;
    tainted = taint ? tainted | lane_bit(lane) : tainted & ~lane_bit(lane);
  }

  void taint_lanes(LaneMask lanes, Taint taint) {
    if (!taint) {
      tainted &= ~lanes;
    } else if (lanes == all_lanes) {
      taints.fill(taint);
      tainted = all_lanes;
    } else {
      for (const int lane : EachLane(lanes)) {
        set_taint(lane, taint);
      }
    }
  }

  void set(int lane, u64 value, Taint taint = {}) {
    bits[lane] = value;
    set_taint(lane, taint);
  }

  void fill(LaneMask lanes, u64 value) {
    for (const int lane : EachLane(lanes)) {
      bits[lane] = value;
    }
    tainted &= ~lanes;
  }

  void assign(LaneMask lanes, const Register& from) {
    if (lanes == all_lanes) {
      *this = from;
      return;
    }
    for (const int lane : EachLane(lanes)) {
      set(lane, from.bits[lane], from.taint(lane));
    }
  }
};

}  // namespace cubist::sim
