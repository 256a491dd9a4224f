module;
#include <algorithm>
#include <numeric>
#include <optional>
#include <span>
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist {
namespace {

using detail::AnyValue;

/// How a run of elements moves: in accesses of `bytes`, each made of registers of type `word`.
struct Vectors {
  int bytes;
  DType word;

  [[nodiscard]] int words() const { return bytes / size_of(word); }
};

Vectors widest_vectors(DType type, int count, int alignment) {
  const int size = size_of(type);
  const int bytes = std::gcd(std::gcd(alignment, 16), count * size);
  if (bytes <= size || type == DType::boolean) {
    return {.bytes = size, .word = type};
  }
  if (size >= 4) {
    return {.bytes = bytes, .word = type};
  }
  return {.bytes = bytes, .word = bytes == 2 ? DType::u16 : DType::u32};
}

const char* name_of(ir::Space space) {
  if (space == ir::Space::global) {
    return "global memory";
  }
  return space == ir::Space::shared ? "this block's shared memory" : "a peer's shared memory";
}

}  // namespace

Address Address::moved_to(const AnyValue& bits) const {
  Address moved{bits, access_, writable_};
  if (tile_place_) {
    // Its offset in the tile is no longer known, so the checks assume the most lenient one.
    detail::TilePlace& place = moved.tile_place_.emplace(*tile_place_);
    place.row = place.byte = AnyValue::integer(DType::i32, 0);
    place.end_row = AnyValue::integer(DType::i32, place.slab_rows);
  }
  return moved;
}

Address Address::in_tile(const detail::TilePlace& place) const {
  Address placed = untiled();
  placed.tile_place_ = place;
  return placed;
}

void Address::check_run(const Value<i32>& bytes, const char* user) const {
  if (tile_place_) {
    tile_place_->check_run(bytes, user);
  }
}

Address Address::plus_bytes(const Index& bytes) const {
  const CallSite site{bytes.here};
  if (!bytes.staged && bytes.host.is(0)) {
    return *this;
  }
  const AnyValue offset = bytes.as(bits_.type == DType::u64 ? DType::i64 : DType::i32);
  return moved_to(
      detail::compute(ir::Opcode::add, bits_.type, {bits_, detail::convert(offset, bits_.type)}));
}

Address Address::on_peer(const Value<i32>& rank, Here here) const {
  const CallSite site{here};
  const AnyValue& own = in(ir::Space::shared, "the address given to on_peer()");
  Address peer = moved_to(detail::compute(ir::Opcode::peer_address, DType::u32, {own, rank.any()}));
  peer.access_.space = ir::Space::cluster;
  return peer;
}

Value<u64> Address::bits() const {
  return Value<u64>{detail::convert(bits_, DType::u64)};
}

Address Address::ordered(const Ordering& ordering) const {
  return {
      bits_, {.space = access_.space, .order = ordering.order, .scope = ordering.scope}, writable_};
}

const AnyValue& Address::in(ir::Space space, const char* role) const {
  if (access_.space != space) {
    refuse(role, " must be in ", name_of(space), ", but is in ", name_of(access_.space));
  }
  return bits_;
}

void Address::check_writable() const {
  if (!writable_) {
    refuse("this writes through a pointer into an In tensor; declare the tensor Out or InOut");
  }
}

detail::Bundle Address::load_bundle(DType type, int count, int alignment) const {
  check_run(count * size_of(type), "this load");
  const Vectors vectors = widest_vectors(type, count, alignment);
  const std::vector<DType> word_types(vectors.words(), vectors.word);
  std::vector<AnyValue> words;
  for (int byte = 0; byte < count * size_of(type); byte += vectors.bytes) {
    const AnyValue address = plus_bytes(byte).bits_;
    const std::vector<AnyValue> loaded =
        detail::recorder().record(ir::Opcode::load, {&address, 1}, word_types, access_);
    words.insert(words.end(), loaded.begin(), loaded.end());
  }
  return detail::Bundle::line(detail::reinterpret(words, type));
}

void Address::store_bundle(const detail::Bundle& line, int alignment) const {
  check_writable();
  check_run(line.size() * size_of(line.type()), "this store");
  const Vectors vectors = widest_vectors(line.type(), line.size(), alignment);
  const std::vector<AnyValue> words = detail::reinterpret(line.values, vectors.word);
  int byte = 0;
  for (auto word = words.begin(); word != words.end(); word += vectors.words()) {
    std::vector<AnyValue> operands{plus_bytes(byte).bits_};
    operands.insert(operands.end(), word, word + vectors.words());
    detail::recorder().record(ir::Opcode::store, operands, {}, access_);
    byte += vectors.bytes;
  }
}

}  // namespace cubist
