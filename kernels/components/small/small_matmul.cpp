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

SmallTiles::SmallTiles(Scope& s, const SmallConfig& config, const Size& batches, const Size& rows,
                       const Size& columns, bool is_column_major)
    : config_(config),
      down_(ceil_div(rows, config.rows)),
      across_(ceil_div(columns, config.columns)),
      count_(batches * down_ * across_),
      per_block_(SmallConfig::warps * (config.is_scalar() ? warp_size : 1)),
      is_column_major_(is_column_major) {
  s.require(count_ <= std::numeric_limits<i32>::max() - per_block_,
            "this matmul has {} tiles, which pass the range of i32; use a config with larger ones",
            count_);
  s.grid(ceil_div(count_, per_block_), SmallConfig::warps * warp_size);
}

SmallTiles::Own SmallTiles::tile_of(const Value<i32>& warp_or_thread) const {
  const Value<i32> number = Scope::current().block_index() * per_block_ + warp_or_thread;
  const auto [rest, inner] = FastDivisor{max(is_column_major_ ? down_ : across_, 1)}.divide(number);
  const auto [batch, outer] = FastDivisor{max(is_column_major_ ? across_ : down_, 1)}.divide(rest);
  return {.corner = {.batch = batch,
                     .row = (is_column_major_ ? inner : outer) * config_.rows,
                     .column = (is_column_major_ ? outer : inner) * config_.columns},
          .exists = number < count_};
}

}  // namespace cubist
