// A child process that answers requests, so that a crash, a hang or a lost CUDA context costs one.
module;
#include <functional>
#include <optional>
#include <string>

export module concurrent.worker;

export namespace concurrent {

class Worker {
 public:
  /// A request and its answer are each one line. The handler runs in the child, which starts at the
  /// first request, and again after it has ended. The parent must have no other thread.
  using Handler = std::function<std::string(const std::string&)>;

  /// The child is ended if one request takes longer than `patience_seconds`.
  Worker(Handler handler, unsigned patience_seconds);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() { stop(); }

  void ask(const std::string& request);

  /// It can be polled for the answer.
  [[nodiscard]] int descriptor() const { return socket_; }

  /// Waits for the answer. There is none if the child ended first.
  std::optional<std::string> answer();

  /// Ends the child, and says how it went: "signal 14 (Alarm clock)".
  std::string stop();

 private:
  void start();

  Handler handler_;
  unsigned patience_seconds_;
  int child_ = 0;
  int socket_ = -1;
};

}  // namespace concurrent
