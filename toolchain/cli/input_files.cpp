module;
#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <iterator>
#include <optional>
#include <span>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

module cubist.command.input_files;

import cubist.safetensors;
import cubist.safetensors.formats;

namespace cubist::cli {

using detail::concat;

std::string input_path(const std::string& argument) {
  const std::size_t end =
      argument.find_first_not_of("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_");
  std::error_code ignored;
  const bool has_name = end != 0 && end != std::string::npos && argument[end] == '=' &&
                        !std::filesystem::exists(argument, ignored);
  return has_name ? argument.substr(end + 1) : argument;
}

bool InputFiles::File::offers(const std::string& name) const {
  return alias ? alias == name : tensors.contains(name);
}

std::string InputFiles::File::stored(const std::string& name) const {
  return alias ? tensors.names().front() : name;
}

InputFiles::InputFiles(const std::vector<std::string>& arguments,
                       const std::optional<std::string>& only) {
  for (const std::string& argument : arguments) {
    const std::string path = input_path(argument);
    File file{.path = path, .tensors = SafetensorsFile(path)};
    const std::size_t count = file.tensors.names().size();
    if (path != argument) {
      file.alias = argument.substr(0, argument.find('='));
      if (count != 1) {
        throw InputError(concat("--inputs ", argument, ": a name needs a file of one tensor, and ",
                                "this has ", count));
      }
    } else if (arguments.size() == 1 && count == 1 && path.ends_with(".npy")) {
      file.alias = only;
    }
    files_.push_back(std::move(file));
  }
}

const InputFiles::File& InputFiles::file_of(const std::string& name) const {
  const File* found = nullptr;
  for (const File& file : files_) {
    if (file.offers(name) && found != nullptr) {
      throw InputError(
          concat("both ", found->path, " and ", file.path, " give the tensor \"", name, "\""));
    }
    found = file.offers(name) ? &file : found;
  }
  if (found == nullptr && (files_.size() > 1 || files_.front().alias)) {
    throw InputError(
        concat("--inputs gives no tensor \"", name, "\"; add its file as ", name, "=FILE"));
  }
  // A lone file's own refusal lists what it has.
  return found == nullptr ? files_.front() : *found;
}

std::vector<std::string> InputFiles::names() const {
  std::vector<std::string> all;
  for (const File& file : files_) {
    if (file.alias) {
      all.push_back(*file.alias);
    } else {
      std::ranges::copy(file.tensors.names(), std::back_inserter(all));
    }
  }
  return all;
}

bool InputFiles::contains(const std::string& name) const {
  return std::ranges::any_of(files_, [&](const File& file) { return file.offers(name); });
}

TensorView InputFiles::layout(const std::string& name) const {
  const File& file = file_of(name);
  return file.tensors.layout(file.stored(name));
}

Tensor InputFiles::read(const std::string& name) const {
  const File& file = file_of(name);
  return file.tensors.read(file.stored(name));
}

void InputFiles::check_use(const std::vector<std::string>& used) const {
  for (const File& file : files_) {
    if (std::ranges::none_of(used, [&](const std::string& name) { return file.offers(name); })) {
      throw InputError(concat("--inputs: nothing in ", file.path, " would be used; the inputs are ",
                              detail::join(used), ", and NAME=FILE gives a tensor another name"));
    }
  }
  for (const std::string& name : used) {
    if (size_of(layout(name).dtype()) != 1) {
      continue;
    }
    std::vector<std::string> companions =
        detail::safetensors::companions_of(name, file_of(name).tensors.names());
    for (const File& file : files_) {
      if (!file.alias) {
        std::ranges::copy_if(file.tensors.names(), std::back_inserter(companions),
                             detail::safetensors::is_scale_like);
      }
    }
    for (const std::string& companion : companions) {
      if (std::ranges::find(used, companion) == used.end()) {
        throw InputError(concat("\"", name, "\" is quantised, and the command does not apply \"",
                                companion, "\"; save it dequantised, or give the scale as one of ",
                                "the inputs or options that --help lists"));
      }
    }
  }
}

}  // namespace cubist::cli
