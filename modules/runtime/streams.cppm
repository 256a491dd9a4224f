// The simulator's streams. It does work at once, but remembers the bytes that each stream's work
// used until the host waits for that stream: on a GPU, nothing else would order two of them.
// All simulators share their memory, and so their streams.
module;
#include <span>
#include <string>

module cubist.runtime:streams;

import cubist.sim;
import :device;
import :executable;

namespace cubist::detail {

/// Bytes that a launch, a fill or a download uses in one way.
struct StreamAccess {
  std::string work;    ///< a program's name, "fill_bytes" or "download"
  std::string buffer;  ///< its name there, if it has one
  sim::Usage usage = sim::Usage::read;
  std::span<const sim::ByteRange> ranges;
};

OwnedStream create_simulated_stream();

/// Throws a `HazardError` if one of them conflicts with work that another stream may still be
/// doing.
void check_order(Stream stream, std::span<const StreamAccess> accesses, u64 seed);

/// Checks the order, and then counts them as pending.
void enqueue(Stream stream, std::span<const StreamAccess> accesses, u64 seed);

/// The host has waited for the stream.
void finish(Stream stream);

/// The memory is freed.
void forget_accesses(sim::ByteRange range);

}  // namespace cubist::detail
