module;
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

module cubist.clang_cuda;

namespace cubist::cuda {
namespace {

namespace fs = std::filesystem;
using detail::concat;

std::string reason(int error) {
  return std::generic_category().message(error);
}

/// The environment variable's path, which an installed Cubist needs, or else that of the build.
std::string tool(const char* variable, const char* configured) {
  const char* path = std::getenv(variable);
  return path != nullptr && *path != '\0' ? path : configured;
}

std::string ptxas() {
  return tool("CUBIST_PTXAS", CUBIST_PTXAS);
}

/// A folder for one compilation's files, removed with them.
class Scratch {
 public:
  Scratch() {
    std::error_code error;
    folder_ = (fs::temp_directory_path(error) / "cubist-XXXXXX").string();
    if (error || mkdtemp(folder_.data()) == nullptr) {
      throw CompileError(concat("cannot make a temporary folder: ",
                                error ? error.message() : reason(errno), "; check TMPDIR"));
    }
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    std::error_code ignored;
    fs::remove_all(folder_, ignored);
  }

  [[nodiscard]] std::string path(std::string_view name) const { return concat(folder_, '/', name); }

  void write(std::string_view name, std::string_view contents) const {
    std::ofstream file(path(name), std::ios::binary);
    if (!(file << contents).flush()) {
      throw CompileError(concat("cannot write ", path(name), ": ", reason(errno)));
    }
  }

  [[nodiscard]] std::string read(std::string_view name) const {
    std::ifstream file(path(name), std::ios::binary);
    if (!file) {
      throw CompileError(concat("cannot read ", path(name), ": ", reason(errno)));
    }
    return {std::istreambuf_iterator<char>(file), {}};
  }

 private:
  std::string folder_;
};

/// Runs a program, with no shell between, and returns all that it printed.
std::string run(const Scratch& scratch, std::vector<std::string> command) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) {
    arguments.push_back(word.data());
  }
  arguments.push_back(nullptr);

  const std::string log = scratch.path("log");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(),
                                   O_WRONLY | O_CREAT | O_TRUNC, S_IRUSR | S_IWUSR);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  const int error = posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    throw CompileError(concat("cannot run ", command[0], ": ", reason(error)));
  }

  int status = 0;
  while (waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) {
      throw CompileError(concat("cannot wait for ", command[0], ": ", reason(errno)));
    }
  }
  std::string output = scratch.read("log");
  if (status != 0) {
    throw CompileError(
        concat(command[0], WIFSIGNALED(status) ? " was killed" : " failed", ":\n", output));
  }
  return output;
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
