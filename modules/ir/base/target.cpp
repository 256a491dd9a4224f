module;
#include <array>
#include <string>
#include <string_view>
#include <vector>

module cubist.base;

namespace cubist {

std::string_view name_of(Feature feature) {
  switch (feature) {
    case Feature::baseline:
      return "baseline";
    case Feature::fp8_mma:
      return "fp8 mma.sync";
    case Feature::tma:
      return "TMA";
    case Feature::clusters:
      return "clusters";
    case Feature::stmatrix:
      return "stmatrix";
    case Feature::elect:
      return "elect";
    case Feature::dependent_launch:
      return "dependent launch";
    case Feature::wgmma:
      return "wgmma";
    case Feature::register_budgets:
      return "register budgets";
  }
  throw InternalError("name_of: unknown feature");
}

std::string name_of(const Target& target) {
  // These two exist only under an architecture-specific name.
  const bool specific = target.has(Feature::wgmma) || target.has(Feature::register_budgets);
  return detail::concat("sm_", target.compute_capability, specific ? "a" : "");
}

Target parse_target(std::string_view name) {
  std::vector<std::string> known;
  for (const Target& target : std::array{sm_80, sm_86, sm_89, sm_90a, sm_120}) {
    known.push_back(name_of(target));
    if (known.back() == name || known.back() == detail::concat("sm_", name)) {
      return target;
    }
  }
  throw InputError(
      detail::concat("unknown target '", name, "'; the targets are ", detail::join(known)));
}

}  // namespace cubist
