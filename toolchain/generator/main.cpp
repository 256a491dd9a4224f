// Usage: GENERATOR NAME FOLDER [--architecture=90a]... [--shape=dynamic,4096]... [--line-info]
//                              [--table=FILE]... [--warnings-as-errors]
//
// Expands what the linked sources export, compiles it, and writes FOLDER/NAME.h and FOLDER/NAME.c.
// Only cubist_add_kernels runs it.
#include <cuda.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <deque>
#include <exception>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

import cubist.dispatch;
import cubist;
import cubist.clang_cuda;
import cubist.cuda;
import cubist.exports;
import cubist.files;
import cubist.operation.core;

// The sources define one or the other, and the one that they lack has a null address.
[[gnu::weak]] void cubist_exports(cubist::Exports& exports);
[[gnu::weak]] void cubist_exports(cubist::Exports& exports,
                                  const std::vector<cubist::Dimension>& shape);

namespace {

using namespace cubist;
using detail::concat;
using detail::ExportShape;

/// Any driver of a toolkit's major version loads its cubins.
constexpr int least_driver = CUDA_VERSION / 1000 * 1000;

struct Request {
  std::string name;
  std::string folder;
  std::vector<Target> targets;
  std::vector<ExportShape> shapes;  ///< without SHAPES, one with no extents
  std::vector<std::string> tables;
  bool line_info = false;
  bool warnings_fail = false;
};

void report(const std::string& severity, const std::string& message) {
  std::fputs(concat(severity, ": ", message, '\n').c_str(), stderr);
}

/// A file that would not change keeps its time, so that nothing is rebuilt for it.
void update_file(const std::string& path, const std::string& contents) {
  try {
    if (access(path.c_str(), F_OK) != 0 ||
        detail::read_file(path, std::numeric_limits<i64>::max()) != contents) {
      detail::replace_file(path, contents);
    }
  } catch (const InputError& error) {
    throw InputError(concat("cannot write ", path, ": ", error.what()));
  }
}

Request parse_request(const std::vector<std::string>& words) {
  Request request{.name = words.at(0), .folder = words.at(1)};
  for (const std::string& word : std::vector(words.begin() + 2, words.end())) {
    const std::string value = word.substr(word.find('=') + 1);
    if (word.starts_with("--architecture=")) {
      if (const Target target = parse_target(value);
          std::ranges::count(request.targets, target) == 0) {
        request.targets.push_back(target);
      }
    } else if (word.starts_with("--shape=")) {
      detail::add_shape(request.shapes, value);
    } else if (word.starts_with("--table=")) {
      request.tables.push_back(value);
    } else if (word == "--line-info") {
      request.line_info = true;
    } else if (word == "--warnings-as-errors") {
      request.warnings_fail = true;
    } else {
      throw InputError("there is no option " + word);
    }
  }
  if (request.shapes.empty()) {
    request.shapes.emplace_back();
  }
  // A call takes the first program that suits it: of the newest target, and the least dynamic.
  std::ranges::sort(request.targets, std::greater{}, &Target::compute_capability);
  std::ranges::stable_sort(request.shapes, {}, [](const ExportShape& shape) {
    return std::ranges::count_if(shape.extents, [](const Dimension& each) { return !each.value; });
  });
  return request;
}

class Library {
 public:
  explicit Library(Request request) : request_(std::move(request)) {}

  void add(const Target& target, const ExportShape& shape) {
    const std::string variant =
        concat(name_of(target), shape.extents.empty() ? "" : " and the shape ", shape.text);
    op::detail::observe_choices([name = request_.name, variant](const op::detail::Choice& choice) {
      if (choice.is_tuned) {
        report("note", concat(name, ": ", choice.problem->operation().name, " for ", variant,
                              " takes the tuned winner '", choice.config.name, "'"));
      }
    });
    try {
      const detail::Exporters exporters{.plain = cubist_exports, .shaped = cubist_exports};
      exporters.collect(exports_.emplace_back(target), shape, "SHAPES");
      for (const Program& program : exports_.back().programs()) {
        compile(program, variant);
      }
    } catch (const std::exception& error) {
      throw Error(concat("for ", variant, ": ", error.what()));
    }
  }

  void write() const {
    if (request_.warnings_fail && has_warnings_) {
      throw CompileError("it is built with WARNINGS_AS_ERRORS, and its kernels lose speed");
    }
    const cuda::HostLibrary text = cuda::emit_host_library(request_.name, programs_, least_driver);
    update_file(concat(request_.folder, '/', request_.name, ".h"), text.header);
    update_file(concat(request_.folder, '/', request_.name, ".c"), text.source);
  }

 private:
  void compile(const Program& program, const std::string& variant) {
    cuda::DeviceSource source = cuda::emit_cuda(program, {.line_directives = request_.line_info});
    cuda::ClangOutput output = cuda::compile_with_clang(source.text, program.target);
    const auto recompile = [](const Program& part) {
      return cuda::compile_with_clang(cuda::emit_cuda(part).text, part.target).log;
    };
    for (const std::string& warning : cuda::explain_warnings(output.log, program, recompile)) {
      report(request_.warnings_fail ? "error" : "warning",
             concat(request_.name, ": ", program.name, " for ", variant, ": ", warning));
      has_warnings_ = true;
    }
    programs_.push_back({&program, std::move(source), std::move(output.cubin)});
  }

  Request request_;
  std::deque<Exports> exports_;  ///< which `programs_` point into
  std::vector<cuda::Specialisation> programs_;
  bool has_warnings_ = false;
};

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() < 3) {
    report("usage", "GENERATOR NAME FOLDER --architecture=NAME [OPTION...]");
    return 2;
  }
  try {
    const Request request = parse_request(words);
    for (const std::string& path : request.tables) {
      use_table(DispatchTable::load(path));
    }
    Library library(request);
    for (const Target& target : request.targets) {
      for (const ExportShape& shape : request.shapes) {
        library.add(target, shape);
      }
    }
    library.write();
    return 0;
  } catch (const std::exception& error) {
    report("error", concat(words[0], ": ", error.what()));
    return 2;
  }
}
