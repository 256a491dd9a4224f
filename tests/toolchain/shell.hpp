#pragma once

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <filesystem>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "files.hpp"

import cubist.safetensors;
import cubist.testing;

namespace cubist::command {

inline const std::string fixture = "tests/toolchain/fixtures/matmul.safetensors";
inline const std::string arrays = "tests/toolchain/fixtures/npy/";

struct Result {
  int status = 0;
  std::string out;
  std::string error;
};

/// Runs a command that is beside this program. GPUs are hidden from it unless a test asks for them.
class Shell : public testing::ScratchFolder {
 public:
  explicit Shell(std::string program = "cubist") : program_(std::move(program)) {}

  /// `line` is split at spaces, and ~ stands for a space in a word. A word that starts with @ names
  /// a file in this folder.
  [[nodiscard]] Result cubist(const std::string& line, bool with_gpus = false) const {
    std::vector<std::string> words{"env"};
    if (!with_gpus) {
      words.emplace_back("CUDA_VISIBLE_DEVICES=");
    }
    words.push_back(std::filesystem::canonical("/proc/self/exe").replace_filename(program_));
    std::istringstream text(line);
    for (std::string word; text >> word;) {
      std::ranges::replace(word, '~', ' ');
      words.push_back(word.starts_with('@') ? file(word.substr(1)) : word);
    }
    const int status = spawn(words);
    return {status, contents_of(logs_.file("1")), contents_of(logs_.file("2"))};
  }

  /// Returns what the command printed.
  std::string succeed(const std::string& line, bool with_gpus = false) const {
    const Result result = cubist(line, with_gpus);
    CAPTURE(line, result.out, result.error);
    REQUIRE(result.status == 0);
    CHECK(result.error.empty());
    return result.out;
  }

  [[nodiscard]] Tensor result(const std::string& name) const {
    return SafetensorsFile(file(name)).read("out");
  }

 private:
  [[nodiscard]] int spawn(std::vector<std::string> words) const {
    std::vector<char*> arguments(words.size() + 1);
    std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    for (const int stream : {1, 2}) {
      posix_spawn_file_actions_addopen(&actions, stream, logs_.file(std::to_string(stream)).c_str(),
                                       O_WRONLY | O_CREAT | O_TRUNC, 0600);
    }
    pid_t child = 0;
    const int error = posix_spawnp(&child, "env", &actions, nullptr, arguments.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    REQUIRE(error == 0);
    int status = 0;
    REQUIRE(waitpid(child, &status, 0) == child);
    REQUIRE(WIFEXITED(status));
    return WEXITSTATUS(status);
  }

  std::string program_;
  testing::ScratchFolder logs_;
};

}  // namespace cubist::command
