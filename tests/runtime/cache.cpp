#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iterator>
#include <string>
#include <thread>
#include <vector>

import cubist.ir;
import cubist.testing;

namespace {

using namespace cubist;
using Catch::Matchers::ContainsSubstring;
namespace fs = std::filesystem;

/// A kernel that does nothing. Programs of different block sizes differ only in their source.
Program idle(int block_size = 32, const Target& target = sm_90a) {
  Program program{.name = "idle", .target = target};
  program.kernels.push_back({.name = "idle", .block_size = block_size});
  program.plan.expressions.push_back({.constant = 1});
  program.plan.launches.emplace_back();
  return program;
}

std::string contents(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

std::string stderr_of(const std::function<void()>& work) {
  const testing::ScratchFolder folder;
  const int original = dup(STDERR_FILENO);
  const int file = creat(folder.file("stderr").c_str(), 0600);
  dup2(file, STDERR_FILENO);
  work();
  dup2(original, STDERR_FILENO);
  close(file);
  close(original);
  return contents(folder.file("stderr"));
}

struct EmptyCache {
  testing::ScratchFolder folder;
  testing::ScopedVariable variable{"CUBIST_CACHE_DIR", folder.path().c_str()};

  [[nodiscard]] std::vector<fs::path> files() const {
    return {fs::directory_iterator(folder.file("cubins")), {}};
  }
};

}  // namespace

TEST_CASE("a program compiles without a GPU, and then comes from the cache with its log") {
  const EmptyCache cache;
  const CompiledProgram fresh = compile_to_cubin(idle());
  CHECK_FALSE(fresh.from_cache);
  CHECK(fresh.ptx.empty());
  CHECK(fresh.warnings.empty());
  CHECK_THAT(fresh.log, ContainsSubstring("registers"));
  CHECK_THAT(testing::disassemble(fresh.cubin), ContainsSubstring(fresh.entry_points.at(0)));

  const CompiledProgram cached = compile_to_cubin(idle(), {.ptx = true});
  CHECK(cached.from_cache);
  CHECK(cached.cubin == fresh.cubin);
  CHECK(cached.log == fresh.log);
  CHECK_THAT(cached.ptx, ContainsSubstring(".target sm_90a"));
}

TEST_CASE("other source or another architecture is another entry") {
  const EmptyCache cache;
  CHECK_FALSE(compile_to_cubin(idle(32, sm_80)).from_cache);
  CHECK_FALSE(compile_to_cubin(idle(64, sm_80)).from_cache);
  CHECK_FALSE(compile_to_cubin(idle(32, sm_80), {.architecture = sm_89}).from_cache);
  CHECK(cache.files().size() == 3);
  CHECK_THROWS_WITH(compile_to_cubin(idle(), {.architecture = sm_80}),
                    ContainsSubstring("expanded for sm_90a and cannot be compiled for sm_80"));
}

TEST_CASE("an entry under another's name is not taken for it") {
  const EmptyCache cache;
  compile_to_cubin(idle(32));
  const fs::path first = cache.files().at(0);
  fs::remove(first);
  compile_to_cubin(idle(64));
  fs::rename(cache.files().at(0), first);
  CHECK_FALSE(compile_to_cubin(idle(32)).from_cache);
}

TEST_CASE("a damaged entry costs a warning and a recompile") {
  const EmptyCache cache;
  const CompiledProgram good = compile_to_cubin(idle());
  const fs::path entry = cache.files().at(0);
  std::string bytes = contents(entry);
  const f64 place = GENERATE(0.0, 0.005, 0.5, 0.9999);
  const auto at = static_cast<std::size_t>(place * static_cast<f64>(bytes.size()));
  if (GENERATE(true, false)) {
    bytes.resize(at);
  } else {
    bytes.at(at) ^= 1;
  }
  std::ofstream(entry, std::ios::binary) << bytes;

  CompiledProgram again;
  CHECK_THAT(stderr_of([&] { again = compile_to_cubin(idle()); }), ContainsSubstring("damaged"));
  CHECK(again.cubin == good.cubin);
  CHECK(compile_to_cubin(idle()).from_cache);
}

TEST_CASE("a cache that cannot be written costs one warning") {
  const testing::ScratchFolder folder;
  std::ofstream(folder.file("plain")) << "a file, where a folder should be";
  const testing::ScopedVariable variable("CUBIST_CACHE_DIR", folder.file("plain").c_str());
  const auto compile = [] { CHECK_FALSE(compile_to_cubin(idle()).cubin.empty()); };
  CHECK_THAT(stderr_of(compile), ContainsSubstring("cannot cache kernels in " + folder.path()));
  CHECK(stderr_of(compile).empty());
}

TEST_CASE("a full cache drops the entry that was used longest ago") {
  const EmptyCache cache;
  compile_to_cubin(idle(32));
  compile_to_cubin(idle(64));
  for (const fs::path& entry : cache.files()) {
    fs::last_write_time(entry, fs::last_write_time(entry) - std::chrono::hours(1));
  }
  const std::string limit = std::to_string(fs::file_size(cache.files().at(0)) * 5 / 2);
  const testing::ScopedVariable variable("CUBIST_CACHE_BYTES", limit.c_str());
  CHECK(compile_to_cubin(idle(32)).from_cache);
  compile_to_cubin(idle(96));
  CHECK(cache.files().size() == 2);
  CHECK(compile_to_cubin(idle(32)).from_cache);
  CHECK_FALSE(compile_to_cubin(idle(64)).from_cache);
}

TEST_CASE("the cache's folder follows CUBIST_CACHE_DIR, then XDG") {
  CHECK_THAT(cache_folder(), ContainsSubstring(fs::temp_directory_path() / "cubist-"));
  const testing::ScopedVariable chosen("CUBIST_CACHE_DIR", nullptr);
  const testing::ScopedVariable home("HOME", "/home/somebody");
  const testing::ScopedVariable absolute("XDG_CACHE_HOME", "/caches");
  CHECK(cache_folder() == "/caches/cubist");
  const testing::ScopedVariable relative("XDG_CACHE_HOME", "caches");
  CHECK(cache_folder() == "/home/somebody/.cache/cubist");
}

TEST_CASE("sixteen processes share one empty cache") {
  const EmptyCache cache;
  std::vector<pid_t> children;
  for (int i = 0; i < 16; ++i) {
    children.push_back(fork());
    if (children.back() == 0) {
      try {
        _exit(compile_to_cubin(idle()).cubin.empty() ? 1 : 0);
      } catch (...) {
        _exit(2);
      }
    }
  }
  for (const pid_t child : children) {
    int status = -1;
    CHECK(waitpid(child, &status, 0) == child);
    CHECK(status == 0);
  }
  CHECK(cache.files().size() == 1);
  CHECK(compile_to_cubin(idle()).from_cache);
}

TEST_CASE("threads compile at once, and each gets its own program") {
  const EmptyCache cache;
  std::vector<std::string> ptx(8);
  {
    std::vector<std::jthread> threads;
    threads.reserve(ptx.size());
    for (int i = 0; i < 8; ++i) {
      threads.emplace_back(
          [&ptx, i] { ptx[i] = compile_to_cubin(idle(32 << (i % 4)), {.ptx = true}).ptx; });
    }
  }
  for (int i = 0; i < 8; ++i) {
    CHECK_THAT(ptx[i], ContainsSubstring("ntid " + std::to_string(32 << (i % 4))));
  }
  CHECK(cache.files().size() == 4);
}
