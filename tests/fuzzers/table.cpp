// Any bytes, as a dispatch table, are refused with an `InputError`, or else give a table that can
// be used, and that is read back as it was written.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

import cubist.dispatch;

using namespace cubist;

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  DispatchTable table;
  try {
    table = DispatchTable::from_json({reinterpret_cast<const char*>(data), size});
  } catch (const InputError&) {
    return 0;
  }
  for (const TableEntry& entry : table.entries()) {
    TableKey neighbour = entry.key;
    std::ranges::fill(neighbour.shape, 7);
    static_cast<void>(describe(entry));
    static_cast<void>(table.pick_nearest(neighbour));
    if (table.find(entry.key) != &entry) {
      std::abort();
    }
  }
  if (!std::ranges::equal(DispatchTable::from_json(table.to_json()).entries(), table.entries())) {
    std::abort();
  }
  return 0;
}
