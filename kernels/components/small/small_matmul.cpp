// What `small_matmul` does that does not depend on the elements' types.
module;
#include <limits>
#include <optional>
#include <sstream>
#include <string>

module cubist.kernels.components;

namespace cubist {

std::string describe(const SmallConfig& config) {
  return detail::concat(config.rows, "x", config.columns, "x", config.depth, " small");
}

std::optional<SmallConfig> parse_small_config(const std::string& name) {
  std::istringstream text{name};
  SmallConfig config;
  char cross = 0;
  text >> config.rows >> cross >> config.columns >> cross >> config.depth;
  return describe(config) == name ? std::optional{config} : std::nullopt;
}

SmallTiles::SmallTiles(Scope& s, const SmallConfig& config, const Product& product)
    : config_(config),
      down_(ceil_div(product.m, config.rows)),
      across_(ceil_div(product.n, config.columns)),
      count_(product.batches * down_ * across_),
      per_round_(SmallConfig::warps * (config.is_scalar() ? warp_size : 1)),
      is_column_major_(product.is_column_major) {
  // A GPU starts about one block in the time that memory moves this much. A block with less to move
  // takes more rounds, as long as that leaves enough blocks to fill the SMs.
  constexpr int block_bytes = 6144;
  constexpr int most_rounds = 32;
  constexpr int blocks_per_sm = 16;
  const Size m = min(product.m, block_bytes);
  const Size n = min(product.n, block_bytes);
  const Size bytes = ((m + n) * min(product.k, block_bytes) + m * n) * product.element_bytes;
  const Size tiles = ceil_div(m, config.rows) * ceil_div(n, config.columns);
  const Size wanted = min(ceil_div(tiles * block_bytes, max(bytes * per_round_, 1)), most_rounds);
  if (!wanted.is(1)) {
    rounds_ = max(min(wanted, ceil_div(count_, s.sm_count() * (blocks_per_sm * per_round_))), 1);
  }
  s.require(count_ <= std::numeric_limits<i32>::max() - most_rounds * per_round_,
            "this matmul has {} tiles, which pass the range of i32; use a config with larger ones",
            count_);
  s.grid(ceil_div(count_, rounds_ * per_round_), SmallConfig::warps * warp_size);
}

void SmallTiles::for_each(const Value<i32>& warp_or_thread, Visit visit) const {
  Scope& s = Scope::current();
  for (const auto round : s.range(rounds_)) {
    const Value<i32> number = (s.block_index() * rounds_ + round) * per_round_ + warp_or_thread;
    const auto [rest, inner] =
        FastDivisor{max(is_column_major_ ? down_ : across_, 1)}.divide(number);
    const auto [batch, outer] =
        FastDivisor{max(is_column_major_ ? across_ : down_, 1)}.divide(rest);
    visit({.batch = batch,
           .row = (is_column_major_ ? inner : outer) * config_.rows,
           .column = (is_column_major_ ? outer : inner) * config_.columns},
          number < count_);
  }
}

}  // namespace cubist
