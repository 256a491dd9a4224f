// Modification orders and release sequences.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <iterator>
#include <map>
#include <optional>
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
constexpr std::size_t most_accesses = 64;

constexpr u32 widest_access = 8;

}  // namespace

void ReleaseClocks::join(const ReleaseClocks& other) {
  released.join(other.released);
  sc_fenced.join(other.sc_fenced);
}

void ReleaseSequence::add(std::size_t scope, u32 domain, const ReleaseClocks& clocks) {
  if (std::exchange(domains[scope], domain) != domain) {
    by_scope[scope] = {};
  }
  by_scope[scope].join(clocks);
}

u64 Update::apply(u64 old) const {
  using enum ir::Opcode;
  constexpr std::array opcodes{add, min, max, bit_and, bit_or, bit_xor};
  if (op >= AtomicOp::exchange) {
    return operand;
  }
  // A flushing f32 add takes subnormal operands and results as zeros of their sign.
  const auto flushed = [&](u64 bits) {
    constexpr u64 exponent = 0x7F800000;
    constexpr u64 sign = 0x80000000;
    return flushes && type == DType::f32 && (bits & exponent) == 0 ? bits & sign : bits;
  };
  return flushed(
      ir::evaluate({.opcode = opcodes.at(ir::index(op)), .operand = type, .result = type},
                   flushed(old), flushed(operand)));
}

History::History(u32 size, Version first) : size_(size) {
  versions_.push_back(std::move(first));
}

void History::add(std::size_t after, Version version) {
  versions_.insert(versions_.begin() + static_cast<std::ptrdiff_t>(after) + 1, std::move(version));
  for (std::size_t i = after + 2; i < versions_.size(); ++i) {
    const Version& previous = versions_[i - 1];
    versions_[i].bits = versions_[i].unobserved_update->apply(previous.bits);
    for (std::size_t scope = 0; scope < scope_count; ++scope) {
      ReleaseSequence& sequence = versions_[i].sequence;
      if (sequence.by_scope[scope].empty() ||
          sequence.domains[scope] == previous.sequence.domains[scope]) {
        sequence.add(scope, previous.sequence.domains[scope], previous.sequence.by_scope[scope]);
      }
    }
  }
  if (versions_.size() > most_versions) {
    versions_.erase(versions_.begin());
  }
}

void History::add_access(std::size_t version, Epoch reader) {
  versions_[version].unobserved_update.reset();
  std::vector<Epoch>& accesses = versions_[version].accesses;
  const auto covers = [&](const Epoch& earlier) {
    return earlier.agent == reader.agent && (reader.lanes & ~earlier.lanes) == 0;
  };
  if (version == 0 || std::ranges::any_of(accesses, covers)) {
    return;
  }
  accesses.push_back(reader);
  if (accesses.size() > most_accesses) {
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
