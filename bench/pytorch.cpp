// The conversation with peers.py, which runs as a child process.
module;
#include <spawn.h>
#include <sys/socket.h>
#include <sys/types.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

module cubist.bench.harness;

namespace cubist::bench {
namespace {

using detail::concat;
using Json = nlohmann::json;

/// The script travels inside the program, so that it is found from any folder.
std::string script() {
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wc23-extensions"
  return {
#embed "peers.py"
  };
#pragma clang diagnostic pop
}

}  // namespace

class PyTorch::Child {
 public:
  explicit Child(std::string python) : python_(std::move(python)) {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
      throw InputError(concat("cannot talk to ", python_, ": ", std::strerror(errno)));
    }
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    std::string flag = "-c";
    std::string text = script();
    const std::array<char*, 4> arguments{python_.data(), flag.data(), text.data(), nullptr};
    const int failure =
        posix_spawnp(&process_, python_.c_str(), &actions, nullptr, arguments.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    socket_ = ends[0];
    if (failure != 0) {
      close(socket_);
      throw InputError(concat("cannot start ", python_, ": ", std::strerror(failure)));
    }
  }

  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  /// The script ends with its input.
  ~Child() {
    close(socket_);
    waitpid(process_, nullptr, 0);
  }

  [[nodiscard]] Json ask(const Json& request) const {
    const std::string line = request.dump() + '\n';
    std::string text;
    if (std::cmp_equal(send(socket_, line.data(), line.size(), MSG_NOSIGNAL), line.size())) {
      for (char letter = 0; read(socket_, &letter, 1) == 1 && letter != '\n';) {
        text += letter;
      }
    }
    Json reply = Json::parse(text, nullptr, false);
    if (!reply.is_object()) {
      throw InputError(concat(python_, " gave no answer; the peers need PyTorch with CUDA"));
    }
    return reply;
  }

 private:
  std::string python_;
  pid_t process_ = 0;
  int socket_ = -1;
};

std::vector<Timing> PyTorch::prepare(const Workload& workload, int sets, int calls,
                                     std::vector<std::string>& notes) const {
  Json row = workload.numbers;
  row.update(Json(workload.words));
  // A child that fails is dropped, so that the next row gets a new one.
  std::shared_ptr<Child> child = std::exchange(child_, nullptr);
  if (!child) {
    child = std::make_shared<Child>(python_);
  }
  const Json reply = child->ask({{"row", row}, {"sets", sets}, {"calls", calls}});
  child_ = std::move(child);

  for (const Json& note : reply.at("notes")) {
    notes.push_back(note.get<std::string>());
  }
  std::vector<Timing> peers;
  for (const Json& peer : reply.at("peers")) {
    peers.push_back({.name = peer.at("name").get<std::string>(),
                     .accuracy = {peer.at("error").get<f64>(), peer.at("worst").get<f64>()}});
  }
  return peers;
}

f64 PyTorch::time(const std::string& peer) const {
  return child_->ask({{"time", peer}}).at("us").get<f64>();
}

}  // namespace cubist::bench
