module;
#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>

module cubist.runtime;

import cubist.sim;
import :allocations;
import :streams;

namespace cubist::detail {
namespace {

using sim::ByteRange;
using sim::Usage;

/// A stream's handle is its number above this, where no real handle lies. None is used twice.
constexpr u64 handle_base = u64{1} << 62;

/// Stands for all streams that were destroyed with work pending, which nothing can wait for.
constexpr u64 destroyed_streams = handle_base;

constexpr std::array usages{Usage::read, Usage::write, Usage::atomic_read, Usage::atomic_write};

/// Disjoint ranges of addresses, each with the first work that used it.
class UsedBytes {
 public:
  struct Use {
    u64 end = 0;
    std::shared_ptr<const std::string> user;
  };

  [[nodiscard]] const std::string* find_user(ByteRange range) const {
    const auto found = first_ending_after(range.first);
    return found != uses_.end() && found->first < range.end ? found->second.user.get() : nullptr;
  }

  void add(ByteRange range, const std::shared_ptr<const std::string>& user) {
    for (auto next = first_ending_after(range.first); range.first < range.end; ++next) {
      const u64 gap_end = next == uses_.end() ? range.end : std::min(range.end, next->first);
      if (range.first < gap_end) {
        fill_gap({range.first, gap_end}, user);
      }
      if (next == uses_.end()) {
        return;
      }
      range.first = next->second.end;
    }
  }

  void add_all(const UsedBytes& other) {
    for (const auto& [first, use] : other.uses_) {
      add({first, use.end}, use.user);
    }
  }

  void remove(ByteRange range) {
    for (auto next = first_ending_after(range.first);
         next != uses_.end() && next->first < range.end;) {
      const auto [first, use] = *next;
      next = uses_.erase(next);
      if (first < range.first) {
        uses_.emplace(first, Use{range.first, use.user});
      }
      if (use.end > range.end) {
        uses_.emplace(range.end, use);
      }
    }
  }

 private:
  [[nodiscard]] std::map<u64, Use>::const_iterator first_ending_after(u64 address) const {
    const auto after = uses_.upper_bound(address);
    return after != uses_.begin() && std::prev(after)->second.end > address ? std::prev(after)
                                                                            : after;
  }

  void fill_gap(ByteRange gap, const std::shared_ptr<const std::string>& user) {
    const auto after = uses_.lower_bound(gap.first);
    if (after != uses_.begin()) {
      if (Use& before = std::prev(after)->second;
          before.end == gap.first && *before.user == *user) {
        before.end = gap.end;
        return;
      }
    }
    uses_.emplace_hint(after, gap.first, Use{gap.end, user});
  }

  std::map<u64, Use> uses_;
};

using PendingWork = std::array<UsedBytes, usages.size()>;

struct Streams {
  std::mutex mutex;
  std::map<u64, PendingWork> pending;  ///< by handle
};

/// It is never destroyed, since a user's static tensors and streams may outlive it.
Streams& streams() {
  static auto& all = *new Streams;
  return all;
}

bool writes(Usage usage) {
  return usage == Usage::write || usage == Usage::atomic_write;
}

bool conflict(Usage a, Usage b) {
  return (writes(a) || writes(b)) && (a < Usage::atomic_read || b < Usage::atomic_read);
}

std::string name_of_stream(u64 handle) {
  if (handle == 0) {
    return "the default stream";
  }
  if (handle == destroyed_streams) {
    return "a stream that was destroyed";
  }
  return handle > handle_base ? concat("stream ", handle - handle_base) : "the caller's stream";
}

/// "softmax reads 'x'"
std::string describe(const StreamAccess& access) {
  return concat(access.work, writes(access.usage) ? " writes " : " reads ",
                access.buffer.empty() ? "a tensor" : concat("'", access.buffer, "'"));
}

[[noreturn]] void report_race(const StreamAccess& access, u64 handle, const std::string& earlier,
                              u64 earlier_handle, u64 seed) {
  Report report{.hazard = Hazard::data_race,
                .kernel = access.work,
                .buffer = access.buffer,
                .remedy =
                    "put both on one stream, or call device.synchronize with the earlier "
                    "stream between them",
                .seed = seed};
  report.message = concat(
      name_of(report.hazard), " between streams: both use the same bytes, and nothing orders them",
      "\n  here:    ", describe(access), " on ", name_of_stream(handle), "\n  earlier: ", earlier,
      " on ", name_of_stream(earlier_handle), "\n  remedy:  ", report.remedy);
  throw HazardError({.outcome = Outcome::hazard, .report = std::move(report)});
}

void check_access(const StreamAccess& access, u64 handle, u64 seed) {
  for (const auto& [other, work] : streams().pending) {
    for (const Usage usage : usages) {
      if (other == handle || !conflict(usage, access.usage)) {
        continue;
      }
      for (const ByteRange range : access.ranges) {
        if (const std::string* user = work.at(static_cast<std::size_t>(usage)).find_user(range)) {
          report_race(access, handle, *user, other, seed);
        }
      }
    }
  }
}

/// Destroying a stream does not wait for its work.
void destroy(Stream stream) {
  const std::scoped_lock lock(streams().mutex);
  if (const auto left = streams().pending.extract(address_of(stream))) {
    for (std::size_t usage = 0; usage < usages.size(); ++usage) {
      streams().pending[destroyed_streams].at(usage).add_all(left.mapped().at(usage));
    }
  }
}

}  // namespace

OwnedStream create_simulated_stream() {
  static std::atomic<u64> count = 0;
  return OwnedStream({reinterpret_cast<Stream>(handle_base + ++count), destroy});
}

void check_order(Stream stream, std::span<const StreamAccess> accesses, u64 seed) {
  const std::scoped_lock lock(streams().mutex);
  for (const StreamAccess& access : accesses) {
    check_access(access, address_of(stream), seed);
  }
}

void enqueue(Stream stream, std::span<const StreamAccess> accesses, u64 seed) {
  const std::scoped_lock lock(streams().mutex);
  for (const StreamAccess& access : accesses) {
    check_access(access, address_of(stream), seed);
  }
  PendingWork& work = streams().pending[address_of(stream)];
  for (const StreamAccess& access : accesses) {
    const auto user = std::make_shared<const std::string>(describe(access));
    for (const ByteRange range : access.ranges) {
      work.at(static_cast<std::size_t>(access.usage)).add(range, user);
    }
  }
}

void finish(Stream stream) {
  const std::scoped_lock lock(streams().mutex);
  streams().pending.erase(address_of(stream));
}

void forget_accesses(ByteRange range) {
  const std::scoped_lock lock(streams().mutex);
  for (auto& [handle, work] : streams().pending) {
    for (UsedBytes& used : work) {
      used.remove(range);
    }
  }
}

}  // namespace cubist::detail
