// The names under which quantisers save a tensor's scales.
module;
#include <algorithm>
#include <array>
#include <cctype>
#include <span>
#include <string>
#include <string_view>
#include <vector>

module cubist.safetensors.formats;

namespace cubist::detail::safetensors {
namespace {

constexpr std::array decoding_words{"scale",  "scaling", "zero",  "offset",
                                    "absmax", "SCB",     "g_idx", "quant_"};

/// These belong to a layer's operands and results, which are not quantised here.
constexpr std::array activation_words{"input",   "output",  "act",      "bias",      "q_scale",
                                      "k_scale", "v_scale", "kv_cache", "prob_scale"};

bool has_any(std::string_view text, std::span<const char* const> words) {
  return std::ranges::any_of(
      words, [&](const char* word) { return text.find(word) != std::string_view::npos; });
}

}  // namespace

bool is_scale_like(std::string name) {
  constexpr std::array words{"scale", "scaling", "absmax", "amax", "scb", "zero_point", "qzeros"};
  std::ranges::transform(name, name.begin(), [](unsigned char letter) {
    return static_cast<char>(std::tolower(letter));
  });
  return has_any(name, words);
}

std::vector<std::string> companions_of(const std::string& name,
                                       std::span<const std::string> names) {
  std::vector<std::string> found;
  const auto search = [&](const std::string& prefix, bool is_layer) {
    auto other = std::ranges::lower_bound(names, prefix);
    for (; other != names.end() && other->starts_with(prefix); ++other) {
      const std::string_view rest = std::string_view(*other).substr(prefix.size());
      const bool is_of_sublayer = is_layer && rest.find('.') != std::string_view::npos;
      if (!is_of_sublayer && has_any(rest, decoding_words) && !has_any(rest, activation_words)) {
        found.push_back(*other);
      }
    }
  };
  search(name + "_", false);
  search(name + ".", false);
  if (name == "weight" || name.ends_with(".weight")) {
    search(name.substr(0, name.rfind("weight")), true);
  }
  if (std::ranges::binary_search(names, "scale_" + name)) {
    found.push_back("scale_" + name);
  }
  std::ranges::sort(found);
  found.erase(std::ranges::unique(found).begin(), found.end());
  return found;
}

}  // namespace cubist::detail::safetensors
