module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module cubist.safetensors.header;

import cubist.base;

namespace cubist::detail::safetensors {
namespace {

using Json = nlohmann::json;

constexpr std::string_view metadata_key = "__metadata__";
constexpr int max_depth = 16;
constexpr std::size_t max_axes = 64;

constexpr std::array<std::pair<DType, std::string_view>, 15> spellings{{
    {DType::boolean, "BOOL"},
    {DType::i8, "I8"},
    {DType::i16, "I16"},
    {DType::i32, "I32"},
    {DType::i64, "I64"},
    {DType::u8, "U8"},
    {DType::u16, "U16"},
    {DType::u32, "U32"},
    {DType::u64, "U64"},
    {DType::e4m3, "F8_E4M3"},
    {DType::e5m2, "F8_E5M2"},
    {DType::f16, "F16"},
    {DType::bf16, "BF16"},
    {DType::f32, "F32"},
    {DType::f64, "F64"},
}};

/// Builds a header from the parser's events. With no JSON tree, a bad header is refused at its
/// first fault and costs no memory.
class HeaderReader final : public Json::json_sax_t {
 public:
  explicit HeaderReader(Header& header) : header_(header) {}

  bool null() override { return (depth_ == 1 && name_ == metadata_key) || unexpected(); }
  bool boolean(bool /*value*/) override { return unexpected(); }
  bool number_integer(i64 /*negative*/) override { return unexpected(); }
  bool number_float(f64 /*value*/, const std::string& /*text*/) override { return unexpected(); }
  bool binary(Json::binary_t& /*bytes*/) override { return unexpected(); }

  bool number_unsigned(u64 value) override {
    auto* list = depth_ == 3 ? list_field() : nullptr;
    if (list == nullptr || value > std::numeric_limits<i64>::max()) {
      return unexpected();
    }
    if ((*list)->size() == max_axes) {
      throw InputError(
          concat("the ", field_, " of ", excerpt(name_), " has over ", max_axes, " numbers"));
    }
    (*list)->push_back(static_cast<i64>(value));
    return true;
  }

  bool string(std::string& value) override {
    if (depth_ == 2 && name_ == metadata_key) {
      header_.metadata[field_] = std::move(value);
    } else if (depth_ == 2 && field_ == "dtype") {
      dtype_ = std::move(value);
    } else {
      return unexpected();
    }
    return true;
  }

  bool key(std::string& key) override {
    if (depth_ <= 2) {
      (depth_ == 1 ? name_ : field_) = std::move(key);
    }
    return true;
  }

  bool start_object(std::size_t /*size*/) override {
    return (depth_ < 2 || unexpected()) && enter();
  }

  bool start_array(std::size_t /*size*/) override {
    if (auto* list = depth_ == 2 ? list_field() : nullptr) {
      list->emplace();
    } else {
      unexpected();
    }
    return enter();
  }

  bool end_object() override {
    if (--depth_ == 1 && name_ != metadata_key) {
      add_entry();
    }
    return true;
  }

  bool end_array() override {
    --depth_;
    return true;
  }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    throw InputError(concat("its header is not valid JSON, at byte ", position, " of it"));
  }

 private:
  using List = std::optional<std::vector<i64>>;

  bool enter() {
    if (++depth_ > max_depth) {
      throw InputError(concat("its header nests more than ", max_depth, " deep"));
    }
    return true;
  }

  List* list_field() {
    if (name_ == metadata_key) {
      return nullptr;
    }
    if (field_ == "shape") {
      return &shape_;
    }
    return field_ == "data_offsets" ? &offsets_ : nullptr;
  }

  /// A value that the format has no place for is a fault, except in a tensor's unknown field.
  bool unexpected() {
    if (depth_ == 0) {
      throw InputError("its header is not a JSON object");
    }
    if (name_ == metadata_key) {
      throw InputError("its metadata does not map strings to strings");
    }
    if (depth_ == 1) {
      throw InputError(concat("the entry for ", excerpt(name_), " is not a JSON object"));
    }
    if (field_ == "dtype") {
      throw InputError(concat("the dtype of ", excerpt(name_), " is not a string"));
    }
    if (list_field() != nullptr) {
      throw InputError(concat("the ", field_, " of ", excerpt(name_),
                              " is not a list of whole numbers from 0 to 2^63 - 1"));
    }
    return true;
  }

