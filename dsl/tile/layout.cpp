module;
#include <string>
#include <vector>

module cubist.tile;

namespace cubist {
namespace {

std::string describe(const Modes& axis) {
  std::vector<std::string> modes;
  for (const Mode& mode : axis) {
    modes.push_back(detail::concat(mode.extent, ":", mode.stride));
  }
  return detail::concat("(", modes.empty() ? "1:0" : detail::join(modes), ")");
}

}  // namespace

std::string describe(const Layout& layout) {
  return detail::concat(describe(layout.rows), " x ", describe(layout.columns));
}

std::string describe(const Swizzle& swizzle) {
  return detail::concat("swizzle(", swizzle.bits, ", ", swizzle.base, ", ", swizzle.shift, ")");
}

std::string describe(const SwizzledLayout& layout) {
  return detail::concat(describe(layout.swizzle), " of ", describe(layout.layout));
}

}  // namespace cubist
