// Asynchronous copies: cp.async, bulk copies and TMA.
module;
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module cubist.cuda:copies;

import cubist.ir;
import :code;
import :memory;
import :prelude;
import :text;

namespace cubist::cuda {

Code copy_async(Prelude& prelude, int bytes, const std::vector<Code>& operands) {
  const bool is_whole = operands[2].constant == static_cast<u64>(bytes);
  Instruction copy{
      .name = concat("copy_async_", bytes, is_whole ? "" : "_or_zeros"),
      .ptx = concat("cp.async.", bytes == 16 ? "cg" : "ca", ".shared.global [$to], [$from], ",
                    bytes, is_whole ? ";" : ", $bytes;"),
      .inputs = {{"to", operands[0]}, {"from", operands[1]}}};
  if (!is_whole) {
    copy.inputs.push_back({"bytes", operands[2]});
  }
  return prelude(copy);
}

Code bulk_load(Prelude& prelude, const std::vector<Code>& operands) {
  return prelude({.name = "bulk_load",
                  .ptx = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes\n"
                         " [$to], [$from], $bytes, [$barrier];",
                  .inputs = {{"to", operands[0]},
                             {"from", operands[1]},
                             {"bytes", operands[2]},
                             {"barrier", operands[3]}}});
}

Code bulk_store(Prelude& prelude, const std::vector<Code>& operands) {
  return prelude({.name = "bulk_store",
                  .ptx = "cp.async.bulk.global.shared::cta.bulk_group [$to], [$from], $bytes;",
                  .inputs = {{"to", operands[0]}, {"from", operands[1]}, {"bytes", operands[2]}}});
}

Code bulk_wait(Prelude& prelude, const ir::GroupWait& wait) {
  const Spelling form = wait.reads_only ? spell("read") : Spelling{};
  return prelude({.name = "bulk_wait" + form.name,
                  .ptx = concat("cp.async.bulk.wait_group", form.ptx, " $N;"),
                  .immediate = wait.pending});
}

/// A tensor copy's attributes, with its map looked up.
struct TensorAccess {
  ir::TensorCopy copy;
  Code map;
  std::size_t rank = 0;
  bool im2col = false;

  [[nodiscard]] Spelling dimensions() const { return spell(concat(rank, 'd')); }
  [[nodiscard]] Spelling mode() const { return im2col ? spell("im2col") : Spelling{}; }
};

Code tma_load(Prelude& prelude, const TensorAccess& access, const std::vector<Code>& operands) {
  const Spelling form = access.dimensions() + Spelling{"", ".shared::cluster.global"} +
                        access.mode() + Spelling{"", ".mbarrier::complete_tx::bytes"} +
                        (access.copy.multicast ? Spelling{"_multicast", "\n.multicast::cluster"}
                                               : Spelling{"", "\n"}) +
                        spell(access.copy.cache);
  Instruction copy{.name = "tma_load" + form.name,
                   .inputs = {{"to", operands[0]}, {"barrier", operands[1]}, {"map", access.map}}};
  std::string ptx = concat("cp.async.bulk.tensor", form.ptx, " [$to], [$map, ",
                           add_inputs(copy, "c", operands, 2, access.rank), "], [$barrier]");
  if (access.im2col) {
    ptx += ", " + add_inputs(copy, "offset", operands, 2 + access.rank, access.rank - 2);
  }
  if (access.copy.multicast) {
    copy.inputs.push_back({"blocks", operands.back()});
    ptx += ", $blocks";
  }
  copy.ptx = with_policy(ptx, access.copy.cache);
  return prelude(copy);
}

Code tma_store(Prelude& prelude, const TensorAccess& access, const std::vector<Code>& operands) {
  const auto& reduction = access.copy.reduction;
  const Spelling form = access.dimensions() + Spelling{"", ".global.shared::cta"} +
                        (reduction ? spell(*reduction) : Spelling{}) +
                        (access.im2col ? Spelling{"_im2col", ".im2col_no_offs"} : Spelling{}) +
                        Spelling{"", ".bulk_group"} + spell(access.copy.cache);
  Instruction copy{.name = (reduction ? "tma_reduce" : "tma_store") + form.name,
                   .inputs = {{"from", operands[0]}, {"map", access.map}}};
  const std::string coordinates = add_inputs(copy, "c", operands, 1, access.rank);
  copy.ptx = with_policy(concat(reduction ? "cp.reduce" : "cp", ".async.bulk.tensor", form.ptx,
                                " [$map, ", coordinates, "], [$from]"),
                         access.copy.cache);
  return prelude(copy);
}

Code tma_prefetch(Prelude& prelude, const TensorAccess& access, const std::vector<Code>& operands) {
  const Spelling form =
      access.dimensions() + Spelling{"", ".L2.global"} + access.mode() + spell(access.copy.cache);
  Instruction copy{.name = "tma_prefetch" + form.name, .inputs = {{"map", access.map}}};
  std::string ptx = concat("cp.async.bulk.prefetch.tensor", form.ptx, " [$map, ",
                           add_inputs(copy, "c", operands, 0, access.rank), ']');
  if (access.im2col) {
    const std::vector<Code> offsets(access.rank - 2, literal(DType::u16, 0));
    ptx += ", " + add_inputs(copy, "offset", offsets, 0, offsets.size());
  }
  copy.ptx = with_policy(ptx, access.copy.cache);
  return prelude(copy);
}

}  // namespace cubist::cuda
