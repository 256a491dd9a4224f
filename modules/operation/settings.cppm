// An operation's settings and sizes by name, as a command line, a graph or a file gives them.
module;
#include <concepts>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

export module cubist.operation.core:settings;

import cubist.runtime;

export namespace cubist::op {

/// A choice is its word. A whole number also serves as a real one, and as a list of equal ones.
using SettingValue = std::variant<bool, i64, f64, std::string, std::vector<i64>>;
using SettingValues = std::map<std::string, SettingValue>;

// Unless GCC 15 declares the map's special members here, it crashes on them in other files.
static_assert(std::semiregular<SettingValues>);

struct SettingInfo {
  enum class Kind : u8 { flag, integer, real, choice, integers };

  std::string name;
  std::string help;
  Kind kind = Kind::flag;
  i64 least = 0;  ///< of an integer, or of each in a list
  i64 most = 0;
  int count = 0;  ///< of a list
  std::vector<std::string> choices;
  bool is_required = false;
  std::optional<SettingValue> fallback;  ///< the default, unless the member is an empty optional
};

}  // namespace cubist::op

export namespace cubist::op::detail {

using cubist::detail::concat;
using cubist::detail::join;

/// One for each setting of a list, with a choice as its position.
using ListedValues = std::vector<std::optional<SettingValue>>;

/// Throws an `InputError` for a name that is unknown or missing, and for a value that does not fit.
ListedValues listed(const std::string& owner, std::span<const SettingInfo> infos,
                    const SettingValues& values);
SettingValues named(std::span<const SettingInfo> infos, const ListedValues& values);

/// A config's name, such as "threads 256 cluster 2 streaming", and the way back.
std::string config_name(std::span<const SettingInfo> infos, const ListedValues& values);
std::optional<ListedValues> parse_config(std::span<const SettingInfo> infos,
                                         const std::string& name);

/// Gives each its default, and refuses a choice that has no words.
std::vector<SettingInfo> with_defaults(std::vector<SettingInfo> infos, const ListedValues& values);

std::vector<std::string> words_of(const std::string& text);

}  // namespace cubist::op::detail
