// Loads, stores and fences. All are asm, so that a vector access stays one instruction and
// C++'s rules on aliasing and races do not apply; ptxas schedules them as it would any other.
module;
#include <array>
#include <cstddef>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module cubist.cuda:memory;

import cubist.ir;
import :code;
import :prelude;
import :text;

namespace cubist::cuda {

using ir::MemoryAccess;
using ir::Space;

/// How a choice is spelled in a helper's name, and in PTX.
struct Spelling {
  std::string name;
  std::string ptx;

  friend Spelling operator+(const Spelling& a, const Spelling& b) {
    return {a.name + b.name, a.ptx + b.ptx};
  }
};

Spelling spell(std::string_view word) {
  return {concat('_', word), concat('.', word)};
}

Spelling spell(Space space) {
  if (space == Space::cluster) {
    return {"_peer", ".shared::cluster"};
  }
  return spell(space == Space::global ? "global" : "shared");
}

Spelling spell(MemoryScope scope, const Target& target) {
  switch (scope) {
    case MemoryScope::block:
      return {"_block", ".cta"};
    case MemoryScope::cluster:
      return {"_cluster", target.has(Feature::clusters) ? ".cluster" : ".cta"};
    case MemoryScope::device:
      return {"_device", ".gpu"};
    case MemoryScope::system:
      break;
  }
  return {"_system", ".sys"};
}

Spelling spell(CacheHint hint) {
  if (hint == CacheHint::normal) {
    return {};
  }
  return {hint == CacheHint::evict_first ? "_evict_first" : "_evict_last", ".L2::cache_hint"};
}

Spelling spell(AtomicOp op) {
  constexpr std::array names{"add", "min", "max",      "and",
                             "or",  "xor", "exchange", "compare_exchange"};
  constexpr std::array mnemonics{"add", "min", "max", "and", "or", "xor", "exch", "cas"};
  return {concat('_', names.at(ir::index(op))), concat('.', mnemonics.at(ir::index(op)))};
}

/// `strongest` is the most that the instruction can do: acquire for a load, release for a store.
Spelling spell_order(const MemoryAccess& access, std::string_view strongest, const Target& target) {
  constexpr std::array names{"weak", "relaxed", "acquire", "release", "acq_rel", "seq_cst"};
  if (access.order == MemoryOrder::weak) {
    return {};
  }
  const std::string_view name = names.at(ir::index(access.order));
  return Spelling{concat('_', name),
                  concat('.', access.order >= MemoryOrder::acq_rel ? strongest : name)} +
         spell(access.scope, target);
}

Spelling spell_elements(DType type, std::size_t count) {
  const Spelling vector = count > 1 ? spell(concat('v', count)) : Spelling{};
  const std::string ptx = is_native_float(type) ? storage_of(type) : concat('b', bits_of(type));
  return vector + Spelling{'_' + storage_of(type), '.' + ptx};
}

CacheHint hint_of(const MemoryAccess& access) {
  return access.space == Space::global ? access.cache : CacheHint::normal;
}

/// Ends an instruction with the cache policy that its qualifiers promise.
std::string with_policy(const std::string& ptx, CacheHint hint) {
  if (hint == CacheHint::normal) {
    return ptx + ';';
  }
  return concat("{ .reg .b64 policy;\n  createpolicy.fractional.L2::", spell(hint).name.substr(1),
                ".b64 policy, 1.0;\n  ", ptx, ", policy; }");
}

/// A sequentially consistent access is a fence and then an ordered one.
std::string finished(const std::string& ptx, const MemoryAccess& access, const Target& target) {
  const std::string whole = with_policy(ptx, hint_of(access));
  return access.order == MemoryOrder::seq_cst
             ? concat("fence.sc", spell(access.scope, target).ptx, ";\n", whole)
             : whole;
}

/// Inputs called x0, x1, ..., and the list that stands for them in PTX.
std::string add_inputs(Instruction& instruction, std::string_view stem,
                       const std::vector<Code>& values, std::size_t first, std::size_t count) {
  std::vector<std::string> uses;
  for (std::size_t i = 0; i < count; ++i) {
    instruction.inputs.push_back({concat(stem, i), values.at(first + i)});
    uses.push_back(concat('$', stem, i));
  }
  return concat('{', join(uses), '}');
}

Code shared_base(Prelude& prelude) {
  prelude.define("shared_memory",
                 "extern __shared__ __attribute__((aligned(1024))) u8 shared_memory[];");
  prelude.define("shared_base", R"(
HELPER u32 shared_base() {
  u32 result;
  PER_THREAD asm("{ .reg .u64 wide; cvta.to.shared.u64 wide, %1; cvt.u32.u64 %0, wide; }"
      : "=r"(result) : "l"(shared_memory));
  return result;
})");
  return call("shared_base", DType::u32, {});
}

Code load(Prelude& prelude, const MemoryAccess& access, const Code& address,
          std::vector<DType> results) {
  const bool read_only =
      access.read_only && access.space == Space::global && access.order == MemoryOrder::weak;
  const Spelling form = spell_order(access, "acquire", prelude.target()) + spell(access.space) +
                        (read_only ? Spelling{"_read_only", ".nc"} : Spelling{}) +
                        spell(hint_of(access)) + spell_elements(results.front(), results.size());
  return prelude(
      {.name = "load" + form.name,
       .ptx = finished(concat("ld", form.ptx, " $result, [$address]"), access, prelude.target()),
       .inputs = {{"address", address}},
       .results = std::move(results)});
}

Code store(Prelude& prelude, const MemoryAccess& access, const std::vector<Code>& operands) {
  const std::size_t count = operands.size() - 1;
  const Spelling form = spell_order(access, "release", prelude.target()) + spell(access.space) +
                        spell(hint_of(access)) + spell_elements(operands[1].type, count);
  Instruction instruction{.name = "store" + form.name, .inputs = {{"address", operands[0]}}};
  const std::string list = add_inputs(instruction, "x", operands, 1, count);
  instruction.ptx = finished(concat("st", form.ptx, " [$address], ", count > 1 ? list : "$x0"),
                             access, prelude.target());
  return prelude(instruction);
}

Code fence(Prelude& prelude, const MemoryAccess& access) {
  const Spelling form =
      (access.order == MemoryOrder::seq_cst ? Spelling{"_seq_cst", ".sc"} : spell("acq_rel")) +
      spell(access.scope, prelude.target());
  return prelude({.name = "fence" + form.name, .ptx = concat("fence", form.ptx, ';')});
}

Code proxy_fence(Prelude& prelude, Space space) {
  return prelude({.name = "proxy_fence" + spell(space).name,
                  .ptx = concat("fence.proxy.async", spell(space).ptx,
                                space == Space::shared ? "::cta;" : ";")});
}

}  // namespace cubist::cuda
