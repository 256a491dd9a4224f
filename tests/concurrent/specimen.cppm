// A generated program, the simulator's judgement of it, and its runs on a device.
module;
#include <functional>
#include <set>
#include <string>
#include <vector>

export module concurrent:specimen;

import cubist.thread;

export namespace concurrent {

using namespace cubist;

/// A word for each thread of a group.
using Words = std::vector<u32>;

/// The blocks of a group work together. Groups share nothing, and all give the same result, so the
/// simulator runs one where a GPU runs many.
struct Group {
  int threads = 0;  ///< in each block
  int blocks = 1;
  bool is_cluster = false;

  [[nodiscard]] int size() const { return threads * blocks; }
};

struct Specimen {
  Group group;
  int groups_on_gpu = 1;
  Words input;

  /// Takes the input, an output with a row for each group, and an i32 that must be 0.
  Program program;

  std::set<std::string> features;
  std::set<std::string> weakenings;

  /// What each step does to the threads' words if all its synchronisation holds, in plain C++.
  std::vector<std::function<void(Words&)>> steps;

  [[nodiscard]] Words computed_on_host() const;
};

Specimen generate(u64 seed);

enum class Standing : u8 {
  reported,      ///< on some schedule, the verdict was not "clean"
  undetermined,  ///< clean, but the schedules gave different bits
  counts,
};

struct Judgement {
  Standing standing = Standing::counts;
  Words bits;
  std::string verdict;
};

Judgement judge(const Specimen& specimen, int schedules = 3);

/// Runs specimens on a device, and compares every group of every run.
class Rig {
 public:
  Rig(Device device, int runs);

  /// How many runs of `executable` differ from `bits`.
  [[nodiscard]] int differing_runs(const Specimen& specimen, const Executable& executable,
                                   const Words& bits) const;

 private:
  Device device_;
  int runs_;
  Tensor outputs_;
};

}  // namespace concurrent
