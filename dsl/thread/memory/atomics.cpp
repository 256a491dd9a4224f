module;
#include <algorithm>
#include <initializer_list>
#include <iterator>
#include <numeric>
#include <span>
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist {
namespace {

void record_proxy_fence(ir::Space space, Here here) {
  const CallSite site{here};
  if (detail::Expansion::current().program.target.has(Feature::tma)) {
    detail::record(ir::Opcode::proxy_fence, {}, ir::MemoryAccess{.space = space});
  }
}

}  // namespace

detail::AnyValue detail::atomic(AtomicOp op, const Address& target,
                                std::initializer_list<AnyValue> operands, const Ordering& ordering,
                                Here here) {
  const CallSite site{here};
  target.check_writable();
  std::vector<AnyValue> all{target.any()};
  all.insert(all.end(), operands);
  return compute(ir::Opcode::atomic, all.back().type, all,
                 ir::Atomic{.op = op, .access = target.ordered(ordering).access()});
}

void detail::atomic_reduce(AtomicOp op, const Address& target, const Bundle& line, int alignment) {
  target.check_writable();
  const int line_bytes = line.size() * size_of(line.type());
  target.check_run(line_bytes, "this atomic");
  const int aligned_bytes = std::gcd(std::gcd(alignment, 16), line_bytes);
  DType word = line.type();
  if (aligned_bytes >= 4 && (word == DType::f16 || word == DType::bf16)) {
    word = word == DType::f16 ? DType::f16x2 : DType::bf16x2;
  }
  const std::vector<AnyValue> words = reinterpret(line.values, word);
  const ir::Atomic update{.op = op, .access = target.ordered({}).access()};
  const bool in_vectors = update.takes_vectors(word, Expansion::current().program.target);
  const int step = in_vectors ? std::max(aligned_bytes / size_of(word), 1) : 1;
  for (int first = 0; first < std::ssize(words); first += step) {
    std::vector<AnyValue> operands{target.plus_bytes(first * size_of(word)).any()};
    operands.insert(operands.end(), words.begin() + first, words.begin() + first + step);
    recorder().record(ir::Opcode::atomic, operands, {}, update);
  }
}

void fence(const Ordering& ordering, Here here) {
  const CallSite site{here};
  detail::record(ir::Opcode::fence, {},
                 ir::MemoryAccess{.order = ordering.order, .scope = ordering.scope});
}

void proxy_fence(Here here) {
  record_proxy_fence(ir::Space::shared, here);
}

void global_proxy_fence(Here here) {
  record_proxy_fence(ir::Space::global, here);
}

}  // namespace cubist
