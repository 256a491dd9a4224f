module;
#include <algorithm>
#include <cstddef>
#include <iterator>
#include <map>
#include <utility>
#include <vector>

module cubist.sim;

import cubist.ir;
import :coherence;

namespace cubist::sim {
namespace {

// Dropping the oldest values only rules out some stale loads, so these bound time and memory
// safely.
constexpr std::size_t most_versions = 8;
constexpr std::size_t most_witnesses = 64;

constexpr u32 widest_access = 8;

}  // namespace

void Handover::join(const Handover& other) {
  released.join(other.released);
  sc_fenced.join(other.sc_fenced);
}

History::History(u32 size, Version first) : size_(size) {
  versions_.push_back(std::move(first));
}

void History::add(Version version) {
  if (versions_.size() == most_versions) {
    versions_.erase(versions_.begin());
  }
  versions_.push_back(std::move(version));
}

void History::add_witness(std::size_t version, Epoch reader) {
  std::vector<Epoch>& witnesses = versions_[version].witnesses;
  const auto covers = [&](const Epoch& earlier) {
    return earlier.agent == reader.agent && (reader.lanes & ~earlier.lanes) == 0;
  };
  if (version == 0 || std::ranges::any_of(witnesses, covers)) {
    return;
  }
  witnesses.push_back(reader);
  if (witnesses.size() > most_witnesses) {
    versions_.erase(versions_.begin(), versions_.begin() + static_cast<std::ptrdiff_t>(version));
  }
}

History* Histories::find(u64 address, u32 size) {
  const auto found = by_address_.find(address);
  return found != by_address_.end() && found->second.size() == size ? &found->second : nullptr;
}

History& Histories::start(u64 address, u32 size, Version first) {
  erase(address / widest_access * widest_access, low_bits(size) << (address % widest_access));
  return by_address_.try_emplace(address, size, std::move(first)).first->second;
}

void Histories::erase(u64 start, u32 bytes) {
  for (auto at = by_address_.lower_bound(start);
       at != by_address_.end() && at->first < start + 2 * u64{widest_access};) {
    const bool overlaps = (low_bits(at->second.size()) << (at->first - start) & bytes) != 0;
    at = overlaps ? by_address_.erase(at) : std::next(at);
  }
}

}  // namespace cubist::sim
