// Attention's kernels: prefill, decode, and the merge of decode's splits.
module;
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

module mutation;

import cubist.kernels.attention;
import cubist.reference.attention;

namespace mutation {
namespace {

struct Case {
  Target target = sm_90a;
  i64 heads = 6;
  i64 queries = 120;
  i64 keys = 312;
  bool causal = false;
  int sm_count = 2;
  bool is_dynamic = false;  ///< whether it is the program of the size class
};

Subject attention_subject(const Case& given, const AttentionTiling& tiling) {
  constexpr i64 head_dim = 64;
  const AttentionOptions options{.causal = given.causal};
  Subject subject{.sm_count = given.sm_count,
                  .arguments =
                      [=](Subject::Views views) {
                        return attention_arguments(views[0], views[1], views[2], views[3], options);
                      },
                  .is_right =
                      [=](Subject::Views views) {
                        const reference::Attention exact{
                            .q = views[0], .k = views[1], .v = views[2], .causal = options.causal};
                        return reference::check_attention(exact, views[3]).passed();
                      }};
  const Extents of_queries{1, given.heads, given.queries, head_dim};
  const Extents of_keys{1, 2, given.keys, head_dim};
  for (const Extents& extents : {of_queries, of_keys, of_keys, of_queries}) {
    subject.tensors.push_back(
        reference::random_normal(DType::bf16, extents, subject.tensors.size()));
  }
  const std::vector<TensorView> views = views_of(subject.tensors);
  const auto call = attention_call(views[0], views[1], views[2], views[3], options);
  subject.program =
      (given.is_dynamic ? call.dynamic(op::Range::size_class) : call).program(given.target, tiling);
  return subject;
}

}  // namespace

void enrol_attention(Enrol enrol) {
  const auto add = [&](const std::string& name, const AttentionTiling& tiling, const Case& given) {
    enrol("attention-" + name, [&] { return attention_subject(given, tiling); });
  };
  add("prefill", {.keys = 64, .query_stages = 2}, {.heads = 10});
  add("prefill-causal", {.keys = 64, .teams = 1},
      {.keys = 376, .causal = true, .is_dynamic = true});
  add("prefill-sm80", {.keys = 64, .takes_turns = false}, {.target = sm_80});
  add("decode-cluster", {.decodes = true, .keys = 64, .cluster = 2},
      {.heads = 8, .queries = 1, .keys = 760, .sm_count = 4});
  add("decode-splits", {.decodes = true, .keys = 64, .splits = 2},
      {.heads = 8, .queries = 1, .keys = 760, .is_dynamic = true});
}

}  // namespace mutation
