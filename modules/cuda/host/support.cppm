// The C that every generated library shares. All its names are static and start with `cbt_`.
module;
#include <string_view>

module cubist.cuda:support;

namespace cubist::cuda {

/// Errors, and the checks that every tensor passes.
std::string_view argument_support();

/// The plan's arithmetic.
std::string_view size_support();

/// The driver's functions, and the current device.
std::string_view driver_support();

/// The tables that describe a program, and `cbt_call`, which runs an exported function.
std::string_view launch_support();

}  // namespace cubist::cuda
