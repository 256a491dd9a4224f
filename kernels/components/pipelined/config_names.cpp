// The names of pipeline configs. Dispatch tables store them, so a word never changes its meaning.
module;
#include <algorithm>
#include <array>
#include <charconv>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <system_error>

module cubist.kernels.components;

namespace cubist {
namespace {

using detail::concat;

/// A word that is followed by a member's value, in `unit`s.
struct NumberWord {
  std::string_view word;
  int PipelineConfig::* member;
  int unit = 1;
};

constexpr std::array<NumberWord, 7> number_words{{
    {"layers", &PipelineConfig::cluster_layers},
    {"splits", &PipelineConfig::splits},
    {"per-sm", &PipelineConfig::blocks_per_sm},
    {"step", &PipelineConfig::step_bytes, 128},
    {"stages", &PipelineConfig::stages},
    {"band", &PipelineConfig::band},
    {"cta-group", &PipelineConfig::cta_group},
}};

struct FlagWord {
  std::string_view word;
  bool PipelineConfig::* member;
};

constexpr std::array<FlagWord, 4> flag_words{{
    {"swapped", &PipelineConfig::swapped},
    {"ping-pong", &PipelineConfig::ping_pong},
    {"deferred", &PipelineConfig::defers_stores},
    {"stream-k", &PipelineConfig::stream_k},
}};

/// The limit keeps a config's own arithmetic from overflowing.
bool read_number(std::string_view text, int& number, int most) {
  const char* const first = text.data();
  const auto [end, error] = std::from_chars(first, first + text.size(), number);
  return error == std::errc{} && end == first + text.size() && number >= 1 && number <= most;
}

bool read_shape(std::string_view text, int& rows, int& columns, int most) {
  const auto cross = text.find('x');
  return cross != std::string_view::npos && read_number(text.substr(0, cross), rows, most) &&
         read_number(text.substr(cross + 1), columns, most);
}

/// Reads the word's argument from `rest`, if it has one.
bool read_word(const std::string& word, std::istringstream& rest, PipelineConfig& config) {
  if (const auto flag = std::ranges::find(flag_words, word, &FlagWord::word);
      flag != flag_words.end()) {
    config.*flag->member = true;
    return true;
  }
  if (word == "solo" || word == "trio") {
    config.consumers = word == "solo" ? 1 : 3;
    return true;
  }
  std::string argument;
  rest >> argument;
  constexpr int most_blocks = Target::max_cluster_size;
  if (word == "cluster") {
    return read_shape(argument, config.cluster_rows, config.cluster_columns, most_blocks);
  }
  if (word == "multicast") {  // a convolution's word for a cluster that shares the filters
    return read_number(argument, config.swapped ? config.cluster_columns : config.cluster_rows,
                       most_blocks);
  }
  const auto known = std::ranges::find(number_words, word, &NumberWord::word);
  int number = 0;
  if (known == number_words.end() || !read_number(argument, number, 1 << 16)) {
    return false;
  }
  config.*known->member = number * known->unit;
  return true;
}

}  // namespace

std::string describe(const PipelineConfig& config) {
  const bool multicasts = config.cluster_rows != 1 || config.cluster_columns != 1;
  std::string name = concat(
      config.tile_rows, "x", config.tile_columns, config.swapped ? " swapped" : "",
      config.consumers == 1 ? " solo" : "", config.consumers == 3 ? " trio" : "",
      config.ping_pong ? " ping-pong" : "",
      multicasts ? concat(" cluster ", config.cluster_rows, "x", config.cluster_columns) : "");
  for (const auto& [word, member, unit] : number_words) {
    if (config.*member != PipelineConfig{}.*member) {
      name += concat(" ", word, " ", config.*member / unit);
    }
  }
  return concat(name, config.defers_stores ? " deferred" : "", config.stream_k ? " stream-k" : "");
}

std::optional<PipelineConfig> parse_pipeline_config(const std::string& name) {
  std::istringstream words{name};
  std::string word;
  PipelineConfig config;
  if (!(words >> word) || !read_shape(word, config.tile_rows, config.tile_columns, 1024)) {
    return std::nullopt;
  }
  while (words >> word) {
    if (!read_word(word, words, config)) {
      return std::nullopt;
    }
  }
  return config;
}

}  // namespace cubist
