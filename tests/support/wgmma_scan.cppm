// Reads SASS for registers that are written while a wgmma may still be using them.
module;
#include <string>
#include <string_view>
#include <vector>

export module cubist.testing.wgmma_scan;

export namespace cubist::testing {

struct WgmmaScan {
  int register_operands = 0;  ///< wgmma instructions with A in registers

  /// Instructions that, on some path, write A or an accumulator between a wgmma and its wait.
  std::vector<std::string> hazards;
};

/// `sass` is what nvdisasm prints, for any number of kernels.
WgmmaScan scan_wgmmas(std::string_view sass);

}  // namespace cubist::testing
