module;
#include <cstddef>
#include <cstdlib>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module cubist.runtime;

import cubist.cuda;
import cubist.ir;
import :compiler;

namespace cubist {
namespace {

bool wants_line_info(const CompileOptions& options) {
  const char* const setting = std::getenv("CUBIST_LINE_INFO");
  return options.line_info || (setting != nullptr && setting == std::string_view("1"));
}

}  // namespace

cuda::DeviceSource detail::emit_source(const Program& program, const CompileOptions& options) {
  return cuda::emit_cuda(program, {.wait_timeout_ms = options.wait_timeout_ms,
                                   .line_directives = wants_line_info(options)});
}

CompiledProgram detail::compile_source(const Program& program, const cuda::DeviceSource& source,
                                       const Target& architecture, const CompileOptions& options) {
  // NVRTC's own cache would start the driver, and a hit in it would lose ptxas's log.
  std::vector<std::string> flags{concat("--gpu-architecture=", name_of(architecture)),
                                 "--std=c++20", "--fmad=false", "--ptxas-options=-v", "--no-cache"};
  if (wants_line_info(options)) {
    flags.emplace_back("--generate-line-info");
  }
  const auto compile = [&](const std::string& text) {
    const std::string key = concat(nvrtc_identity(), "\n", join(flags, " "), "\n", text);
    std::optional<CompilerOutput> output = read_cached(key);
    const bool from_cache = output.has_value();
    if (!from_cache) {
      output = run_nvrtc(program.name, text, flags);
      write_cached(key, *output);
    }
    return std::pair{std::move(*output), from_cache};
  };
  const auto recompile = [&](const Program& part) {
    return compile(emit_source(part, options).text).first.log;
  };
  auto [output, from_cache] = compile(source.text);
  const auto cubin = std::as_bytes(std::span(output.cubin));
  return {.cubin = {cubin.begin(), cubin.end()},
          .entry_points = source.entry_points,
          .ptx = options.ptx ? std::move(output.ptx) : "",
          .log = output.log,
          .warnings = cuda::explain_warnings(output.log, program, recompile),
          .from_cache = from_cache};
}

std::string describe(const Program& program) {
  return ir::print(program);
}

CompiledProgram compile_to_cubin(const Program& program, const CompileOptions& options) {
  const Target architecture = options.architecture.value_or(program.target);
  if ((program.target.features & ~architecture.features) != 0 ||
      program.target.compute_capability > architecture.compute_capability) {
    throw CompileError(detail::concat("'", program.name, "' was expanded for ",
                                      name_of(program.target), " and cannot be compiled for ",
                                      name_of(architecture), "; expand it for that target"));
  }
  const auto source = detail::emit_source(program, options);
  return detail::compile_source(program, source, architecture, options);
}

}  // namespace cubist
