// A process reads its tables once, so what a later one sees takes a process to show.
#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <exception>
#include <functional>
#include <string>
#include <system_error>

/// Runs `work` in a child, whose stderr is kept. Catch2's assertions do not work there.
class Process {
 public:
  explicit Process(const std::function<std::string()>& work) {
    std::fflush(nullptr);
    id_ = pipe(ends_.data()) == 0 ? fork() : -1;
    if (id_ < 0) {
      throw std::system_error(errno, std::generic_category());
    }
    if (id_ == 0) {
      dup2(ends_[1], STDERR_FILENO);
      try {
        std::fputs(work().c_str(), stderr);
      } catch (const std::exception& error) {
        std::fprintf(stderr, "threw: %s", error.what());
      }
      _exit(0);
    }
    close(ends_[1]);
  }

  [[nodiscard]] pid_t id() const { return id_; }

  /// Waits for it, and gives its warnings followed by what `work` returned.
  std::string finish() {
    std::string text;
    std::array<char, 4096> piece{};
    for (ssize_t count = 0; (count = read(ends_[0], piece.data(), piece.size())) > 0;) {
      text.append(piece.data(), count);
    }
    close(ends_[0]);
    int status = 0;
    waitpid(id_, &status, 0);
    return status == 0 ? text : text + "(it died)";
  }

 private:
  std::array<int, 2> ends_{};
  pid_t id_ = 0;
};

inline std::string in_new_process(const std::function<std::string()>& work) {
  return Process(work).finish();
}