  void add_entry() {
    if (!dtype_ || !shape_ || !offsets_ || offsets_->size() != 2) {
      throw InputError(concat(excerpt(name_), " needs a dtype, a shape and two data_offsets"));
    }
    Entry entry{.dtype = *std::exchange(dtype_, {}),
                .shape = *std::exchange(shape_, {}),
                .begin = offsets_->front(),
                .end = offsets_->back()};
    offsets_.reset();
    if (!header_.entries.emplace(name_, std::move(entry)).second) {
      throw InputError(concat("it has two tensors named ", excerpt(name_)));
    }
  }

  Header& header_;
  int depth_ = 0;
  std::string name_;   // the key at depth 1
  std::string field_;  // the key at depth 2
  std::optional<std::string> dtype_;
  List shape_;
  List offsets_;
};

void check_size(const std::string& name, const Entry& entry) {
  if (entry.begin > entry.end) {
    throw InputError(
        concat(excerpt(name), " ends at byte ", entry.end, ", before its start at ", entry.begin));
  }
  const std::optional<DType> dtype = dtype_spelled(entry.dtype);
  if (!dtype) {
    return;
  }
  const std::optional<i64> needed = dense_bytes(*dtype, entry.shape);
  if (needed != entry.end - entry.begin) {
    throw InputError(concat(excerpt(name), " is ", entry.dtype, "[", join(entry.shape),
                            "], which takes ", needed ? concat(*needed) : "over 2^63",
                            " bytes, but its data_offsets span ", entry.end - entry.begin));
  }
}

void check_tiling(const Header& header, i64 data_bytes) {
  std::multimap<std::pair<i64, i64>, std::string_view> ranges;
  for (const auto& [name, entry] : header.entries) {
    ranges.emplace(std::pair(entry.begin, entry.end), name);
  }
  i64 covered = 0;
  for (const auto& [range, name] : ranges) {
    if (range.second > data_bytes) {
      throw InputError(concat("it is truncated: ", excerpt(name), " ends at byte ", range.second,
                              " of the data, and there are ", data_bytes));
    }
    if (range.first != covered) {
      throw InputError(concat(excerpt(name), " starts at byte ", range.first,
                              ", but the data before it ends at ", covered));
    }
    covered = range.second;
  }
  if (covered != data_bytes) {
    throw InputError(concat("it has ", data_bytes - covered, " bytes after its last tensor"));
  }
}

}  // namespace

Header parse_header(std::string_view text, i64 data_bytes) {
  Header header;
  HeaderReader reader(header);
  Json::sax_parse(text, &reader);
  for (const auto& [name, entry] : header.entries) {
    check_size(name, entry);
  }
  check_tiling(header, data_bytes);
  return header;
}

std::string print_header(const Header& header) {
  Json json = Json::object();
  for (const auto& [name, entry] : header.entries) {
    if (name == metadata_key) {
      throw InputError(concat("the format reserves the name ", metadata_key));
    }
    json[name] = {
        {"dtype", entry.dtype}, {"shape", entry.shape}, {"data_offsets", {entry.begin, entry.end}}};
  }
  if (!header.metadata.empty()) {
    json[metadata_key] = header.metadata;
  }
  std::string text;
  try {
    text = json.dump();
  } catch (const Json::type_error&) {
    throw InputError("names and metadata must be UTF-8");
  }
  text.append(-text.size() % 8, ' ');
  if (text.size() > max_header_bytes) {
    throw InputError(concat("the header would take ", text.size(), " bytes, and the limit is ",
                            max_header_bytes));
  }
  return text;
}

std::optional<i64> dense_bytes(DType dtype, const std::vector<i64>& shape) {
  if (std::ranges::count(shape, 0) != 0) {
    return 0;
  }
  i64 bytes = size_of(dtype);
  for (const i64 extent : shape) {
    if (__builtin_mul_overflow(bytes, extent, &bytes)) {
      return std::nullopt;
    }
  }
  return bytes;
}

std::optional<DType> dtype_spelled(std::string_view spelling) {
  for (const auto& [dtype, known] : spellings) {
    if (known == spelling) {
      return dtype;
    }
  }
  return std::nullopt;
}

std::optional<std::string_view> spelling_of(DType dtype) {
  for (const auto& [known, spelling] : spellings) {
    if (known == dtype) {
      return spelling;
    }
  }
  return std::nullopt;
}

std::string excerpt(std::string_view text) {
  constexpr std::size_t limit = 80;
  const Json start = concat(text.substr(0, limit), text.size() > limit ? "..." : "");
  return start.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace cubist::detail::safetensors
