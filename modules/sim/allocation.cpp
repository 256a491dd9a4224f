// The simulator's device memory, with a fill pattern by which unwritten bytes are found.
module;
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstring>
#include <memory>
#include <new>
#include <span>
#include <utility>
#include <vector>

module cubist.sim;

import cubist.base;
import :memory;

namespace cubist::sim {
namespace {

constexpr u64 chunk_bytes = u64{1} << 16;

/// Smaller blocks come from the heap, since a process may have only so many mappings.
constexpr u64 least_mapped_bytes = u64{1} << 20;

/// A large allocation gets its pattern from private mappings of one file of this size.
constexpr u64 pattern_file_bytes = u64{4} << 20;
constexpr u64 most_patterned_bytes = u64{16} << 30;

/// No value that a program is likely to write: the words differ, and none is a usual NaN.
constexpr auto fresh_pattern = std::bit_cast<std::array<std::byte, granule>>(
    std::array<u16, granule / 2>{0x7FF5, 0xFFF9, 0x7FF3, 0xFFFB, 0xFFF6, 0x7FFA, 0xFFF2, 0x7FF4});

void write_pattern(void* memory, u64 first, u64 end,
                   const std::array<std::byte, granule>& pattern) {
  auto* const bytes = static_cast<std::byte*>(memory);
  while (first < end) {
    const u64 size = std::min(granule - first % granule, end - first);
    std::memcpy(bytes + first, &pattern[first % granule], size);
    first += size;
  }
}

/// Negative if the system refuses it.
int open_pattern_file() {
  const int file = memfd_create("cubist-unwritten", MFD_CLOEXEC);
  std::vector<std::byte> bytes(pattern_file_bytes);
  write_pattern(bytes.data(), 0, bytes.size(), fresh_pattern);
  if (file >= 0 && std::cmp_not_equal(::write(file, bytes.data(), bytes.size()), bytes.size())) {
    close(file);
    return -1;
  }
  return file;
}

/// Aligned to 256 bytes.
std::shared_ptr<void> zeroed_memory(u64 bytes) {
  if (bytes < least_mapped_bytes) {
    constexpr std::align_val_t alignment{256};
    return {std::memset(::operator new(bytes, alignment), 0, bytes),
            [](void* held) { ::operator delete(held, alignment); }};
  }
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) {
    throw std::bad_alloc();
  }
  return {memory, [bytes](void* held) { munmap(held, bytes); }};
}

bool map_pattern(void* memory, u64 bytes) {
  static const int file = open_pattern_file();
  for (u64 offset = 0; offset < bytes; offset += pattern_file_bytes) {
    if (mmap(static_cast<std::byte*>(memory) + offset, std::min(pattern_file_bytes, bytes - offset),
             PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file,
             0) == MAP_FAILED) {
      return false;
    }
  }
  return true;
}

u16 peek(u16& word) {
  return std::atomic_ref(word).load(std::memory_order_relaxed);
}

}  // namespace

Allocation::Allocation(u64 bytes) : bytes_(bytes), data_(zeroed_memory(bytes)) {
  const u64 granules = (bytes + granule - 1) / granule;
  const u64 chunks = (bytes + chunk_bytes - 1) / chunk_bytes;
  records_ = zeroed_memory((granules + chunks) * sizeof(u16));
  marks_ = {static_cast<u16*>(records_.get()), granules};
  full_ = {marks_.data() + granules, chunks};

  // Where the pattern would take too many mappings, zeros stand in for it.
  if (bytes < least_mapped_bytes) {
    pattern_ = fresh_pattern;
    write_pattern(data(), 0, bytes, pattern_);
  } else if (bytes <= most_patterned_bytes) {
    if (map_pattern(data(), bytes)) {
      pattern_ = fresh_pattern;
    } else {
      data_.reset();
      data_ = zeroed_memory(bytes);
    }
  }
}

