module;
#include <string>
#include <vector>

export module cubist.ir:location;

import cubist.base;

export namespace cubist::ir {

/// An index into `Program::locations`.
enum class LocationId : u32 { unknown = 0 };

/// A line of the kernel's C++. Lines inside the DSL itself are never recorded.
struct Location {
  std::string file;
  int line = 0;
  LocationId caller = LocationId::unknown;  ///< the line that called the helper holding this one
};

class Locations {
 public:
  LocationId add(Location location);
  const Location& operator[](LocationId id) const;

  /// The location and its callers, innermost first. Empty for an unknown one.
  [[nodiscard]] std::vector<Location> chain(LocationId id) const;

  /// "helper.cpp:8, called from kernel.cpp:21"
  [[nodiscard]] std::string describe(LocationId id) const;

 private:
  std::vector<Location> entries_{Location{}};
};

}  // namespace cubist::ir
