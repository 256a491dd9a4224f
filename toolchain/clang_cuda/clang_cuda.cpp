module;
#include <cstdlib>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

module cubist.clang_cuda;

import cubist.process;

namespace cubist::cuda {
namespace {

namespace fs = std::filesystem;
using detail::Scratch;

/// The environment variable's path, which an installed Cubist needs, or else that of the build.
std::string tool(const char* variable, const char* configured) {
  const char* path = std::getenv(variable);
  return path != nullptr && *path != '\0' ? path : configured;
}

std::string ptxas() {
  return tool("CUBIST_PTXAS", CUBIST_PTXAS);
}

/// All that the program printed.
std::string run(const Scratch& scratch, const detail::CommandLine& command) {
  const detail::Finished finished = run_program(scratch, command, detail::Errors::captured);
  if (!finished.succeeded) {
    throw CompileError(detail::concat(command[0], " failed:\n", finished.output));
  }
  return finished.output;
}

}  // namespace

ClangOutput compile_with_clang(std::string_view source, const Target& target) {
  const Scratch scratch;
  scratch.write("kernels.cu", source);
  std::vector<std::string> clang{tool("CUBIST_CLANG", CUBIST_CLANG),
                                 "--no-default-config",
                                 "-xcuda",
                                 "-std=c++20",
                                 "-O3",
                                 "-ffp-contract=off",
                                 "--cuda-device-only",
                                 "--cuda-gpu-arch=" + name_of(target),
                                 "--cuda-feature=+ptx88",
                                 "-nocudainc",
                                 "-nocudalib",
                                 "-Wno-unknown-cuda-version",
                                 "-S",
                                 scratch.path("kernels.cu"),
                                 "-o",
                                 scratch.path("kernels.ptx")};
  if (source.find("__nv_") != std::string_view::npos) {
    // libdevice asks its compiler whether square roots are exact. NVRTC says that they are.
    clang.insert(clang.end(), {"-Xclang", "-mlink-builtin-bitcode", "-Xclang",
                               tool("CUBIST_LIBDEVICE", CUBIST_LIBDEVICE), "-mllvm",
                               "-nvvm-reflect-add=__CUDA_PREC_SQRT=1"});
  }
  std::vector<std::string> assembler{ptxas(),
                                     "--verbose",
                                     "--gpu-name=" + name_of(target),
                                     scratch.path("kernels.ptx"),
                                     "-o",
                                     scratch.path("kernels.cubin")};
  if (source.find("\n#line ") != std::string_view::npos) {
    clang.emplace_back("-gline-directives-only");
    assembler.emplace_back("--generate-line-info");
  }
  ClangOutput output;
  output.log = run(scratch, clang);
  output.ptx = scratch.read("kernels.ptx");
  output.log += run(scratch, assembler);
  output.cubin = scratch.read("kernels.cubin");
  return output;
}

std::string disassemble(std::string_view cubin) {
  const Scratch scratch;
  scratch.write("kernels.cubin", cubin);
  return run(scratch, {fs::path(ptxas()).replace_filename("nvdisasm").string(), "--print-code",
                       "--print-line-info", scratch.path("kernels.cubin")});
}

}  // namespace cubist::cuda
