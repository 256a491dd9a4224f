module;
#include <string>
#include <utility>
#include <vector>

module cubist.ir;

namespace cubist::ir {

LocationId Locations::add(Location location) {
  entries_.push_back(std::move(location));
  return static_cast<LocationId>(entries_.size() - 1);
}

const Location& Locations::operator[](LocationId id) const {
  return entries_.at(index(id));
}

std::vector<Location> Locations::chain(LocationId id) const {
  std::vector<Location> locations;
  while (id != LocationId::unknown) {
    locations.push_back((*this)[id]);
    id = locations.back().caller;
  }
  return locations;
}

std::string Locations::describe(LocationId id) const {
  std::vector<std::string> lines;
  for (const Location& location : chain(id)) {
    const auto name_start = location.file.find_last_of('/') + 1;  // 0 without a folder
    lines.push_back(detail::concat(location.file.substr(name_start), ':', location.line));
  }
  return lines.empty() ? "an unknown line" : detail::join(lines, ", called from ");
}

}  // namespace cubist::ir
