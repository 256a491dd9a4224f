// Programs as a C library: its header, and the functions that the header declares.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

module cubist.cuda;

import :c_api;
import :plan;
import :signature;
import :support;
import :symbols;
import :text;

namespace cubist::cuda {
namespace {

constexpr std::string_view header_pattern = R"c(/* The kernels of $library, written by Cubist.
 *
 * A function checks its arguments, puts its kernels on the stream, and returns without waiting. It
 * runs in the thread's current CUDA context, or else in the primary context of device 0.
 *
 * Its workspace is device memory that starts at a multiple of 256 bytes, and that nothing else uses
 * until the kernels end, not even an argument. For the same arguments, NAME_workspace gives its
 * size; if that is 0, it may be null.
 */
#ifndef CUBIST_LIBRARY_$library
#define CUBIST_LIBRARY_$library

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
$shared
/* Why this thread's last call into this library failed; empty if it did not. */
const char* $error(void);

/* The functions below and their arguments, as JSON. */
const char* $describe(void);
$functions
#ifdef __cplusplus
}
#endif

#endif
)c";

constexpr std::string_view source_pattern = R"c(/* The kernels of $library, written by Cubist. */
#include "$file.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum {
  cbt_cuda_version = $version,
  cbt_most_values = $values,
  cbt_most_kernels = $kernels,
  cbt_most_maps = $maps,
  cbt_most_parameters = $parameters
};
$support
const char* $error(void) { return cbt_message; }

#pragma GCC diagnostic ignored "-Woverlength-strings"
const char* $describe(void) {
  return$signature;
}
$definitions)c";

/// The programs of one name.
struct Function {
  std::string name;
  std::vector<ir::Argument> arguments;
  std::vector<std::string> programs;  ///< pointers to them, in C
  std::vector<std::string> architectures;
};

std::string c_type(const ir::Argument& argument) {
  if (argument.is_tensor) {
    return "cubist_tensor";
  }
  if (argument.type == DType::boolean) {
    return "bool";
  }
  if (argument.type == DType::f32 || argument.type == DType::f64) {
    return argument.type == DType::f32 ? "float" : "double";
  }
  return concat(is_signed_integer(argument.type) ? "int" : "uint", 8 * size_of(argument.type),
                "_t");
}

std::string describe(const ir::Argument& argument) {
  if (!argument.is_tensor) {
    const bool is_bits = !is_integer(argument.type) && c_type(argument).starts_with("uint");
    return concat(name_of(argument.type), is_bits ? ", as its bits" : "");
  }
  constexpr std::array uses{"read", "written", "read and written"};
  return concat("rank ", argument.rank, " of ", name_of(argument.type), ", ",
                uses.at(ir::index(argument.access)));
}

void check_same_arguments(const Function& function, const std::vector<ir::Argument>& arguments) {
  const auto signature = [](const std::vector<ir::Argument>& list) {
    std::vector<std::string> parts;
    parts.reserve(list.size());
    for (const ir::Argument& argument : list) {
      const auto& partner = argument.in_place_with;
      parts.push_back(
          concat(describe(argument), partner ? concat(", in place with argument ", *partner) : ""));
    }
    return join(parts, "; ");
  };
  if (signature(function.arguments) != signature(arguments)) {
    throw InputError(concat("the programs exported as ", function.name,
                            " must take the same arguments, but one takes (",
                            signature(function.arguments), ") and another (", signature(arguments),
                            ')'));
  }
}

std::vector<std::string> argument_names(const Function& function) {
  Names names({"arguments", "bytes", "stream", "workspace", "workspace_bytes", "cubist_tensor",
               "cubist_stream"});
  std::vector<std::string> claimed;
  claimed.reserve(function.arguments.size());
  for (const ir::Argument& argument : function.arguments) {
    const bool is_ours = identifier_from(argument.name).starts_with("cbt_");
    claimed.push_back(names.claim(is_ours ? "" : argument.name, "argument"));
  }
  return claimed;
}

/// Of the function that launches, or of the one that gives its workspace's size.
std::string prototype(const Function& function, bool measures) {
  const std::vector<std::string> names = argument_names(function);
  std::string text = concat("cubist_status ", function.name, measures ? "_workspace(" : "(");
  for (std::size_t i = 0; i < names.size(); ++i) {
    text += concat(c_type(function.arguments[i]), ' ', names[i], ", ");
  }
  text += measures ? "size_t* bytes)"
                   : "void* workspace, size_t workspace_bytes, cubist_stream stream)";
  return wrapped(text, 0);
}

std::string declarations(const Function& function) {
  const std::vector<std::string> names = argument_names(function);
  std::string text = concat("\n/* For ", join(function.architectures), ".\n");
  for (std::size_t i = 0; i < names.size(); ++i) {
    text += concat(" *   ", names[i], ": ", describe(function.arguments[i]), '\n');
  }
  return concat(text, " */\n", prototype(function, false), ";\n", prototype(function, true), ";\n");
}

std::string passed(const ir::Argument& argument, const std::string& name) {
  if (argument.is_tensor) {
    return concat("{&", name, ", 0}");
  }
  return is_signed_integer(argument.type)
             ? concat("{NULL, ", name, '}')
             : concat("{NULL, cbt_bits(&", name, ", sizeof ", name, ")}");
}

