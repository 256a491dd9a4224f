// Names and paths are the user's text, and must stay text in JSON and SVG.
module;
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

module cubist.inspect;

namespace cubist {

using nlohmann::json;

std::string json_string(std::string_view text) {
  return json(text).dump(-1, ' ', false, json::error_handler_t::replace);
}

std::string xml_text(std::string_view text) {
  const auto valid = json::parse(json_string(text)).get<std::string>();
  std::string escaped;
  for (const char c : valid) {
    if (c == '&') {
      escaped += "&amp;";
    } else if (c == '<') {
      escaped += "&lt;";
    } else if (c == '>') {
      escaped += "&gt;";
    } else {
      escaped += static_cast<unsigned char>(c) < ' ' ? ' ' : c;
    }
    // XML forbids these two, and has U+FFFD to stand for them.
    if (escaped.ends_with("\uFFFE") || escaped.ends_with("\uFFFF")) {
      escaped.back() = std::string_view("\uFFFD").back();
    }
  }
  return escaped;
}

}  // namespace cubist
