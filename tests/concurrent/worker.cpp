module;
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <functional>
#include <optional>
#include <string>
#include <system_error>
#include <utility>

module concurrent.worker;

namespace concurrent {
namespace {

/// If the other end has gone, the next read says so.
void send_line(int socket, std::string line) {
  line += '\n';
  send(socket, line.data(), line.size(), MSG_NOSIGNAL);
}

/// The two sides take turns, so nothing follows the line.
std::optional<std::string> receive_line(int socket) {
  std::string line;
  std::array<char, 16384> bytes{};
  while (!line.ends_with('\n')) {
    const auto count = recv(socket, bytes.data(), bytes.size(), 0);
    if (count <= 0) {
      return std::nullopt;
    }
    line.append(bytes.data(), count);
  }
  line.pop_back();
  return line;
}

/// An exception must not unwind into the parent's frames, of which the child has copies.
[[noreturn]] void serve(int socket, const Worker::Handler& handler, unsigned seconds) noexcept {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  while (const std::optional<std::string> request = receive_line(socket)) {
    alarm(seconds);
    const std::string answer = handler(*request);
    alarm(0);
    send_line(socket, answer);
  }
  _exit(0);
}

}  // namespace

Worker::Worker(Handler handler, unsigned patience_seconds)
    : handler_(std::move(handler)), patience_seconds_(patience_seconds) {}

void Worker::start() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot connect to a worker");
  }
  const int child = fork();
  if (child < 0) {
    throw std::system_error(errno, std::generic_category(), "cannot start a worker");
  }
  if (child == 0) {
    close(ends[0]);
    serve(ends[1], handler_, patience_seconds_);
  }
  close(ends[1]);
  child_ = child;
  socket_ = ends[0];
}

void Worker::ask(const std::string& request) {
  if (child_ == 0) {
    start();
  }
  send_line(socket_, request);
}

std::optional<std::string> Worker::answer() {
  return receive_line(socket_);
}

std::string Worker::stop() {
  if (child_ == 0) {
    return "";
  }
  int status = 0;
  kill(child_, SIGKILL);
  waitpid(std::exchange(child_, 0), &status, 0);
  close(std::exchange(socket_, -1));
  if (WIFSIGNALED(status)) {
    return "signal " + std::to_string(WTERMSIG(status)) + " (" + strsignal(WTERMSIG(status)) + ")";
  }
  return "status " + std::to_string(WEXITSTATUS(status));
}

}  // namespace concurrent
