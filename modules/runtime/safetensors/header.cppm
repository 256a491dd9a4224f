// The JSON at the start of a safetensors file, and the header of a .npy file.
module;
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

export module cubist.safetensors.header;

import cubist.base;

export namespace cubist::detail::safetensors {

/// The format's own limit.
constexpr i64 max_header_bytes = 100'000'000;

struct Entry {
  std::string dtype;  ///< as the format spells it; Cubist need not have it
  std::vector<i64> shape;
  i64 begin = 0;  ///< in bytes, from the end of the header
  i64 end = 0;
  bool is_column_major = false;  ///< only a .npy file has these two
  bool is_big_endian = false;
};

struct Header {
  std::map<std::string, Entry> entries;
  std::map<std::string, std::string> metadata;
};

/// Throws an `InputError` unless the entries are well formed, and tile `data_bytes` exactly.
Header parse_header(std::string_view text, i64 data_bytes);

/// Padded, so that the data starts at a multiple of 8 bytes.
std::string print_header(const Header& header);

/// Where the text of a .npy file's header lies. The data follows it.
struct NpyHeaderSpan {
  i64 begin = 0;
  i64 end = 0;
};

NpyHeaderSpan npy_header_span(std::string_view head, i64 file_bytes);

/// Throws unless the array takes `data_bytes` exactly.
Entry parse_npy_header(std::string_view text, i64 data_bytes);

/// Nothing, past 2^63 - 1.
std::optional<i64> dense_bytes(DType dtype, const std::vector<i64>& shape);

std::optional<DType> dtype_spelled(std::string_view spelling);
std::optional<std::string_view> spelling_of(DType dtype);

/// A file's text, made short and safe for a one-line message.
std::string excerpt(std::string_view text);

}  // namespace cubist::detail::safetensors
