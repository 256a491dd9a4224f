// Ways to look at a kernel, none of which needs a GPU: what it takes of an SM, pictures of its
// layouts, and a trace of a simulated run.
module;
#include <span>
#include <string>
#include <string_view>
#include <vector>

export module cubist.inspect;

import cubist;

namespace cubist {

/// A part of an SVG file, whose top left corner is the origin.
struct Picture {
  int width = 0;
  int height = 0;
  std::string shapes;
};

}  // namespace cubist

export namespace cubist {

/// What one block takes of an SM.
struct BlockDemand {
  int threads = 0;
  int registers = 0;  ///< for each thread, at launch
  int shared_bytes = 0;
  int barriers = 0;  ///< hardware barriers; mbarriers are shared memory
};

enum class SmResource : u8 { threads, registers, shared_memory, barriers, block_slots };

/// The most that one SM holds at once.
struct Occupancy {
  int blocks = 0;
  int warps = 0;
  int most_warps = 0;                  ///< of any kernel
  std::vector<SmResource> limited_by;  ///< each that has no room for another block
};

/// Throws an `InputError` for a block of no threads, or a negative demand.
Occupancy occupancy_of(const BlockDemand& block, const Target& target);

struct SharedBufferUse {
  std::string name;
  int offset = 0;
  int bytes = 0;
};

/// What the tile level chose for a copy or a conversion, and why a faster way was not taken.
struct Remark {
  std::vector<SourceLine> lines;  ///< the line, then those that called its helper
  std::string text;
  int count = 1;  ///< of times that this line made this choice
};

struct KernelResources {
  std::string name;
  BlockDemand block;
  int cluster_size = 1;
  std::vector<int> register_budgets;  ///< that its roles change to, in ascending order
  int stack_bytes = 0;                ///< of local memory for each thread, with the spills
  int spill_store_bytes = 0;
  int spill_load_bytes = 0;
  std::vector<SharedBufferUse> shared_buffers;  ///< by offset
  Occupancy occupancy;
  std::vector<Remark> remarks;  ///< by line
};

struct Inspection {
  Target target;
  std::vector<KernelResources> kernels;
  std::vector<std::string> warnings;  ///< the compiler's, in plain words
};

/// Compiles with NVRTC for the program's target, or reads the cache. Throws a `CompileError`.
Inspection inspect(const Program& program);

/// The inspection as a person reads it.
std::string describe(const Inspection& inspection);

/// The CUDA C++ that the program's kernels become.
std::string cuda_source(const Program& program);

/// Pictures, one below the other, in one SVG file. Each shows the top left corner of what is too
/// large to read, and says so. What cannot be drawn throws an `InputError`.
class Drawing {
 public:
  /// Each element's offset.
  void add_layout(std::string_view title, const Layout& layout);
  void add_layout(std::string_view title, const SwizzledLayout& layout);

  /// The banks of shared memory that each access of 4, 8 or 16 bytes along a row falls in, and what
  /// it costs when neighbouring lanes go down a column.
  void add_banks(std::string_view title, const SwizzledLayout& layout, int element_bytes,
                 int access_bytes = 16);
  void add_banks(std::string_view title, const TileFormat& tile);

  /// The thread that holds each element of a register tile, and its number among that thread's.
  void add_fragment(std::string_view title, int rows, int columns, int warps = 4);

  /// For each kernel: its shared buffers, the banks of its TMA boxes, and its MMAs' fragments.
  void add_program(const Program& program);

  [[nodiscard]] std::string svg() const;

 private:
  void add(std::string_view title, const std::vector<std::string>& captions,
           const Picture& picture);

  std::vector<Picture> pictures_;
};

/// `Verdict::events` as JSON that Perfetto opens, with a microsecond for each step.
std::string to_trace_json(std::span<const Event> events);

}  // namespace cubist

namespace cubist {

std::vector<SharedBufferUse> shared_buffers_of(const Program& program, int kernel);

/// Any bytes as a JSON string, and as the text of an XML element. What is not UTF-8 is replaced.
std::string json_string(std::string_view text);
std::string xml_text(std::string_view text);

}  // namespace cubist
