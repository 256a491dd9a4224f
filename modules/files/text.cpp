// Text that people edit: its encoding, and the place of a fault in it.
module;
#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

module cubist.files;

import cubist.base;

namespace cubist::detail {
namespace {

using Json = nlohmann::json;

/// Takes every value, and keeps the parser's complaint.
class FaultFinder final : public Json::json_sax_t {
 public:
  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(i64 /*value*/) override { return true; }
  bool number_unsigned(u64 /*value*/) override { return true; }
  bool number_float(f64 /*value*/, const std::string& /*text*/) override { return true; }
  bool string(std::string& /*value*/) override { return true; }
  bool binary(Json::binary_t& /*bytes*/) override { return true; }
  bool key(std::string& /*key*/) override { return true; }
  bool start_object(std::size_t /*size*/) override { return true; }
  bool end_object() override { return true; }
  bool start_array(std::size_t /*size*/) override { return true; }
  bool end_array() override { return true; }

  bool parse_error(std::size_t bytes_read, const std::string& /*token*/,
                   const Json::exception& error) override {
    offset = bytes_read - 1;
    // Its text is "[id] where - why; last read: 'token'", and the token may be any bytes.
    const std::string_view text = error.what();
    const std::size_t dash = text.find(" - ");
    const std::string_view why =
        dash == std::string_view::npos ? "a number is out of range" : text.substr(dash + 3);
    reason = why.substr(0, why.find("; last read"));
    return false;
  }

  std::size_t offset = 0;
  std::string reason;
};

}  // namespace

std::string as_utf8(std::string_view bytes) {
  const bool is_little = bytes.starts_with("\xFF\xFE");
  if (!is_little && !bytes.starts_with("\xFE\xFF")) {
    return std::string(bytes.substr(bytes.starts_with("\xEF\xBB\xBF") ? 3 : 0));
  }
  std::u16string units;
  for (std::size_t i = 2; i + 1 < bytes.size(); i += 2) {
    const auto high = static_cast<u8>(bytes[is_little ? i + 1 : i]);
    const auto low = static_cast<u8>(bytes[is_little ? i : i + 1]);
    units += static_cast<char16_t>(high << 8 | low);
  }
  try {
    return std::filesystem::path(units).string();  // the one converter that is not deprecated
  } catch (const std::filesystem::filesystem_error&) {
    return std::string(bytes);
  }
}

std::string place_in(std::string_view text, std::size_t offset) {
  const std::string_view before = text.substr(0, offset);
  const auto starts_character = [](char byte) { return (static_cast<u8>(byte) & 0xC0) != 0x80; };
  return concat("line ", std::ranges::count(before, '\n') + 1, ", column ",
                std::ranges::count_if(before.substr(before.rfind('\n') + 1), starts_character) + 1);
}

std::optional<std::string> json_fault(std::string_view text) {
  if (FaultFinder finder; !Json::sax_parse(text, &finder)) {
    return concat(place_in(text, finder.offset), ": ", finder.reason);
  }
  // The parser takes one for the end, and would drop the rest.
  if (const std::size_t zero = text.find('\0'); zero != std::string_view::npos) {
    return concat(place_in(text, zero), ": unexpected zero byte");
  }
  return std::nullopt;
}

}  // namespace cubist::detail
