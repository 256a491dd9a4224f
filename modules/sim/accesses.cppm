// What every access to memory goes through: bounds, taints, order and counts.
module;
#include <array>
#include <optional>
#include <span>

module cubist.sim:accesses;

import cubist.ir;
import :arrays;
import :machine;

namespace cubist::sim {

using Places = std::array<Place, warp_size>;

struct Extent {
  u64 bytes = 0;
  u64 alignment = 1;
  bool writes = false;
  Operand operand = Operand::first;
};

/// Reports an address that is misaligned, out of bounds, or in a block that is not there.
Place locate(const Step& step, int lane, ir::Space space, u64 address, Extent extent);

/// Where operand 0 leads in each lane. The access is counted.
Places locate_lanes(const Step& step, LaneMask lanes, ir::Space space, u32 size, bool writes);

u64 read_bits(const Place& place, u32 size);
void write_bits(const Step& step, int lane, const Place& place, u32 size, u64 bits, Taint taint);

/// The taint that a lane reads, with an origin for bytes that nothing wrote.
Taint read_traced(const Step& step, int lane, const Place& place, u32 size);

/// The taint of bytes within one granule.
Taint read_taint(const Place& place, u32 size);

/// Reports unwritten data that reaches an argument. False if the bytes are to be left alone.
bool write_taint(Machine& machine, const OpEvent& writer, const Place& place, u32 size,
                 Taint taint);

/// Checks each lane's access of `size` bytes against earlier ones, and remembers it. Lanes that
/// share a place count as one writer.
void check_lanes(const Step& step, const OpEvent& event, AccessKind kind, const Places& places,
                 u32 size);

/// Checks accesses to whole granules of the block's shared memory, the i-th at `rows[i]`.
void check_rows(const Step& step, std::span<const AccessRecord> records, const Places& rows);

/// Checks the accesses that one asynchronous operation makes to one memory.
class AsyncAccess {
 public:
  /// `block` is null for global memory.
  AsyncAccess(const Step& step, const OpEvent& event, AccessKind kind, Block* block,
              std::span<const ClockView> clock_views);

  void check(Buffer* buffer, u64 address, u64 bytes);

 private:
  const Step* step_;
  Block* block_;
  AccessRecord record_;
  RaceChecker checker_;
  bool has_begun_ = false;
};

/// Notes a use of shared memory that the block must outlast.
void note_outstanding_access(const Place& place, const OpEvent& event,
                             std::optional<Epoch> phase = {});

/// Reports a block that has ended before all uses of its shared memory are known to be over.
void check_outstanding_accesses(Machine& machine, Block& block);

void count_shared(const Step& step, LaneMask lanes, const Places& places, u32 size);
void count_global(const Step& step, LaneMask lanes, const Places& places, u32 size);
void count_bulk(const Step& step, std::span<const Piece> pieces, int destinations);

}  // namespace cubist::sim
