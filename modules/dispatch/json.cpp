// A table as a file.
module;
// Each value keeps its place in the text, for messages.
#define JSON_DIAGNOSTIC_POSITIONS 1

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <istream>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module cubist.dispatch;

import cubist.files;

namespace cubist {
namespace {

using detail::concat;
using Json = nlohmann::json;

constexpr i64 largest_file_bytes = i64{64} << 20;

/// A value that no table has.
struct Misfit {
  std::size_t offset;
  std::string reason;
};

[[noreturn]] void refuse(const Json& value, const auto&... reason) {
  throw Misfit{value.start_pos(), concat(reason...)};
}

const Json& field(const Json& object, const char* name, bool (Json::*is_fit)() const noexcept) {
  const auto found = object.find(name);
  if (found == object.end()) {
    refuse(object, "\"", name, "\" is missing from this ", object.type_name());
  }
  if (!((*found).*is_fit)()) {
    refuse(*found, "\"", name, "\" is of the wrong type");
  }
  return *found;
}

std::string text(const Json& object, const char* name) {
  return field(object, name, &Json::is_string).get<std::string>();
}

f64 amount(const Json& object, const char* name) {
  const Json& number = field(object, name, &Json::is_number);
  const auto value = number.get<f64>();
  if (!std::isfinite(value) || value < 0) {
    refuse(number, "\"", name, "\" is negative");
  }
  return value;
}

template <class Integer>
Integer whole(const Json& number, const char* name) {
  if (!number.is_number_unsigned() || !std::in_range<Integer>(number.get<u64>())) {
    refuse(number, "\"", name, "\" is out of range");
  }
  return number.get<Integer>();
}

Standing standing_of(const Json& score) {
  const std::string name = text(score, "standing");
  for (int number = 0; number <= static_cast<int>(Standing::hung); ++number) {
    if (name_of(static_cast<Standing>(number)) == name) {
      return static_cast<Standing>(number);
    }
  }
  refuse(score.at("standing"), "a \"standing\" is unknown");
}

Score read_score(const Json& object) {
  Score score{
      .name = text(object, "name"), .standing = standing_of(object), .code = text(object, "code")};
  if (score.standing == Standing::ranked) {
    score.us = amount(object, "us");
    score.error = amount(object, "error");
  } else {
    score.reason = text(object, "reason");
  }
  return score;
}

TableEntry read_entry(const Json& object) {
  const Json& size_class = field(object, "size_class", &Json::is_number);
  TableEntry entry{.key = {.card = text(object, "card"),
                           .kernel = text(object, "kernel"),
                           .candidate_set = text(object, "candidate_set"),
                           .variant = text(object, "variant"),
                           .size_class = SizeClass(whole<u32>(size_class, "size_class")),
                           .layout = text(object, "layout")}};
  for (const Json& size : field(object, "shape", &Json::is_array)) {
    entry.key.shape.push_back(whole<i64>(size, "shape"));
  }
  for (const Json& score : field(object, "scores", &Json::is_array)) {
    entry.scores.push_back(read_score(score));
  }
  return entry;
}

DispatchTable read_table(const Json& document) {
  const Json& version = field(document, "version", &Json::is_number);
  const auto given = whole<i64>(version, "version");
  if (given > DispatchTable::version) {
    throw InputError(concat("it is a table of version ", given,
                            ", and this release of Cubist knows only version ",
                            DispatchTable::version));
  }
  if (given != DispatchTable::version) {
    refuse(version, "there was never a version ", given);
  }
  DispatchTable table;
  for (const Json& entry : field(document, "entries", &Json::is_array)) {
    table.add(read_entry(entry));
  }
  return table;
}

/// Finds a key that an object has twice, of which the parser would keep only the last value.
class RepeatFinder final : public nlohmann::json_sax<Json> {
 public:
  explicit RepeatFinder(std::istream& text) : text_(&text) {}

  bool start_object(std::size_t /*size*/) override {
    keys_.emplace_back();
    return true;
  }

  bool key(std::string& name) override {
    if (!keys_.back().insert(name).second) {
      const auto closing_quote = static_cast<std::size_t>(text_->tellg()) - 1;
      throw Misfit{closing_quote, concat('"', name, "\" is in this object twice")};
    }
    return true;
  }