std::string definitions(const Function& function, std::size_t number) {
  const std::vector<std::string> names = argument_names(function);
  std::vector<std::string> rows;
  std::vector<std::string> values;
  for (std::size_t i = 0; i < names.size(); ++i) {
    const ir::Argument& argument = function.arguments[i];
    rows.push_back(concat('{', string_literal(argument.name), ", ", type_constant(argument.type),
                          ", ", size_of(argument.type), ", ", argument.rank, ", ",
                          argument.access == Access::in ? "false" : "true", ", ",
                          argument.in_place_with.value_or(-1), '}'));
    values.push_back(passed(argument, names[i]));
  }
  const std::string name = concat("cbt_function_", number);
  const Table parameters = table("const struct cbt_parameter", name + "_parameters", rows);
  const Table programs = table("struct cbt_program* const", name + "_programs", function.programs);
  const std::string arguments =
      values.empty()
          ? "  const struct cbt_argument* arguments = NULL;"
          : wrapped(concat("const struct cbt_argument arguments[] = {", join(values), "};"), 2);
  return concat(
      "\n/* ", function.name, ". */\n", parameters.definition, programs.definition,
      "\nstatic const struct cbt_function ", name, " = {\n    ", parameters.name, ", ", rows.size(),
      ", ", programs.name, ", ", function.programs.size(), ", ",
      string_literal(join(function.architectures)), "};\n\n", prototype(function, false), " {\n",
      arguments, "\n  return cbt_call(&", name,
      ",\n      (struct cbt_request){arguments, workspace, workspace_bytes, stream, NULL});\n}\n\n",
      prototype(function, true), " {\n", arguments, "\n  return cbt_measure(&", name,
      ", arguments, bytes);\n}\n");
}

std::vector<Function> group_by_name(std::span<const Specialisation> programs,
                                    const std::string& prefix) {
  std::set<std::string> symbols;
  claim_symbol(symbols, prefix + "_last_error");
  claim_symbol(symbols, prefix + "_signature");
  std::vector<Function> functions;
  for (std::size_t i = 0; i < programs.size(); ++i) {
    const ir::Program& program = *programs[i].program;
    auto function = std::ranges::find(functions, program.name, &Function::name);
    if (function == functions.end()) {
      claim_symbol(symbols, program.name);
      claim_symbol(symbols, program.name + "_workspace");
      function = functions.insert(function, {program.name, program.plan.arguments});
    }
    check_same_arguments(*function, program.plan.arguments);
    function->programs.push_back(concat("&cbt_program_", i));
    const std::string architecture = name_of(program.target);
    if (std::ranges::count(function->architectures, architecture) == 0) {
      function->architectures.push_back(architecture);
    }
  }
  return functions;
}

/// The sizes of the arrays that a call keeps on its stack.
Substitutions array_sizes(std::span<const Specialisation> programs) {
  std::size_t values = 1;
  std::size_t kernels = 1;
  std::size_t maps = 1;
  std::size_t parameters = 1;
  for (const Specialisation& specialisation : programs) {
    const ir::Plan& plan = specialisation.program->plan;
    std::size_t own_maps = 0;
    for (const ir::Launch& launch : plan.launches) {
      own_maps += launch.tensor_maps.size();
      parameters = std::max(parameters, launch.parameters.size());
    }
    values = std::max(values, plan.expressions.size());
    kernels = std::max(kernels, plan.launches.size());
    maps = std::max(maps, own_maps);
  }
  return {{"values", concat(values)},
          {"kernels", concat(kernels)},
          {"maps", concat(maps)},
          {"parameters", concat(parameters)}};
}

/// A library's name as the start of C names. Targets' names may hold a few more characters.
std::string prefix_of(std::string_view library) {
  std::string prefix(library);
  for (char& c : prefix) {
    if (!is_alphanumeric(c) && std::string_view("_-+.").find(c) == std::string_view::npos) {
      throw InputError(concat("a library cannot be called ", string_literal(library),
                              ": use letters, digits and the characters _ - + ."));
    }
    c = is_alphanumeric(c) ? c : '_';
  }
  return prefix;
}

}  // namespace

HostLibrary emit_host_library(std::string_view name, std::span<const Specialisation> programs,
                              int cuda_version) {
  const std::string prefix = prefix_of(name);
  if (programs.empty()) {
    throw InputError(concat(name, " exports nothing; call exports.add in cubist_exports"));
  }
  const std::vector<Function> functions = group_by_name(programs, prefix);

  std::string declared;
  std::string defined;
  std::vector<std::string> signatures;
  for (std::size_t i = 0; i < programs.size(); ++i) {
    defined += program_definition(concat("cbt_program_", i), *programs[i].program,
                                  programs[i].source.entry_points, programs[i].cubin);
  }
  for (std::size_t i = 0; i < functions.size(); ++i) {
    const Function& function = functions[i];
    declared += declarations(function);
    defined += definitions(function, i);
    signatures.push_back(function_signature(function.name, function.architectures,
                                            function.arguments, argument_names(function)));
  }

  Substitutions parts = array_sizes(programs);
  parts.insert(
      parts.end(),
      {{"library", prefix},
       {"file", std::string(name)},
       {"error", prefix + "_last_error"},
       {"describe", prefix + "_signature"},
       {"signature", signature_literal(prefix, signatures)},
       {"version", concat(cuda_version)},
       {"shared", concat(tensor_declarations, type_declarations)},
       {"support", concat(argument_support(), size_support(), driver_support(), launch_support())},
       {"functions", declared},
       {"definitions", defined}});
  return {substitute(header_pattern, parts), substitute(source_pattern, parts)};
}

}  // namespace cubist::cuda
