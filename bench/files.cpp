// The workloads file and the results file.
module;
#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <initializer_list>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

module cubist.bench.harness;

import cubist.files;

namespace cubist::bench {
namespace {

using detail::concat;
using Json = nlohmann::ordered_json;

Workload parse_row(const Json& row, const std::string& where) {
  if (!row.is_object()) {
    throw InputError(concat(where, " must be an object"));
  }
  Workload workload;
  for (auto field = row.begin(); field != row.end(); ++field) {
    if (field->is_string()) {
      workload.words[field.key()] = field->get<std::string>();
    } else if (field->is_boolean()) {
      workload.numbers[field.key()] = field->get<bool>() ? 1 : 0;
    } else if (field->is_number_unsigned() && field->get<i64>() > 0 &&
               field->get<i64>() < i64{1} << 31) {
      workload.numbers[field.key()] = field->get<i64>();
    } else {
      throw InputError(concat(where, ": '", field.key(),
                              "' must be text, true, false or a whole number from 1 to 2^31 - 1"));
    }
  }
  workload.name = workload.word("name");
  workload.group = workload.word("group");
  workload.op = workload.word("op");
  if (workload.name.empty() || workload.group.empty() || workload.op.empty()) {
    throw InputError(concat(where, " needs a name, a group and an op"));
  }
  return workload;
}

Json parse_file(const std::string& path) {
  std::ifstream file(path);
  if (!file || std::filesystem::is_directory(path)) {
    throw InputError(concat("cannot read ", path, ": ", std::strerror(file ? EISDIR : errno)));
  }
  try {
    return Json::parse(file);
  } catch (const Json::exception& error) {
    throw InputError(concat(path, " is not JSON: ", error.what()));
  }
}

Json to_row(const Result& result) {
  Json row{{"name", result.name},     {"group", result.group}, {"us", nullptr},
           {"peers", Json::object()}, {"ratio", nullptr},      {"error", nullptr}};
  for (const Timing& timing : result.timings) {
    if (timing.side == Side::peer) {
      row["peers"][timing.name] = timing.us;
      continue;
    }
    const std::string prefix = timing.side == Side::ours ? "" : timing.name + "_";
    row[prefix + "us"] = timing.us;
    row[prefix + "ratio"] = result.ratio(timing);
    if (result.ceiling && result.fastest(Side::peer) != nullptr) {
      row[prefix + "peer_ratio"] = result.fastest(Side::peer)->us / timing.us;
    }
    row[prefix + "error"] = timing.accuracy.error;
    row[prefix + "worst"] = timing.accuracy.worst;
    row[prefix + "accurate"] = result.is_accurate(timing);
  }
  if (const Timing* peer = result.fastest(Side::peer)) {
    row["peer_error"] = peer->accuracy.error;
    row["peer_worst"] = peer->accuracy.worst;
  }
  if (!result.skipped.empty()) {
    row["skipped"] = result.skipped;
  }
  if (!result.notes.empty()) {
    row["notes"] = result.notes;
  }
  return row;
}

}  // namespace

i64 Workload::number(const std::string& field, std::optional<i64> otherwise) const {
  if (const auto found = numbers.find(field); found != numbers.end()) {
    return found->second;
  }
  if (!otherwise || words.contains(field)) {
    throw InputError(concat("row '", name, "' needs a number '", field, "'"));
  }
  return *otherwise;
}

std::string Workload::word(const std::string& field) const {
  const auto found = words.find(field);
  return found == words.end() ? "" : found->second;
}

void Workload::allow_only(const std::vector<std::string_view>& fields) const {
  const auto check = [&](const auto& given) {
    for (const auto& [field, value] : given) {
      const bool is_common =
          field == "name" || field == "group" || field == "op" || field == "dtype";
      if (!is_common && std::ranges::count(fields, field) == 0) {
        throw InputError(concat("the benchmark of ", op, " has no '", field, "'"));
      }
    }
  };
  check(numbers);
  check(words);
}

DType Workload::dtype() const {
  const std::optional<DType> type = parse_dtype(word("dtype"));
  if (!type) {
    throw InputError(concat("row '", name, "' has the unknown dtype '", word("dtype"), "'"));
  }
  return *type;
}

std::vector<Workload> read_workloads(const std::string& path,
                                     const std::vector<std::string>& only) {
  const Json rows = parse_file(path);
  if (!rows.is_array()) {
    throw InputError(concat(path, " must hold an array of rows"));
  }
  std::vector<Workload> workloads;
  for (const Json& row : rows) {
    workloads.push_back(parse_row(row, concat("row ", workloads.size() + 1, " of ", path)));
  }
  const auto matches = [](const Workload& workload, const std::string& word) {
    return workload.name == word || workload.group == word;
  };
  for (const std::string& word : only) {
    if (std::ranges::none_of(workloads, [&](const Workload& row) { return matches(row, word); })) {
      throw InputError(concat(path, " has no row or group named '", word, "'"));
    }
  }
  std::erase_if(workloads, [&](const Workload& row) {
    return !only.empty() &&
           std::ranges::none_of(only, [&](const std::string& word) { return matches(row, word); });
  });
  return workloads;
}

void write_results(const std::string& path, const std::vector<Result>& results) {
  Json rows = Json::array();
  for (const Result& result : results) {
    rows.push_back(to_row(result));
  }
  const std::string text = rows.dump(1) + '\n';
  try {
    if (!std::filesystem::exists(path) || std::filesystem::is_regular_file(path)) {
      detail::replace_file(path, text);
    } else if (!(std::ofstream(path) << text << std::flush)) {  // a device or a pipe
      throw InputError(std::strerror(errno));
    }
  } catch (const InputError& error) {
    throw InputError(concat("cannot write ", path, ": ", error.what()));
  }
}

}  // namespace cubist::bench