  bool end_object() override {
    keys_.pop_back();
    return true;
  }

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(f64 /*value*/, const std::string& /*text*/) override { return true; }
  bool string(std::string& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool start_array(std::size_t /*size*/) override { return true; }
  bool end_array() override { return true; }
  bool parse_error(std::size_t /*offset*/, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    return false;
  }

 private:
  std::istream* text_;
  std::vector<std::set<std::string>> keys_;
};

void check_keys_differ(const std::string& json) {
  std::istringstream text(json);
  RepeatFinder finder(text);
  Json::sax_parse(text, &finder);
}

void check_fields(const Json& object, const std::set<std::string_view>& kept) {
  for (const auto& [name, value] : object.items()) {
    if (!kept.contains(name)) {
      refuse(value, "the field \"", name, '"');
    }
  }
}

/// Refuses what `to_json` would not write again, in a document that is a table.
void check_nothing_is_lost(const Json& document) {
  check_fields(document, {"version", "entries"});
  DispatchTable earlier;
  for (const Json& entry : document.at("entries")) {
    check_fields(entry, {"card", "kernel", "candidate_set", "variant", "size_class", "shape",
                         "layout", "scores"});
    for (const Json& score : entry.at("scores")) {
      if (standing_of(score) == Standing::ranked) {
        check_fields(score, {"name", "standing", "code", "us", "error"});
      } else {
        check_fields(score, {"name", "standing", "code", "reason"});
      }
    }
    const std::size_t count = earlier.entries().size();
    earlier.add(read_entry(entry));
    if (earlier.entries().size() == count) {
      refuse(entry, "one of two entries for the same problem");
    }
  }
}

/// The table in a file that is to be rewritten, if there is one.
DispatchTable load_to_rewrite(const std::string& path) {
  if (::access(path.c_str(), F_OK) != 0) {
    return {};
  }
  const std::string text = detail::read_file(path, largest_file_bytes);
  DispatchTable table = DispatchTable::from_json(text);
  const std::string utf8 = detail::as_utf8(text);
  try {
    check_nothing_is_lost(Json::parse(utf8));
  } catch (const Misfit& misfit) {
    throw InputError(concat("rewriting it would lose ", misfit.reason, ", at ",
                            detail::place_in(utf8, misfit.offset),
                            "; remove that, or add to another table"));
  }
  return table;
}

/// Bytes that are not UTF-8, as in a compiler's message, must not cost the whole table.
std::string written(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string written(const Score& score) {
  const std::string outcome = score.standing == Standing::ranked
                                  ? concat(R"("us": )", written(Json(score.us)), R"(, "error": )",
                                           written(Json(score.error)))
                                  : concat(R"("reason": )", written(Json(score.reason)));
  return concat(R"(    {"name": )", written(Json(score.name)), R"(, "standing": ")",
                name_of(score.standing), R"(", )", outcome, R"(, "code": )",
                written(Json(score.code)), "}");
}

/// A line for each score, so that a shipped table can be read and compared.
std::string written(const TableEntry& entry) {
  const TableKey& key = entry.key;
  std::vector<std::string> scores;
  scores.reserve(entry.scores.size());
  for (const Score& score : entry.scores) {
    scores.push_back(written(score));
  }
  const auto member = [](const char* name, const Json& value) {
    return concat('"', name, "\": ", written(value), ",");
  };
  return concat("  {", member("card", key.card), " ", member("kernel", key.kernel), " ",
                member("candidate_set", key.candidate_set), "\n   ", member("variant", key.variant),
                " ", member("size_class", key.size_class.key()), " ", member("shape", key.shape),
                "\n   ", member("layout", key.layout), " \"scores\": [\n",
                detail::join(scores, ",\n"), "]}");
}

/// Adds the path to an error, and keeps its type.
auto naming(const char* verb, const std::string& path, const auto& work) {
  try {
    return work();
  } catch (const DamagedTable& error) {
    throw DamagedTable(concat("cannot ", verb, " ", path, ": ", error.what()));
  } catch (const InputError& error) {
    throw InputError(concat("cannot ", verb, " ", path, ": ", error.what()));
  }
}

}  // namespace

DispatchTable DispatchTable::from_json(std::string_view text) {
  constexpr const char* damaged = "it is not a dispatch table: ";
  const std::string utf8 = detail::as_utf8(text);
  const Json document = Json::parse(utf8, nullptr, false);
  if (document.is_discarded() || utf8.find('\0') != std::string::npos) {
    throw DamagedTable(concat(damaged, "it is not one whole JSON object, at ",
                              detail::json_fault(utf8).value_or("its start")));
  }
  try {
    check_keys_differ(utf8);
    return read_table(document);
  } catch (const Misfit& misfit) {
    throw DamagedTable(
        concat(damaged, "at ", detail::place_in(utf8, misfit.offset), ", ", misfit.reason));
  }
}

std::string DispatchTable::to_json() const {
  std::vector<std::string> entries;
  entries.reserve(entries_.size());
  for (const TableEntry& entry : entries_) {
    entries.push_back(written(entry));
  }
  return concat(R"({"version": )", version, ", \"entries\": [\n", detail::join(entries, ",\n"),
                "\n]}\n");
}

DispatchTable DispatchTable::load(const std::string& path) {
  return naming("read", path,
                [&] { return from_json(detail::read_file(path, largest_file_bytes)); });
}

void detail::check_mergeable(const std::string& path) {
  naming("update", path, [&] { load_to_rewrite(path); });
}

void DispatchTable::merge_into(const std::string& path) const {
  naming("update", path, [&] {
    const detail::FileLock lock(path);
    DispatchTable merged = load_to_rewrite(path);
    merged.add(*this);
    const std::string json = merged.to_json();
    if (std::ssize(json) > largest_file_bytes) {
      throw InputError(concat("it would pass the limit of ", largest_file_bytes, " bytes"));
    }
    from_json(json);  // a time that is not a number must not cost the entries already there
    detail::replace_file(path, json);
  });
}

}  // namespace cubist
