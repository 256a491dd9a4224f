// The results of compiling and linking, kept between runs. An entry's name is a hash of all that
// went into it, and none changes once it has its name, so any number of processes may share them.
module;
#include <functional>
#include <string>
#include <string_view>

module cubist.builder:cache;

import cubist.process;

namespace cubist::builder {

class Cache {
 public:
  Cache();

  [[nodiscard]] const detail::Scratch& scratch() const { return scratch_; }

  /// The path of a file with these contents.
  [[nodiscard]] std::string text(std::string_view contents, std::string_view extension) const;

  /// Fills `folder`. It may also write `depfile`, a Make rule with the files that it read.
  using Make = std::function<void(const std::string& folder, const std::string& depfile)>;

  /// Only writes `depfile`, and says whether it could.
  using Scan = std::function<bool(const std::string& depfile)>;

  /// The folder that `make` fills. It runs unless an earlier result has the same key, and was made
  /// from the same files, with the same contents, as `scan` finds now.
  [[nodiscard]] std::string result(const std::string& key, const Make& make,
                                   const Scan& scan = nullptr) const;

 private:
  [[nodiscard]] std::string path_for(std::string_view key, std::string_view extension) const;
  void trim() const;

  std::string folder_;
  detail::Scratch scratch_;
};

}  // namespace cubist::builder
