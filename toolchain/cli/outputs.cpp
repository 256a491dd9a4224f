module;
#include <algorithm>
#include <cctype>
#include <cstddef>
#include <filesystem>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

module cubist.command;

import cubist.command.input_files;
import cubist.files;
import cubist.safetensors;
import cubist.safetensors.formats;
import :inputs;
import :outputs;

namespace cubist::cli {
namespace {

namespace fs = std::filesystem;
using detail::concat;
using detail::naming_file;

/// What a file's metadata holds under the name of each tensor that the command wrote.
constexpr const char* mark = "written by cubist run";

constexpr std::string_view remedy = "; name another file, or remove this one first";

/// An empty file, as from mktemp, has nothing to lose.
bool is_vacant(const std::string& path) {
  detail::destination_of(path);
  std::error_code ignored;
  return !fs::exists(path, ignored) || fs::is_empty(path, ignored);
}

SafetensorsFile open_safetensors(const std::string& path) {
  using namespace detail::safetensors;
  const std::string head = detail::InputFile(path).text(0, head_bytes);
  try {
    if (format_of(head) == Format::safetensors) {
      return SafetensorsFile(path);
    }
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): its kind does not matter
  }
  throw InputError(concat("it is there, and is not a result of `cubist run`", remedy));
}

/// The input file whose other tensors the result is to join, if any.
std::optional<SafetensorsFile> file_to_join(const std::string& path,
                                            const std::vector<std::string>& inputs,
                                            const NamedTensors& outputs) {
  std::string ending = path.substr(path.size() - std::min<std::size_t>(path.size(), 4));
  std::ranges::transform(ending, ending.begin(), [](unsigned char letter) {
    return static_cast<char>(std::tolower(letter));
  });
  if (ending == ".npy" || ending == ".npz") {
    throw InputError(
        "--output writes a safetensors file; give it a name that ends in .safetensors");
  }
  if (is_vacant(path)) {
    return std::nullopt;
  }
  SafetensorsFile file = open_safetensors(path);
  const auto is_marked = [&](const std::string& name) {
    return file.metadata().contains(name) && file.metadata().at(name) == mark;
  };
  const bool is_input = std::ranges::any_of(
      inputs, [&](const std::string& input) { return is_same_file(input_path(input), path); });
  if (!is_input && !file.names().empty() && std::ranges::all_of(file.names(), is_marked)) {
    return std::nullopt;
  }
  const auto is_its_folder = [&](const std::string& input) {
    std::error_code absent;
    return fs::equivalent(input_path(input), fs::absolute(path).parent_path(), absent);
  };
  if (!is_input && std::ranges::any_of(inputs, is_its_folder)) {
    throw InputError(
        "a result joins only a file that --inputs names itself, and not one of a folder; name this "
        "one in --inputs, or another in --output");
  }
  const auto would_replace = [&](const auto& output) {
    const std::string& name = output.first;
    return !is_marked(name) && (file.contains(name) || file.metadata().contains(name));
  };
  if (!is_input || std::ranges::any_of(outputs, would_replace)) {
    throw InputError(concat("it holds tensors that `cubist run` did not make", remedy));
  }
  std::error_code ignored;
  if (fs::file_size(path, ignored) > u64{max_gibibytes} << 30) {
    throw InputError(concat("the limit for adding to an input file is ", max_gibibytes,
                            " GiB; name another file"));
  }
  for (const std::string& name : file.names()) {
    try {
      static_cast<void>(file.layout(name));
    } catch (const InputError& error) {
      throw InputError(
          concat("its other tensors could not be kept (", error.what(), "); name another file"));
    }
  }
  return file;
}

/// A report's last bytes, as the library gives them and with the command's mark.
struct Ending {
  std::string_view plain;
  std::string_view marked;
  std::string_view kind;
};

Ending ending_of(Report report) {
  if (report == Report::svg) {
    return {"</svg>\n", "<!-- written by cubist inspect -->\n</svg>\n", "drawing"};
  }
  return {"}\n", ",\"otherData\":{\"writer\":\"cubist inspect\"}}\n", "trace"};
}

}  // namespace

void check_result_path(const std::string& path, const std::vector<std::string>& inputs,
                       const NamedTensors& outputs) {
  naming_file("write", path, [&] { file_to_join(path, inputs, outputs); });
}

void write_result(const std::string& path, const std::vector<std::string>& inputs,
                  const NamedTensors& outputs) {
  Storage kept;
  std::map<std::string, std::string> metadata;
  if (const auto file =
          naming_file("write", path, [&] { return file_to_join(path, inputs, outputs); })) {
    metadata = file->metadata();
    for (const std::string& name : file->names()) {
      kept[name] = file->read(name);
    }
  }
  NamedTensors tensors = views_of(kept);
  for (const auto& [name, output] : outputs) {
    tensors[name] = output;
    metadata[name] = mark;
  }
  write_safetensors(path, tensors, metadata);
}

void check_report_path(const std::string& path, Report report) {
  naming_file("write", path, [&] {
    if (is_vacant(path)) {
      return;
    }
    const Ending ending = ending_of(report);
    const detail::InputFile file(path);
    const i64 length = std::ssize(ending.marked);
    if (file.size() < length || file.text(file.size() - length, length) != ending.marked) {
      throw InputError(
          concat("it is there, and is not a ", ending.kind, " of `cubist inspect`", remedy));
    }
  });
}

void write_report(const std::string& path, Report report, std::string text) {
  check_report_path(path, report);
  const Ending ending = ending_of(report);
  if (!text.ends_with(ending.plain)) {
    throw InternalError(concat("a ", ending.kind, " has an unknown ending"));
  }
  text.replace(text.size() - ending.plain.size(), ending.plain.size(), ending.marked);
  naming_file("write", path, [&] { detail::replace_file(path, text); });
}

void check_writable(const std::string& path) {
  naming_file("write", path, [&] { detail::destination_of(path); });
}

bool is_same_file(const std::string& one, const std::string& other) {
  try {
    const auto resolved = [](const std::string& path) {
      return fs::weakly_canonical(fs::absolute(detail::destination_of(path)));
    };
    return resolved(one) == resolved(other);
  } catch (const std::runtime_error&) {
    return false;  // one of them cannot be written at all
  }
}

}  // namespace cubist::cli
