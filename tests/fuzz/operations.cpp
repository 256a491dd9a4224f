// Each exact operation alone, on a table of operands, against `evaluate`.
#include <algorithm>
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

import cubist.fuzz;
import cubist.testing;

using namespace cubist;
using namespace cubist::fuzz;
using detail::concat;
using ir::Opcode;

namespace {

constexpr int block_size = 256;
constexpr std::size_t batch_size = 16;

/// Operand `k` of case `i` is the sample at `(i >> shifts[k]) % modulus`, turned by `k * turn`.
struct Sweep {
  int cases;
  std::array<int, 3> shifts;
  int modulus;
  int turn;
};

/// Every combination of edge values, then every sample once.
std::array<Sweep, 2> sweeps_of(const Form& form, int most_cases) {
  const int combinations = 1 << (6 * form.operands.size());
  return {Sweep{std::clamp(combinations, block_size, most_cases), {0, 6, 12}, edge_count, 0},
          Sweep{std::min(sample_count, most_cases), {0, 0, 0}, sample_count, 1237}};
}

void add_kernel(Harness& r, const Form& form, const Sweep& sweep) {
  r.begin(std::string(ir::info(form.opcode).name), block_size, sweep.cases / block_size, 1);
  std::vector<ir::ValueId> operands;
  for (const DType type : form.operands) {
    const auto k = static_cast<int>(operands.size());
    const auto shifted = r.binary(Opcode::shift_right, r.global_thread(), sweep.shifts.at(k));
    const auto turned = r.binary(Opcode::add, shifted, k * sweep.turn);
    operands.push_back(r.load_sample(type, r.binary(Opcode::bit_and, turned, sweep.modulus - 1)));
  }
  r.store_word(r.number(0),
               r.bits_of(r.value(form.opcode, form.result, operands, form.attributes)));
}

bool keeps_bits(const Form& form) {
  return form.opcode == Opcode::select || form.opcode == Opcode::bit_cast ||
         form.opcode == Opcode::low_half || form.opcode == Opcode::high_half ||
         (form.opcode == Opcode::pack && form.operands[0] != DType::f32);
}

/// Describes the first few wrong results, or is empty.
std::string judge(const Form& form, const Sweep& sweep, std::span<const u64> results) {
  const ir::Arithmetic arithmetic = form.arithmetic();
  std::string examples;
  int wrong = 0;
  for (int i = 0; i < sweep.cases; ++i) {
    std::array<u64, 3> bits{};
    for (std::size_t k = 0; k < form.operands.size(); ++k) {
      bits.at(k) =
          sample(form.operands[k], ((i >> sweep.shifts.at(k)) + (k * sweep.turn)) % sweep.modulus);
    }
    const u64 expected = ir::evaluate(arithmetic, bits[0], bits[1], bits[2]);
    if (expected != results[i] &&
        (keeps_bits(form) || !same_number(form.result, expected, results[i])) && ++wrong <= 3) {
      examples += concat("\n  ", form.describe(bits), " should be ", hex(expected), ", but is ",
                         hex(results[i]));
    }
  }
  return wrong == 0 ? "" : concat(wrong, " of ", sweep.cases, " cases are wrong:", examples);
}

std::vector<std::string> check_batch(const Device& device, std::span<const Form> forms,
                                     int most_cases) {
  Harness harness;
  for (const Form& form : forms) {
    for (const Sweep& sweep : sweeps_of(form, most_cases)) {
      add_kernel(harness, form, sweep);
    }
  }
  // As recorded: the simplifier would remove the conversions that change nothing.
  ir::verify(harness.program);
  const std::vector<u64> output = run(device, harness.program, harness.output_words());

  std::vector<std::string> complaints;
  std::span<const u64> rest = output;
  for (const Form& form : forms) {
    for (const Sweep& sweep : sweeps_of(form, most_cases)) {
      if (const std::string complaint = judge(form, sweep, rest); !complaint.empty()) {
        complaints.push_back(complaint);
      }
      rest = rest.subspan(sweep.cases);
    }
  }
  return complaints;
}

void check_operations(const Device& device, int most_cases) {
  std::vector<Form> forms;
  for (const auto& of_one_opcode : exact_forms()) {
    REQUIRE_FALSE(of_one_opcode.empty());
    forms.insert(forms.end(), of_one_opcode.begin(), of_one_opcode.end());
  }
  const std::string complaints =
      gather_complaints((forms.size() + batch_size - 1) / batch_size, [&](std::size_t batch) {
        const auto rest = std::span<const Form>(forms).subspan(batch * batch_size);
        return check_batch(device, rest.first(std::min(batch_size, rest.size())), most_cases);
      });
  INFO(complaints);
  CHECK(complaints.empty());
}

}  // namespace

TEST_CASE("every exact operation keeps the written semantics on the simulator") {
  check_operations(Device::simulator(), 512);
}

TEST_CASE("every exact operation keeps the written semantics on the GPU", "[gpu]") {
  check_operations(testing::gpu_or_skip(), edge_count * edge_count * edge_count);
}
