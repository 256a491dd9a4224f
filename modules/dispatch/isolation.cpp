// Tuning in child processes. A fault ruins a CUDA context for good, and only the end of its process
// stops a kernel that hangs; so a parent that never touches the GPU watches, and starts again.
module;
#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstddef>
#include <cstdio>
#include <cstring>
#include <exception>
#include <functional>
#include <optional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

module cubist.dispatch;

namespace cubist {
namespace {

using detail::concat;
using Work = std::function<TableEntry(const TuningOptions&)>;

/// A message is one of these, a text, and a zero.
enum class News : char {
  running = 'r',  ///< a candidate's name, or nothing
  entry = 'e',    ///< as a table
  fault = 'f',
  input_error = 'i',
  device_error = 'd',
  compile_error = 'c',
  other_error = 'o',
};

int checked(int result) {
  if (result < 0) {
    throw Error(
        concat("cannot start a process to tune in: ", std::generic_category().message(errno)));
  }
  return result;
}

[[noreturn]] void serve(int pipe, const Work& work, const TuningOptions& given) {
  std::FILE* const parent = fdopen(pipe, "w");
  const auto send = [parent](News news, const std::string& text) {
    std::fprintf(parent, "%c%s%c", static_cast<char>(news), text.c_str(), '\0');
    std::fflush(parent);
  };
  TuningOptions options = given;
  options.progress = [&](const TuningProgress& progress) {
    send(News::running, progress.running);
    if (given.progress) {
      given.progress(progress);
    }
  };
  try {
    DispatchTable table;
    table.add(work(options));
    send(News::entry, table.to_json());
  } catch (const DeviceFault& error) {
    send(News::fault, error.what());
  } catch (const InputError& error) {
    send(News::input_error, error.what());
  } catch (const DeviceError& error) {
    send(News::device_error, error.what());
  } catch (const CompileError& error) {
    send(News::compile_error, error.what());
  } catch (const std::exception& error) {
    send(News::other_error, error.what());
  } catch (...) {
    send(News::other_error, "the tuning threw something that is no exception");
  }
  std::fflush(nullptr);
  _exit(0);  // the parent's objects are not ours to destroy
}

/// How a child ended.
struct Ending {
  std::optional<News> news;  ///< none if it died or was killed
  std::string text;
  std::string running;
  bool has_hung = false;
};

class Child {
 public:
  Child(const Work& work, const TuningOptions& options) {
    std::array<int, 2> ends{};
    checked(pipe2(ends.data(), O_CLOEXEC));
    std::fflush(nullptr);  // or both processes would write what is buffered
    const pid_t parent = getpid();
    id_ = fork();
    if (id_ == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (getppid() != parent) {
        _exit(0);
      }
      close(ends[0]);
      serve(ends[1], work, options);
    }
    pipe_ = ends[0];
    close(ends[1]);
    if (id_ < 0) {
      close(pipe_);
      checked(id_);
    }
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    close(pipe_);
    if (id_ > 0) {
      kill(id_, SIGKILL);
      reap();
    }
  }

  /// Only a candidate's turn has a time limit: compiling takes as long as it takes.
  Ending watch(int timeout_ms) {
    Ending ending;
    for (std::string unread;;) {
      pollfd wanted{.fd = pipe_, .events = POLLIN};
      const int ready = poll(&wanted, 1, ending.running.empty() ? -1 : timeout_ms);
      if (ready == 0) {
        ending.has_hung = true;
        return ending;
      }
      std::array<char, 4096> piece{};
      const ssize_t count = ready < 0 ? -1 : read(pipe_, piece.data(), piece.size());
      if (count == 0 || (count < 0 && errno != EINTR)) {
        const std::string cause = reap();
        ending.text = ending.news ? ending.text : cause;
        return ending;
      }
      unread.append(piece.data(), std::max<ssize_t>(count, 0));
      take_messages(unread, ending);
    }
  }

 private:
  static void take_messages(std::string& unread, Ending& ending) {
    for (std::size_t end = unread.find('\0'); end != std::string::npos; end = unread.find('\0')) {
      const auto news = static_cast<News>(unread.front());
      (news == News::running ? ending.running : ending.text) = unread.substr(1, end - 1);
      if (news != News::running) {
        ending.news = news;
      }
      unread.erase(0, end + 1);
    }
  }

  /// Waits for it, and says how it ended.
  std::string reap() {
    int status = 0;
    const pid_t id = std::exchange(id_, 0);
    while (waitpid(id, &status, 0) < 0 && errno == EINTR) {
    }
    return WIFSIGNALED(status) ? concat("its process died: ", strsignal(WTERMSIG(status)))
                               : concat("its process ended with status ", WEXITSTATUS(status));
  }

  pid_t id_ = 0;
  int pipe_ = -1;
};

[[noreturn]] void rethrow(const Ending& ending) {
  switch (ending.news.value_or(News::other_error)) {
    case News::fault:
      throw DeviceFault(ending.text);
    case News::input_error:
      throw InputError(ending.text);
    case News::device_error:
      throw DeviceError(ending.text);
    case News::compile_error:
      throw CompileError(ending.text);
    default:
      throw Error(concat("the tuning failed: ", ending.text));
  }
}

}  // namespace

TableEntry tune_isolated(const Work& work, const TuningOptions& options, f64 timeout_seconds) {
  constexpr f64 day = 86400;
  if (!(timeout_seconds >= 0.001 && timeout_seconds <= day)) {
    throw InputError("a candidate's time limit is from a millisecond to a day");
  }
  const auto timeout_ms = static_cast<int>(timeout_seconds * 1000);
  for (TuningOptions attempt = options;;) {
    const Ending ending = Child(work, attempt).watch(timeout_ms);
    if (ending.news == News::entry) {
      TableEntry entry = DispatchTable::from_json(ending.text).entries().front();
      adopt(entry);
      return entry;
    }
    const bool is_new =
        std::ranges::count(attempt.known_failures, ending.running, &Score::name) == 0;
    if (ending.running.empty() || !is_new || ending.news.value_or(News::fault) != News::fault) {
      rethrow(ending);
    }
    attempt.known_failures.push_back(
        {.name = ending.running,
         .standing = ending.has_hung ? Standing::hung : Standing::faulted,
         .reason = ending.has_hung ? concat("it ran for over ", timeout_ms, " ms") : ending.text});
  }
}

}  // namespace cubist
