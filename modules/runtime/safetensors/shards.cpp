// Which files make up a checkpoint: those that an index names, or those of a folder.
module;
#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

module cubist.safetensors.formats;

import cubist.base;
import cubist.files;
import cubist.safetensors.header;

namespace cubist::detail::safetensors {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

/// Judged by its text alone, since Hugging Face's cache makes every shard a link to another folder.
std::string shard_path(const std::string& tensor, const Json& value) {
  if (!value.is_string()) {
    throw InputError(concat("its weight_map gives ", excerpt(tensor), " no file name"));
  }
  const auto& text = value.get_ref<const std::string&>();
  const fs::path path = text;
  const bool has_control =
      std::ranges::any_of(text, [](char c) { return static_cast<u8>(c) < ' '; });
  if (text.empty() || has_control) {
    throw InputError(concat("its weight_map gives ", excerpt(tensor), " no file name"));
  }
  if (path.is_absolute() || std::ranges::find(path, fs::path("..")) != path.end()) {
    throw InputError(concat("it puts ", excerpt(tensor), " in ", excerpt(text),
                            ", and an index may not point outside its folder"));
  }
  return path.lexically_normal().string();
}

std::string some_of(std::span<const std::string> names) {
  constexpr std::size_t shown = 4;
  std::vector<std::string> quoted;
  for (const std::string& name : names.first(std::min(names.size(), shown))) {
    quoted.push_back(excerpt(name));
  }
  return join(quoted) + (names.size() > shown ? " and more" : "");
}

/// Shards are named as "model-00001-of-00003.safetensors", so one that is missing shows.
void check_neighbours(const std::string& name, std::span<const std::string> files) {
  constexpr std::size_t digits = 5;
  const auto number_at = [&](std::size_t start) {
    const std::string text = name.substr(start, digits);
    const bool is_number = text.size() == digits && text.find_first_not_of("0123456789") > digits;
    return is_number ? std::stoi(text) : -1;
  };
  const std::size_t of = name.rfind("-of-");
  if (of == std::string::npos || of < digits || number_at(of - digits) < 0) {
    return;
  }
  const int count = number_at(of + 4);
  const auto shard = [&](int number) {
    const std::string text = concat(number);
    return std::string(name).replace(of - digits, digits,
                                     std::string(digits - text.size(), '0') + text);
  };
  const int first = std::ranges::binary_search(files, shard(0)) ? 0 : 1;
  const int own = number_at(of - digits);
  for (const int other : {own - 1, own + 1}) {
    if (other >= first && other < first + count &&
        !std::ranges::binary_search(files, shard(other))) {
      throw InputError(concat("its shard ", excerpt(shard(other)), " is missing"));
    }
  }
}

}  // namespace

std::map<std::string, std::string> parse_index(std::string_view bytes) {
  const std::string text = as_utf8(bytes);
  if (const std::optional<std::string> fault = json_fault(text)) {
    throw InputError(concat("it is not valid JSON, at ", *fault));
  }
  const Json document = Json::parse(text);
  const auto weight_map = document.find("weight_map");
  if (weight_map == document.end() || !weight_map->is_object()) {
    throw InputError("it is JSON, but no index of shards: it has no \"weight_map\" object");
  }
  std::map<std::string, std::string> shards;
  for (const auto& [tensor, value] : weight_map->get_ref<const Json::object_t&>()) {
    shards.emplace(tensor, shard_path(tensor, value));
  }
  return shards;
}

FolderContents list_checkpoint(const std::string& folder) {
  std::vector<std::string> indexes;
  std::vector<std::string> files;
  std::vector<std::string> others;
  try {
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
      const std::string name = entry.path().filename();
      if (name.starts_with('.')) {
        continue;
      }
      if (name.ends_with(".safetensors.index.json")) {
        indexes.push_back(name);
      } else {
        (name.ends_with(".safetensors") || name.ends_with(".npy") ? files : others).push_back(name);
      }
    }
  } catch (const fs::filesystem_error& error) {
    throw InputError(error.code().message());
  }
  for (std::vector<std::string>* names : {&indexes, &files, &others}) {
    std::ranges::sort(*names);
  }
  if (indexes.size() > 1) {
    throw InputError(concat("it is a folder with several indexes; name one of ", some_of(indexes)));
  }
  if (!indexes.empty()) {
    return {.index = indexes.front()};
  }
  if (files.empty()) {
    throw InputError(concat("it is a folder with no .safetensors or .npy file",
                            others.empty() ? "" : "; it has " + some_of(others)));
  }
  for (const std::string& name : files) {
    check_neighbours(name, files);
  }
  return {.files = files};
}

}  // namespace cubist::detail::safetensors
