// Which entry of a table answers for a problem.
module;
#include <algorithm>
#include <array>
#include <cmath>
#include <compare>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

module cubist.dispatch;

import cubist.files;

namespace cubist {
namespace {

using detail::concat;

bool share_winners(const TableKey& a, const TableKey& b) {
  return std::tie(a.kernel, a.variant, a.candidate_set, a.card) ==
         std::tie(b.kernel, b.variant, b.candidate_set, b.card);
}

/// Entries are kept in this order, so that a file does not depend on that of its tuning.
bool precedes(const TableKey& a, const TableKey& b) {
  const auto all_of = [](const TableKey& key) {
    return std::tie(key.card, key.kernel, key.candidate_set, key.variant, key.shape, key.layout,
                    key.size_class);
  };
  return all_of(a) < all_of(b);
}

/// The logarithms of a matmul's M, N and K; and of the like for other kinds.
std::array<int, 3> sides_of(SizeClass size_class) {
  const auto field = [&](int shift) { return static_cast<int>(size_class.key() >> shift & 0xFF); };
  return {field(8), field(16) - field(8), field(0)};
}

/// How unlike the problem an entry's is. The order of the members is that of their weight.
struct Remoteness {
  TableMatch match = TableMatch::exact;
  int vector_sides = 0;  ///< of M and N, those that are 1 in only one of the two
  int thinness = 0;      ///< doublings of M and N below a tile's size, where kernels differ most
  int distance = 0;
  f64 shape_distance = 0;

  Remoteness(const TableKey& problem, const TableKey& known) {
    constexpr int tile = 6;
    if (problem != known) {
      match = problem.size_class == known.size_class ? TableMatch::size_class : TableMatch::nearest;
    }
    const std::array ours = sides_of(problem.size_class);
    const std::array theirs = sides_of(known.size_class);
    for (std::size_t side = 0; side < ours.size(); ++side) {
      distance += std::abs(ours[side] - theirs[side]);
      if (side < 2) {
        vector_sides += (ours[side] == 0) != (theirs[side] == 0) ? 1 : 0;
        thinness += std::abs(std::min(ours[side], tile) - std::min(theirs[side], tile));
      }
    }
    const auto lg = [](i64 size) { return std::log2(static_cast<f64>(std::max<i64>(size, 1))); };
    for (std::size_t i = 0; i < std::min(problem.shape.size(), known.shape.size()); ++i) {
      shape_distance += std::abs(lg(problem.shape[i]) - lg(known.shape[i]));
    }
  }

