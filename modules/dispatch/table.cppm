module;
#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

export module cubist.dispatch:table;

import cubist.dispatch.key;
import cubist.runtime;
import :judge;

export namespace cubist {

/// Such as "NVIDIA H200, sm_90a, 132 SMs".
std::string card_of(const Device& device);

/// A hash of the candidates' names, whatever their order.
std::string candidate_set_of(std::vector<std::string> names);

struct TableEntry {
  TableKey key;
  std::vector<Score> scores;  ///< the best first, by the criterion that it was tuned for

  /// Null if no candidate is ranked.
  [[nodiscard]] const Score* winner() const;

  friend bool operator==(const TableEntry&, const TableEntry&) = default;
};

/// A line for each candidate.
std::string describe(const TableEntry& entry);

enum class TableMatch : u8 { exact, size_class, nearest };

struct TablePick {
  std::string candidate;
  TableMatch match = TableMatch::exact;
  int distance = 0;  ///< between the size classes, in doublings of one size
};

struct PickOptions {
  /// Whether the caller can use it. If not, the entry's next best is offered, then other entries'.
  std::function<bool(const TablePick&)> applies;

  /// By default, the one that each entry was tuned for.
  std::optional<Criterion> criterion;
};

class DispatchTable {
 public:
  /// Of the JSON that this release reads and writes.
  static constexpr int version = 1;

  /// These throw an `InputError` for anything but a table of this version.
  static DispatchTable from_json(std::string_view text);
  static DispatchTable load(const std::string& path);

  [[nodiscard]] std::string to_json() const;

  /// Adds the entries to those of a file, or makes it. Any number of processes may do so at once.
  /// On an `InputError` the file is as it was; one with fields that would be lost is refused.
  void merge_into(const std::string& path) const;

  /// These replace the entries that have the same keys.
  void add(TableEntry entry);
  void add(const DispatchTable& other);

  [[nodiscard]] std::span<const TableEntry> entries() const { return entries_; }

  /// Null if this very problem has no entry.
  [[nodiscard]] const TableEntry* find(const TableKey& key) const;

  /// From the problem's own entry, else from those of its size class, the most alike first.
  [[nodiscard]] std::optional<TablePick> pick(const TableKey& key,
                                              const PickOptions& options = {}) const;

  /// The same, and then from other classes: first those that are as thin as the problem.
  [[nodiscard]] std::optional<TablePick> pick_nearest(const TableKey& key,
                                                      const PickOptions& options = {}) const;

  /// Whether a candidate was wrong, faulted or hung on any problem that shares winners with this
  /// one. It is then picked only for the very problems on which it was right.
  [[nodiscard]] bool has_failed(const TableKey& key, const std::string& candidate) const;

 private:
  std::vector<TableEntry> entries_;
};

namespace detail {

/// Refuses a file that `merge_into` would.
void check_mergeable(const std::string& path);

}  // namespace detail

}  // namespace cubist

namespace cubist {

/// Text that is no table of any version.
class DamagedTable : public InputError {
 public:
  using InputError::InputError;
};

}  // namespace cubist
