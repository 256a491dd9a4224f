// Prints a program: its kernels as CUDA C++, and its plan as C.
module;
#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

export module cubist.cuda;

import cubist.ir;

export namespace cubist::cuda {

struct EmitOptions {
  /// If positive, a wait that lasts this long traps and names its source line, as does a failed
  /// check. For debugging: the kernel is slower.
  int wait_timeout_ms = 0;

  /// `#line` directives tie each statement to the line of C++ that recorded it.
  bool line_directives = false;
};

struct DeviceSource {
  std::string text;  ///< header-free, for Clang and NVRTC alike, to be compiled without contraction
  std::vector<std::string> entry_points;  ///< one for each kernel
  std::vector<int> shared_bytes;          ///< the dynamic shared memory of each kernel's launch

  /// With time-outs, all that can fail. Unless it is empty, each kernel takes one more parameter:
  /// the address of a zeroed u64 for each site, in memory that the host can read after a trap.
  std::vector<std::string> fault_sites;
};

/// Each kernel takes its tensor maps by value, then its parameters, and uses only dynamic shared
/// memory. Its cluster size must be given at launch.
DeviceSource emit_cuda(const ir::Program& program, const EmitOptions& options = {});

/// A line for each fault site that the kernels marked in `record`; empty if they marked none.
std::string describe_faults(const DeviceSource& source, std::span<const u64> record);

/// What a device compiler's log says will cost speed (spills, ptxas's C75xx), in plain words.
std::vector<std::string> explain_warnings(std::string_view compiler_log);

/// Gives the log of the same compiler for another program.
using Recompile = std::function<std::string(const ir::Program&)>;

/// The same, but a spill names its role. To find it, roles are compiled again, each without the
/// others; the longest only if another one spills too.
std::vector<std::string> explain_warnings(std::string_view compiler_log, const ir::Program& program,
                                          const Recompile& recompile);

/// A program, under its own name, with what its kernels were compiled to.
struct Specialisation {
  const ir::Program* program = nullptr;
  DeviceSource source;
  std::string cubin;
};

struct HostLibrary {
  std::string header;  ///< to be saved as `<name>.h`
  std::string source;
};

/// A C library with one function for each name among `programs`. A call runs the first program of
/// that name that suits the device and accepts the arguments. Throws an `InputError` if a name
/// cannot be a C function's, or if programs of one name differ in their arguments.
/// `cuda_version` is the least that the cubins need of a driver, as CUDA writes it: 13000.
HostLibrary emit_host_library(std::string_view name, std::span<const Specialisation> programs,
                              int cuda_version);

}  // namespace cubist::cuda

namespace cubist::cuda {

/// Their suffix keeps them clear of every name that CUDA or PTX declares.
std::vector<std::string> entry_points_of(const ir::Program& program);

/// The bytes that each thread of an entry point spills, by ptxas's log.
int spilled_bytes(std::string_view compiler_log, std::string_view entry_point);

/// Sentences that say which of a kernel's roles spill, and what to do.
std::string blame_roles(const ir::Program& program, std::size_t kernel, const Recompile& recompile);

}  // namespace cubist::cuda
