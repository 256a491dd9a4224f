// What a build reads from the user's sources: their text, and what they include and import.
module;
#include <cstddef>
#include <functional>
#include <string>
#include <vector>

module cubist.builder:sources;

namespace cubist::builder {

struct ModuleUnit {
  std::string name;  ///< such as "a" or "a:b"
  std::string path;  ///< empty if no file declares it
};

/// Refuses what is not a text file of a source's size.
std::string read_source(const std::string& path);

/// The `#include` lines of standard headers with which the text starts.
std::string leading_standard_includes(const std::string& text);

/// The offset just past `module NAME;`, or 0 if the text declares no module.
std::size_t end_of_module_declaration(const std::string& text);

/// Those that `text` imports, directly or not, each after its own imports. A module is the first
/// .cppm file in `folders` that declares it.
std::vector<ModuleUnit> imported_units(const std::string& text,
                                       const std::vector<std::string>& folders,
                                       const std::function<bool(const std::string&)>& is_packaged);

}  // namespace cubist::builder
