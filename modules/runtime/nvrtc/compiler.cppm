// NVRTC, and the cache of what it has compiled.
module;
#include <optional>
#include <string>
#include <vector>

module cubist.runtime:compiler;

import cubist.cuda;
import cubist.ir;
import :compile;

namespace cubist::detail {

struct CompilerOutput {
  std::string cubin;
  std::string ptx;
  std::string log;
};

/// Differs between any two builds of NVRTC.
const std::string& nvrtc_identity();

/// Throws a `CompileError` that holds the log.
CompilerOutput run_nvrtc(const std::string& name, const std::string& source,
                         const std::vector<std::string>& flags);

/// `key` is all that the output depends on. Neither throws for the state of the disk: they warn.
std::optional<CompilerOutput> read_cached(const std::string& key);
void write_cached(const std::string& key, const CompilerOutput& output);

/// The source that these options and the environment ask for.
cuda::DeviceSource emit_source(const Program& program, const CompileOptions& options);

/// `source` is what `emit_source` gave for the same options.
CompiledProgram compile_source(const Program& program, const cuda::DeviceSource& source,
                               const Target& architecture, const CompileOptions& options);

}  // namespace cubist::detail
