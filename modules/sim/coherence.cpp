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
constexpr std::size_t most_witnesses = 64;

constexpr u32 widest_access = 8;

}  // namespace

void Handover::join(const Handover& other) {
  released.join(other.released);
  sc_fenced.join(other.sc_fenced);
}

void Message::add(std::size_t scope, u32 domain, const Handover& handover) {
  if (std::exchange(domains[scope], domain) != domain) {
    handovers[scope] = {};
  }
  handovers[scope].join(handover);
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
    versions_[i].bits = versions_[i].unseen_update->apply(previous.bits);
    for (std::size_t scope = 0; scope < scope_count; ++scope) {
      Message& message = versions_[i].message;
      if (message.handovers[scope].empty() ||
          message.domains[scope] == previous.message.domains[scope]) {
        message.add(scope, previous.message.domains[scope], previous.message.handovers[scope]);
      }
    }
  }
  if (versions_.size() > most_versions) {
    versions_.erase(versions_.begin());
  }
}

void History::add_witness(std::size_t version, Epoch reader) {
  versions_[version].unseen_update.reset();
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
