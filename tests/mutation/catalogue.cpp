// The kernels that are mutated. A new family of them joins the list in `catalogue`.
module;
#include <string>
#include <string_view>
#include <vector>

module mutation;

namespace mutation {

std::vector<Subject> catalogue(std::string_view names) {
  std::vector<Subject> subjects;
  const auto enrol = [&](const std::string& name, FunctionRef<Subject()> make) {
    if (matches(names, name)) {
      subjects.push_back(make());
      subjects.back().name = name;
    }
  };
  enrol_matmuls(enrol);
  enrol_attention(enrol);
  enrol_convolutions(enrol);
  enrol_memory(enrol);
  enrol_lowering(enrol);
  enrol_grouped_fp8(enrol);
  enrol_int4_gemm(enrol);
  enrol_rope_rms_norm(enrol);
  enrol_tile_lessons(enrol);
  if (subjects.empty()) {
    throw InputError(detail::concat("there is no kernel '", names, "': see cubist-mutate list"));
  }
  return subjects;
}

}  // namespace mutation
