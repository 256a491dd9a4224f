// The device compiler of the build-time path: the Clang and the ptxas that Cubist was configured
// with.
module;
#include <string>
#include <string_view>

export module cubist.clang_cuda;

import cubist.base;

export namespace cubist::cuda {

struct ClangOutput {
  std::string cubin;
  std::string ptx;
  std::string log;  ///< Clang's, then ptxas's with its registers and spills
};

/// Compiles what `emit_cuda` prints. Throws a `CompileError` that holds the log.
ClangOutput compile_with_clang(std::string_view source, const Target& target);

/// A cubin's SASS, by the nvdisasm that lies beside ptxas. Throws a `CompileError`.
std::string disassemble(std::string_view cubin);

}  // namespace cubist::cuda
