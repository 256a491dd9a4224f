module;
#include <string>
#include <string_view>

export module cubist.base:target;

import :numbers;

export namespace cubist {

/// What a target can do beyond sm_80, which has cp.async, mbarriers, ldmatrix and mma.sync.
enum class Feature : u8 {
  baseline,
  fp8_mma,   ///< mma.sync on e4m3 and e5m2
  tma,       ///< bulk and tensor copies, byte counts on mbarriers, the proxy fence
  clusters,  ///< their barrier, each other's shared memory, multicast
  stmatrix,
  elect,
  dependent_launch,
  wgmma,
  register_budgets,  ///< setmaxnreg
};

std::string_view name_of(Feature feature);

constexpr int warp_size = 32;
constexpr int warpgroup_size = 128;

/// A feature set with limits. It is a structural type, so it can be a template argument.
struct Target {
  int compute_capability = 0;  ///< 90 for Hopper
  u32 features = 0;            ///< one bit for each `Feature`
  int shared_bytes = 0;        ///< the most that one block can have
  int threads_per_sm = 0;
  int sm_count = 0;  ///< for choosing tiles; grids use the count of the device that runs them
  int memory_bandwidth = 0;  ///< the peak, in GB/s; for choosing tiles too

  static constexpr int max_block_size = 1024;
  static constexpr int max_cluster_size = 8;
  static constexpr int registers_per_sm = 65536;
  static constexpr int named_barriers = 16;

  [[nodiscard]] constexpr bool has(Feature feature) const {
    return feature == Feature::baseline || (features >> static_cast<u32>(feature) & 1U) != 0;
  }

  [[nodiscard]] constexpr Target with(auto... added) const {
    Target target = *this;
    target.features |= ((1U << static_cast<u32>(added)) | ...);
    return target;
  }

  friend constexpr bool operator==(const Target&, const Target&) = default;
};

/// Ampere: the A100.
constexpr Target sm_80{.compute_capability = 80,
                       .shared_bytes = 166912,
                       .threads_per_sm = 2048,
                       .sm_count = 108,
                       .memory_bandwidth = 2039};

/// Ampere: the RTX 30 series.
constexpr Target sm_86{.compute_capability = 86,
                       .shared_bytes = 101376,
                       .threads_per_sm = 1536,
                       .sm_count = 84,
                       .memory_bandwidth = 1008};

/// Ada: the RTX 40 series.
constexpr Target sm_89 = Target{.compute_capability = 89,
                                .shared_bytes = 101376,
                                .threads_per_sm = 1536,
                                .sm_count = 128,
                                .memory_bandwidth = 1008}
                             .with(Feature::fp8_mma);

/// Hopper: the H100 and the H200.
constexpr Target sm_90a =
    Target{.compute_capability = 90,
           .shared_bytes = 232448,
           .threads_per_sm = 2048,
           .sm_count = 132,
           .memory_bandwidth = 3352}
        .with(Feature::fp8_mma, Feature::tma, Feature::clusters, Feature::stmatrix, Feature::elect,
              Feature::dependent_launch, Feature::wgmma, Feature::register_budgets);

/// Blackwell: the RTX 50 series.
constexpr Target sm_120 =
    Target{.compute_capability = 120,
           .shared_bytes = 101376,
           .threads_per_sm = 1536,
           .sm_count = 170,
           .memory_bandwidth = 1792}
        .with(Feature::fp8_mma, Feature::stmatrix, Feature::elect, Feature::dependent_launch);

/// The architecture as compilers spell it: "sm_90a".
std::string name_of(const Target& target);

/// Takes "sm_90a" or "90a". Throws an `InputError` that lists the known targets.
Target parse_target(std::string_view name);

}  // namespace cubist
