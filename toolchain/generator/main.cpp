// Usage: GENERATOR NAME FOLDER warn|fail ARCHITECTURE...
//
// Expands what the linked sources export, compiles it, and writes FOLDER/NAME.h and FOLDER/NAME.c.
// `fail` turns a kernel's warnings into errors. Only cubist_add_kernels runs it.
#include <cuda.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <deque>
#include <exception>
#include <fstream>
#include <functional>
#include <string>
#include <utility>
#include <vector>

import cubist;
import cubist.clang_cuda;
import cubist.cuda;

void cubist_exports(cubist::Exports& exports);

namespace {

using namespace cubist;
using detail::concat;

/// Any driver of a toolkit's major version loads its cubins.
constexpr int least_driver = CUDA_VERSION / 1000 * 1000;

void report(const std::string& severity, const std::string& message) {
  std::fputs(concat(severity, ": ", message, '\n').c_str(), stderr);
}

/// A file that takes its real name only once it is whole.
class Draft {
 public:
  Draft(std::string path, const std::string& contents)
      : path_(std::move(path)), draft_(concat(path_, '.', getpid(), ".tmp")) {
    std::ofstream file(draft_, std::ios::binary);
    if (!(file << contents).flush()) {
      fail();
    }
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() { std::remove(draft_.c_str()); }

  void publish() const {
    if (std::rename(draft_.c_str(), path_.c_str()) != 0) {
      fail();
    }
  }

 private:
  [[noreturn]] void fail() const {
    const std::string reason = std::strerror(errno);
    std::remove(draft_.c_str());
    throw InputError(concat("cannot write ", path_, ": ", reason));
  }

  std::string path_;
  std::string draft_;
};

/// Newest first, since a call takes the first program that its device can run.
std::vector<Target> targets_of(const std::vector<std::string>& names) {
  std::vector<Target> targets;
  for (const std::string& name : names) {
    const Target target = parse_target(name);
    if (std::ranges::count(targets, target) == 0) {
      targets.push_back(target);
    }
  }
  std::ranges::sort(targets, std::greater{}, &Target::compute_capability);
  return targets;
}

void generate(const std::string& name, const std::string& folder, bool warnings_fail,
              const std::vector<Target>& targets) {
  std::deque<Exports> exports;
  std::vector<cuda::Specialisation> programs;
  int warnings = 0;
  for (const Target& target : targets) {
    cubist_exports(exports.emplace_back(target));
    for (const auto& program : exports.back().programs()) {
      cuda::DeviceSource source = cuda::emit_cuda(program);
      cuda::ClangOutput output = cuda::compile_with_clang(source.text, program.target);
      for (const std::string& warning : cuda::explain_warnings(output.log)) {
        report(warnings_fail ? "error" : "warning",
               concat(name, ": ", program.name, " for ", name_of(program.target), ": ", warning));
        ++warnings;
      }
      programs.push_back({&program, std::move(source), std::move(output.cubin)});
    }
  }
  if (warnings_fail && warnings > 0) {
    throw CompileError("it is built with WARNINGS_AS_ERRORS, and its kernels lose speed");
  }
  const cuda::HostLibrary library = cuda::emit_host_library(name, programs, least_driver);
  const Draft header(concat(folder, '/', name, ".h"), library.header);
  const Draft source(concat(folder, '/', name, ".c"), library.source);
  header.publish();
  source.publish();
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() < 4 || (words[2] != "warn" && words[2] != "fail")) {
    report("usage", "GENERATOR NAME FOLDER warn|fail ARCHITECTURE...");
    return 2;
  }
  try {
    generate(words[0], words[1], words[2] == "fail", targets_of({words.begin() + 3, words.end()}));
    return 0;
  } catch (const std::exception& error) {
    report("error", concat(words[0], ": ", error.what()));
    return 2;
  }
}
