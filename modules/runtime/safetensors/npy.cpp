// The header of NumPy's .npy format, versions 1 to 3: a Python dictionary with three keys.
module;
#include <algorithm>
#include <array>
#include <charconv>
#include <cstddef>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

module cubist.safetensors.header;

import cubist.base;

namespace cubist::detail::safetensors {
namespace {

constexpr i64 max_npy_header_bytes = 1 << 16;

constexpr std::array<std::pair<std::string_view, DType>, 12> type_codes{{
    {"b1", DType::boolean},
    {"i1", DType::i8},
    {"i2", DType::i16},
    {"i4", DType::i32},
    {"i8", DType::i64},
    {"u1", DType::u8},
    {"u2", DType::u16},
    {"u4", DType::u32},
    {"u8", DType::u64},
    {"f2", DType::f16},
    {"f4", DType::f32},
    {"f8", DType::f64},
}};

/// Reads Python literals from left to right.
class Literals {
 public:
  explicit Literals(std::string_view text) : text_(text), rest_(text) {}

  bool take(std::string_view token) {
    skip_space();
    const bool found = rest_.starts_with(token);
    rest_.remove_prefix(found ? token.size() : 0);
    return found;
  }

  void require(bool is_right) const {
    if (!is_right) {
      throw InputError(
          concat("its .npy header is malformed, at byte ", text_.size() - rest_.size(), " of it"));
    }
  }

  /// Calls `item` for each of a bracket's items, after the last of which a comma may stand.
  void list(std::string_view open, std::string_view close, const auto& item) {
    require(take(open));
    while (!take(close)) {
      item();
      if (!take(",")) {
        return require(take(close));
      }
    }
  }

  std::string_view string() {
    const bool is_single = take("'");
    require(is_single || take("\""));
    const std::size_t end = rest_.find(is_single ? '\'' : '"');
    require(end != std::string_view::npos);
    return std::exchange(rest_, rest_.substr(end + 1)).substr(0, end);
  }

  bool boolean() {
    const bool is_true = take("True");
    require(is_true || take("False"));
    return is_true;
  }

  i64 extent() {
    skip_space();
    i64 value = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    require(error == std::errc{} && value >= 0);
    rest_.remove_prefix(end - rest_.data());
    take("L");  // Python 2's long integers
    return value;
  }

 private:
  void skip_space() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  }

  std::string_view text_;
  std::string_view rest_;
};

DType dtype_described(std::string_view descr) {
  const std::string_view code = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
  for (const auto& [known, dtype] : type_codes) {
    if (known == code) {
      return dtype;
    }
  }
  std::string_view what = "an unsupported type";
  if (code.starts_with('O')) {
    what = "pickled Python objects";
  } else if (code.starts_with('c')) {
    what = "complex numbers";
  } else if (code.starts_with('U') || code.starts_with('S')) {
    what = "strings";
  } else if (code.starts_with('V') || code == "f1") {
    what = "a type that the format cannot name, such as bfloat16 or fp8, which safetensors can";
  }
  throw InputError(concat("it is a .npy file of ", what, " (", excerpt(descr), ")"));
}

}  // namespace

NpyHeaderSpan npy_header_span(std::string_view head, i64 file_bytes) {
  constexpr std::size_t version_at = 6;
  constexpr std::size_t length_at = 8;
  u32 length = 0;
  if (head.size() < length_at + sizeof(length)) {
    throw InputError(concat("it is truncated: ", file_bytes, " bytes cannot hold a .npy header"));
  }
  const int version = static_cast<u8>(head[version_at]);
  if (version < 1 || version > 3) {
    throw InputError(
        concat("it is a .npy file of version ", version, ", and only 1 to 3 are known"));
  }
  const std::size_t length_bytes = version == 1 ? 2 : 4;
  std::memcpy(&length, head.substr(length_at).data(), length_bytes);
  if (length > max_npy_header_bytes) {
    throw InputError(concat("its .npy header takes ", length, " bytes, and the limit is ",
                            max_npy_header_bytes));
  }
  const auto begin = static_cast<i64>(length_at + length_bytes);
  if (begin + length > file_bytes) {
    throw InputError(concat("it is truncated: its .npy header takes ", length,
                            " bytes, and there are ", file_bytes - begin));
  }
  return {begin, begin + length};
}

Entry parse_npy_header(std::string_view text, i64 data_bytes) {
  std::optional<std::string_view> descr;
  std::optional<bool> fortran_order;
  std::optional<std::vector<i64>> shape;
  Literals literals(text);
  literals.list("{", "}", [&] {
    const std::string_view key = literals.string();
    literals.require(literals.take(":"));
    if (key == "descr") {
      if (literals.take("[")) {
        throw InputError(
            "it is a .npy file of records (a structured array); save each field alone");
      }
      descr = literals.string();
    } else if (key == "fortran_order") {
      fortran_order = literals.boolean();
    } else {
      literals.require(key == "shape");
      shape.emplace();
      literals.list("(", ")", [&] { shape->push_back(literals.extent()); });
    }
  });
  if (!descr || !fortran_order || !shape) {
    throw InputError("its .npy header needs a descr, a fortran_order and a shape");
  }
  const DType dtype = dtype_described(*descr);
  const std::optional<i64> needed = dense_bytes(dtype, *shape);
  if (!needed || *needed > data_bytes) {
    throw InputError(concat("it is truncated: its array takes ",
                            needed ? concat(*needed) : "over 2^63", " bytes, and there are ",
                            data_bytes));
  }
  if (*needed < data_bytes) {
    throw InputError(concat("it has ", data_bytes - *needed,
                            " bytes after its array; save each array to a file of its own"));
  }
  return {.dtype = std::string(*spelling_of(dtype)),
          .shape = *shape,
          .end = data_bytes,
          .is_column_major = *fortran_order,
          .is_big_endian = descr->starts_with('>')};
}

}  // namespace cubist::detail::safetensors