u32 Allocation::unmarked_in(u64 index) const {
  if (peek(full_[index * granule / chunk_bytes]) != 0) {
    return 0;
  }
  const auto present = static_cast<u32>(std::min<u64>(granule, bytes_ - index * granule));
  return ~u32{peek(marks_[index])} & low_bits(present);
}

bool Allocation::host_wrote(u64 index) const {
  const std::byte* const bytes = static_cast<const std::byte*>(data()) + index * granule;
  for (u32 rest = unmarked_in(index); rest != 0; rest &= rest - 1) {
    if (const int byte = std::countr_zero(rest); bytes[byte] != pattern_[byte]) {
      return true;
    }
  }
  return false;
}

u32 Allocation::unwritten_in(u64 index) const {
  const u32 unmarked = unmarked_in(index);
  // The host's few bytes in a short last granule may match the pattern by chance.
  const bool is_short = index > 0 && (index + 1) * granule > bytes_;
  return unmarked == 0 || host_wrote(index) || (is_short && host_wrote(index - 1)) ? 0 : unmarked;
}

u32 Allocation::unwritten(u64 address, u32 size) const {
  const u64 offset = address - std::bit_cast<u64>(data());
  const u32 shift = offset % granule;
  u32 bits = unwritten_in(offset / granule);
  if (shift + size > granule) {
    bits |= unwritten_in(offset / granule + 1) << granule;
  }
  return bits >> shift & low_bits(size);
}

void Allocation::set_marks(u64 first, u64 end, bool written) {
  while (first < end) {
    const auto size = static_cast<u32>(std::min(granule - first % granule, end - first));
    const auto bits = static_cast<u16>(low_bits(size) << first % granule);
    const std::atomic_ref marks(marks_[first / granule]);
    if (written) {
      marks.fetch_or(bits, std::memory_order_relaxed);
    } else {
      marks.fetch_and(static_cast<u16>(~bits), std::memory_order_relaxed);
    }
    first += size;
  }
}

void Allocation::mark_written(u64 address, u64 bytes) {
  u64 first = address - std::bit_cast<u64>(data());
  for (const u64 end = first + bytes; first < end;) {
    const u64 chunk = first / chunk_bytes;
    const u64 chunk_end = std::min((chunk + 1) * chunk_bytes, bytes_);
    if (first % chunk_bytes == 0 && end >= chunk_end) {
      std::atomic_ref(full_[chunk]).store(1, std::memory_order_relaxed);
    } else if (peek(full_[chunk]) == 0) {
      set_marks(first, std::min(end, chunk_end), true);
    }
    first = chunk_end;
  }
}

void Allocation::discard(u64 address, u64 bytes) {
  const u64 first = address - std::bit_cast<u64>(data());
  const u64 end = first + bytes;
  for (u64 chunk = first / chunk_bytes; chunk * chunk_bytes < end; ++chunk) {
    if (peek(full_[chunk]) != 0) {
      set_marks(chunk * chunk_bytes, std::min((chunk + 1) * chunk_bytes, bytes_), true);
      std::atomic_ref(full_[chunk]).store(0, std::memory_order_relaxed);
    }
  }
  write_pattern(data(), first, end, pattern_);
  set_marks(first, end, false);
}

void ByteRanges::add(ByteRange range) {
  if (!ranges_.empty() && range.first >= ranges_.back().first &&
      range.first <= ranges_.back().end) {
    ranges_.back().end = std::max(ranges_.back().end, range.end);
    return;
  }
  ranges_.push_back(range);
  if (ranges_.size() >= 2 * merged_count_ + 256) {
    merged_count_ = merged().size();
  }
}

std::span<const ByteRange> ByteRanges::merged() {
  std::ranges::sort(ranges_, {}, &ByteRange::first);
  std::size_t count = 0;
  for (const ByteRange range : ranges_) {
    if (count > 0 && range.first <= ranges_[count - 1].end) {
      ranges_[count - 1].end = std::max(ranges_[count - 1].end, range.end);
    } else {
      ranges_[count++] = range;
    }
  }
  ranges_.resize(count);
  return ranges_;
}

}  // namespace cubist::sim
