// Where a thread is, and how it meets others: warp operations, barriers and mbarriers.
module;
#include <array>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module cubist.cuda:threads;

import cubist.ir;
import :code;
import :memory;
import :prelude;
import :text;

namespace cubist::cuda {

/// Read through each compiler's own built-in, so that it knows the value's range.
Code position(Prelude& prelude, const std::string& name, std::string_view nvrtc_variable,
              std::string_view special_register) {
  prelude.define(name, concat("HELPER u32 ", name, "() { return POSITION(", nvrtc_variable, ", ",
                              special_register, "); }"));
  return call(name, DType::i32, {});
}

Code thread_index(Prelude& prelude) {
  return position(prelude, "thread_index", "threadIdx", "tid");
}

Code block_index(Prelude& prelude) {
  return position(prelude, "block_index", "blockIdx", "ctaid");
}

Code cluster_rank(Prelude& prelude) {
  if (!prelude.target().has(Feature::clusters)) {
    return literal(DType::i32, 0);
  }
  return prelude({.name = "cluster_rank",
                  .ptx = "mov.u32 $result, %%cluster_ctarank;",
                  .results = {DType::i32},
                  .motion = Motion::free});
}

Code shuffle(Prelude& prelude, ir::ShuffleMode mode, const std::vector<Code>& operands) {
  constexpr std::array names{"index", "up", "down", "butterfly"};
  constexpr std::array mnemonics{"idx", "up", "down", "bfly"};
  const DType type = operands[0].type;
  return prelude(
      {.name = concat("shuffle_", names.at(ir::index(mode)), '_', storage_of(type)),
       .ptx = concat("shfl.sync.", mnemonics.at(ir::index(mode)), ".b32 $result, $value, $lane, ",
                     mode == ir::ShuffleMode::up ? 0 : 31, ", -1;"),
       .inputs = {{"value", operands[0]}, {"lane", operands[1]}},
       .results = {type},
       .motion = Motion::collective});
}

Code ballot(Prelude& prelude, const Code& vote) {
  return prelude(
      {.name = "ballot",
       .ptx = "{ .reg .pred p; setp.ne.b16 p, $vote, 0; vote.sync.ballot.b32 $result, p, -1; }",
       .inputs = {{"vote", vote}},
       .results = {DType::u32},
       .motion = Motion::collective});
}

/// ptxas follows the predicate into a branch, and then knows that one lane runs it.
Code elect(Prelude& prelude) {
  prelude.define("elect", R"(
HELPER bool elect() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.b32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen != 0;
})");
  return call("elect", DType::boolean, {});
}

/// A collective instruction with no operands.
Code collective(Prelude& prelude, std::string name, std::string ptx) {
  return prelude({.name = std::move(name), .ptx = std::move(ptx), .motion = Motion::collective});
}

Code warp_sync(Prelude& prelude) {
  return collective(prelude, "warp_sync", "bar.warp.sync -1;");
}

Code named_barrier(Prelude& prelude, bool waits, const std::vector<Code>& operands) {
  if (operands.size() == 1) {
    return prelude({.name = "block_sync",
                    .ptx = "bar.sync $id;",
                    .inputs = {{"id", operands[0]}},
                    .motion = Motion::collective});
  }
  const Spelling action = spell(waits ? "sync" : "arrive");
  return prelude({.name = "barrier" + action.name,
                  .ptx = concat("bar", action.ptx, " $id, $threads;"),
                  .inputs = {{"id", operands[0]}, {"threads", operands[1]}},
                  .motion = Motion::collective});
}

Code cluster_arrive(Prelude& prelude, MemoryOrder order) {
  const Spelling form = order == MemoryOrder::relaxed ? spell("relaxed") : Spelling{};
  return collective(prelude, "cluster_arrive" + form.name,
                    concat("barrier.cluster.arrive", form.ptx, ';'));
}

Code cluster_wait(Prelude& prelude) {
  return collective(prelude, "cluster_wait", "barrier.cluster.wait;");
}

Code peer_address(Prelude& prelude, const Code& address, const Code& rank) {
  return prelude({.name = "peer_address",
                  .ptx = "mapa.shared::cluster.u32 $result, $address, $rank;",
                  .inputs = {{"address", address}, {"rank", rank}},
                  .results = {DType::u32},
                  .motion = Motion::free});
}

