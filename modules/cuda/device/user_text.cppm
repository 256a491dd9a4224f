// The operations that carry a user's own text: print and inline PTX.
module;
#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

module cubist.cuda:user_text;

import cubist.ir;
import :code;
import :conversions;
import :prelude;
import :text;

namespace cubist::cuda {

/// Appends what printf needs to print `value`, and returns its conversion.
std::string add_printed(Prelude& prelude, const Code& value, std::vector<Code>& arguments) {
  if (is_pair(value.type)) {
    arguments.push_back(widened(prelude, half_of_pair(prelude, false, value)));
    arguments.push_back(widened(prelude, half_of_pair(prelude, true, value)));
    return "(%g, %g)";
  }
  if (is_float(value.type)) {
    arguments.push_back(widened(prelude, value));
    return "%g";
  }
  if (value.type == DType::boolean) {
    arguments.push_back(conditional(value, identifier("\"true\"", value.type),
                                    identifier("\"false\"", value.type)));
    return "%s";
  }
  arguments.push_back(with_sign(typed(value)));
  return concat('%', size_of(value.type) == 8 ? "ll" : "",
                is_signed_integer(value.type) ? 'd' : 'u');
}

Code print_call(Prelude& prelude, std::string_view text, const std::vector<Code>& values) {
  prelude.define("printf", R"(
#ifndef __CUDACC_RTC__
extern "C" __device__ int printf(const char* format, ...);
#endif)");
  const std::vector<std::string_view> pieces = split(text, "{}");
  std::vector<Code> arguments(1);
  std::string format = format_text(pieces.front());
  for (std::size_t i = 1; i < pieces.size(); ++i) {
    format += i <= values.size() ? add_printed(prelude, values[i - 1], arguments) : "{}";
    format += format_text(pieces[i]);
  }
  arguments.front().text = string_literal(format + '\n');
  return call("printf", DType::i32, arguments);
}

/// asm wants a register's own percent sign doubled; users may write `%laneid` or `%%laneid`.
std::string asm_template(std::string_view ptx) {
  std::string text;
  for (std::size_t i = 0; i < ptx.size(); ++i) {
    text += ptx[i];
    const char next = i + 1 < ptx.size() ? ptx[i + 1] : ' ';
    if (ptx[i] == '%' && !is_digit(next)) {
      text += '%';
      i += next == '%' ? 1 : 0;
    }
  }
  return text;
}

std::string inline_ptx(const ir::InlinePtx& ptx, const std::vector<Code>& outputs,
                       const std::vector<Code>& inputs) {
  std::vector<std::string> written;
  written.reserve(outputs.size());
  for (const Code& output : outputs) {
    written.push_back(asm_operand("=", output.type, output.text));
  }
  std::vector<std::string> read;
  read.reserve(inputs.size());
  for (const Code& input : inputs) {
    const Code exact = size_of(input.type) < 4 ? cast(input.type, input) : typed(input);
    read.push_back(asm_operand("", input.type, exact.text));
  }
  if (outputs.empty() && inputs.empty()) {
    read.emplace_back("\"n\"(0)");  // with no operand at all, NVRTC leaves percent signs doubled
  }
  return concat(ptx.has_effects ? "asm volatile(" : "asm(", string_literal(asm_template(ptx.text)),
                " : ", join(written), " : ", join(read),
                ptx.has_effects ? " : \"memory\");" : ");");
}

}  // namespace cubist::cuda