  friend std::partial_ordering operator<=>(const Remoteness&, const Remoteness&) = default;
};

std::set<std::string> failures_among(std::span<const TableEntry> entries, const TableKey& key) {
  std::set<std::string> names;
  for (const TableEntry& entry : entries) {
    if (share_winners(entry.key, key)) {
      for (const Score& score : entry.scores) {
        if (score.standing > Standing::refused) {
          names.insert(score.name);
        }
      }
    }
  }
  return names;
}

std::optional<TablePick> pick_within(TableMatch farthest, std::span<const TableEntry> entries,
                                     const TableKey& key, const PickOptions& options) {
  std::vector<std::pair<Remoteness, const TableEntry*>> near;
  for (const TableEntry& entry : entries) {
    if (share_winners(entry.key, key)) {
      near.emplace_back(Remoteness(key, entry.key), &entry);
    }
  }
  std::ranges::stable_sort(near, [](const auto& a, const auto& b) {
    // A tie goes to the larger class.
    return std::tie(a.first, b.second->key.size_class) <
           std::tie(b.first, a.second->key.size_class);
  });

  const std::set<std::string> failures = failures_among(entries, key);
  for (const auto& [remoteness, entry] : near) {
    if (remoteness.match > farthest) {
      break;
    }
    std::vector<Score> scores = entry->scores;
    if (options.criterion) {
      rank_by(*options.criterion, scores);
    }
    for (const Score& score : scores) {
      TablePick pick{score.name, remoteness.match, remoteness.distance};
      const bool is_trusted = pick.match == TableMatch::exact || !failures.contains(score.name);
      if (score.standing == Standing::ranked && is_trusted &&
          (!options.applies || options.applies(pick))) {
        return pick;
      }
    }
  }
  return std::nullopt;
}

f64 cost_by(Criterion criterion, const Score& score) {
  constexpr f64 weight_of_error = 100;
  if (criterion == Criterion::most_accurate) {
    return score.error;
  }
  return criterion == Criterion::balanced ? score.us * (1 + weight_of_error * score.error)
                                          : score.us;
}

}  // namespace

std::string_view name_of(Standing standing) {
  constexpr std::array names{"ranked", "refused", "wrong", "faulted", "hung"};
  return names.at(static_cast<std::size_t>(standing));
}

void rank_by(Criterion criterion, std::vector<Score>& scores) {
  std::ranges::stable_sort(scores, {}, [&](const Score& score) {
    const f64 tie_break = criterion == Criterion::most_accurate ? score.us : 0;
    return std::tuple{score.standing, cost_by(criterion, score), tie_break};
  });
}

std::string fingerprint(std::string_view text) {
  std::array<char, 17> digits{};
  std::snprintf(digits.data(), digits.size(), "%016llx",
                static_cast<unsigned long long>(detail::checksum(text)));
  return digits.data();
}

std::string card_of(const Device& device) {
  const Target& target = device.target();
  return concat(device.name(), ", ", name_of(target), ", ", target.sm_count, " SMs");
}

std::string candidate_set_of(std::vector<std::string> names) {
  std::ranges::sort(names);
  return fingerprint(detail::join(names, "\n"));
}

const Score* TableEntry::winner() const {
  const auto first = std::ranges::find(scores, Standing::ranked, &Score::standing);
  return first == scores.end() ? nullptr : &*first;
}

std::string describe(const TableEntry& entry) {
  std::size_t width = 0;
  for (const Score& score : entry.scores) {
    width = std::max(width, score.name.size());
  }
  std::string text;
  for (const Score& score : entry.scores) {
    text += concat(score.name, std::string(width - score.name.size(), ' '));
    if (score.standing == Standing::ranked) {
      std::array<char, 64> figures{};
      std::snprintf(figures.data(), figures.size(), "  %12.2f us  error %.1e\n", score.us,
                    score.error);
      text += figures.data();
    } else {
      const std::string first_line = score.reason.substr(0, score.reason.find('\n'));
      text += concat("  ", name_of(score.standing), ": ", first_line, "\n");
    }
  }
  return text;
}

void DispatchTable::add(TableEntry entry) {
  const auto place = std::ranges::lower_bound(entries_, entry.key, precedes, &TableEntry::key);
  if (place != entries_.end() && place->key == entry.key) {
    *place = std::move(entry);
  } else {
    entries_.insert(place, std::move(entry));
  }
}

void DispatchTable::add(const DispatchTable& other) {
  for (const TableEntry& entry : other.entries_) {
    add(entry);
  }
}

const TableEntry* DispatchTable::find(const TableKey& key) const {
  const auto same = std::ranges::lower_bound(entries_, key, precedes, &TableEntry::key);
  return same == entries_.end() || same->key != key ? nullptr : &*same;
}

std::optional<TablePick> DispatchTable::pick(const TableKey& key,
                                             const PickOptions& options) const {
  return pick_within(TableMatch::size_class, entries_, key, options);
}

std::optional<TablePick> DispatchTable::pick_nearest(const TableKey& key,
                                                     const PickOptions& options) const {
  return pick_within(TableMatch::nearest, entries_, key, options);
}

bool DispatchTable::has_failed(const TableKey& key, const std::string& candidate) const {
  return failures_among(entries_, key).contains(candidate);
}

}  // namespace cubist