/// An mbarrier instruction's qualifiers. Block scope and the block's own memory go unsaid.
Spelling spell_mbarrier(const ir::MemoryAccess& access, std::string_view order,
                        const Target& target) {
  const bool is_wide = access.scope != MemoryScope::block && target.has(Feature::clusters);
  const Spelling scope =
      is_wide ? Spelling{"_cluster", concat('.', order, ".cluster")} : Spelling{};
  const Spelling space =
      access.space == ir::Space::cluster ? spell(access.space) : Spelling{"", ".shared"};
  return scope + space + Spelling{"", ".b64"};
}

Code mbarrier_arrive(Prelude& prelude, const ir::MemoryAccess& access,
                     const std::vector<Code>& operands, std::vector<DType> results) {
  const bool expects = operands.size() == 2;
  const Spelling form = (expects ? Spelling{"_expect", ".expect_tx"} : Spelling{}) +
                        spell_mbarrier(access, "release", prelude.target());
  Instruction instruction{
      .name = concat("mbarrier_arrive", form.name, results.empty() ? "" : "_for_token"),
      .ptx = concat("mbarrier.arrive", form.ptx, results.empty() ? " _" : " $result",
                    ", [$barrier]", expects ? ", $bytes;" : ";"),
      .inputs = {{"barrier", operands[0]}},
      .results = std::move(results)};
  if (expects) {
    instruction.inputs.push_back({"bytes", operands[1]});
  }
  return prelude(instruction);
}

Code mbarrier_expect(Prelude& prelude, const ir::MemoryAccess& access,
                     const std::vector<Code>& operands) {
  const Spelling form = spell_mbarrier(access, "relaxed", prelude.target());
  return prelude({.name = "mbarrier_expect" + form.name,
                  .ptx = concat("mbarrier.expect_tx", form.ptx, " [$barrier], $bytes;"),
                  .inputs = {{"barrier", operands[0]}, {"bytes", operands[1]}}});
}

/// One look at a barrier, whose answer lands in the predicate `done`. It takes a parity or a token.
Instruction mbarrier_poll(const Target& target, const ir::MemoryAccess& access,
                          const std::vector<Code>& operands) {
  const bool by_token = operands[1].type == DType::u64;
  const std::string phase = by_token ? "token" : "parity";
  const Spelling form = (by_token ? Spelling{"_token", ""} : Spelling{"", ".parity"}) +
                        spell_mbarrier(access, "acquire", target);
  return {.name = form.name,
          .ptx = concat("mbarrier.", target.compute_capability >= 90 ? "try_wait" : "test_wait",
                        form.ptx, " done, [$barrier], $", phase, ';'),
          .inputs = {{"barrier", operands[0]}, {phase, operands[1]}}};
}

Code mbarrier_wait(Prelude& prelude, const ir::MemoryAccess& access,
                   const std::vector<Code>& operands) {
  Instruction wait = mbarrier_poll(prelude.target(), access, operands);
  wait.name = "mbarrier_wait" + wait.name;
  wait.ptx = concat("{ .reg .pred done;\n  again: ", wait.ptx, "\n  @!done bra again; }");
  return prelude(wait);
}

Code mbarrier_test(Prelude& prelude, const ir::MemoryAccess& access,
                   const std::vector<Code>& operands) {
  Instruction test = mbarrier_poll(prelude.target(), access, operands);
  test.name = "mbarrier_test" + test.name;
  test.ptx = concat("{ .reg .pred done;\n  ", test.ptx, "\n  selp.b16 $result, 1, 0, done; }");
  test.results = {DType::boolean};
  return prelude(test);
}

Code set_registers(Prelude& prelude, const ir::RegisterBudget& budget) {
  return prelude(
      {.name = budget.grows ? "grow_registers_to" : "shrink_registers_to",
       .ptx = concat("setmaxnreg.", budget.grows ? "inc" : "dec", ".sync.aligned.u32 $N;"),
       .motion = Motion::collective,
       .immediate = budget.count});
}

}  // namespace cubist::cuda
