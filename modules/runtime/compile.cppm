module;
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

export module cubist.runtime:compile;

import cubist.base;
import cubist.ir;

export namespace cubist {

/// What expansion yields: kernels, and the plan that launches them.
using Program = ir::Program;

/// Its operations and its plan as text, which is the same for two programs only if their code is.
std::string describe(const Program& program);

struct CompileOptions {
  /// If positive, a wait on the GPU that lasts this long traps and names its source line.
  int wait_timeout_ms = 0;

  /// Lets Nsight Compute and compute-sanitizer name lines of the kernel's C++. Setting
  /// `CUBIST_LINE_INFO=1` does so for every kernel.
  bool line_info = false;

  /// Whether `compile_to_cubin` also returns the PTX.
  bool ptx = false;

  /// The architecture that `compile_to_cubin` compiles for, if newer than the program's own.
  std::optional<Target> architecture;

  /// What a GPU loads in place of NVRTC's cubin: one that another compiler made of the same CUDA.
  std::vector<std::byte> cubin;

  /// Without it, a GPU's `Executable::program` has the plan but not the kernels' operations, which
  /// take most of its memory.
  bool keeps_operations = true;
};

struct CompiledProgram {
  std::vector<std::byte> cubin;
  std::vector<std::string> entry_points;  ///< one for each kernel
  std::string ptx;                        ///< if it was asked for
  std::string log;                        ///< NVRTC's, with ptxas's registers and spills
  std::vector<std::string> warnings;      ///< what in the log will cost speed, in plain words
  bool from_cache = false;
};

/// Compiles with NVRTC, or reads the cache. It needs no GPU and no driver. Throws a `CompileError`.
CompiledProgram compile_to_cubin(const Program& program, const CompileOptions& options = {});

/// Where Cubist keeps files between runs: `$CUBIST_CACHE_DIR`, else `$XDG_CACHE_HOME/cubist`, else
/// `$HOME/.cache/cubist`. Empty if none is set.
std::string cache_folder();

namespace detail {

/// Prints to stderr, unless this process has already printed the same words.
void warn_once(const std::string& warning);

/// The folders in which NVRTC is sought if the loader does not find it, in order.
std::vector<std::string> nvrtc_folders();

}  // namespace detail

}  // namespace cubist
