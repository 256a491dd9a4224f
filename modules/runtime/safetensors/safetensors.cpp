module;
#include <bit>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

module cubist.safetensors;

import cubist.files;
import cubist.runtime;
import cubist.safetensors.header;

namespace cubist {

using detail::concat;
using detail::InputFile;
using detail::Replacement;
using namespace detail::safetensors;

namespace {

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

/// The header's length comes first, in this many bytes.
constexpr i64 prefix_bytes = sizeof(u64);

auto naming_file(std::string_view verb, const std::string& path, auto action) {
  try {
    return action();
  } catch (const InputError& error) {
    throw InputError(concat("cannot ", verb, " ", path, ": ", error.what()));
  }
}

std::string read_header_text(const InputFile& file) {
  if (file.size() < prefix_bytes) {
    throw InputError(concat("it is truncated: ", file.size(), " bytes cannot hold a header"));
  }
  u64 length = 0;
  file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length > max_header_bytes) {
    throw InputError(concat("it is not a safetensors file: its header would take ", length,
                            " bytes, and the limit is ", max_header_bytes));
  }
  if (static_cast<i64>(length) > file.size() - prefix_bytes) {
    throw InputError(concat("it is truncated: its header takes ", length, " bytes, and there are ",
                            file.size() - prefix_bytes));
  }
  std::string text(length, ' ');
  file.read(prefix_bytes, std::as_writable_bytes(std::span(text)));
  return text;
}

std::string summary_of(const Header& header) {
  constexpr std::size_t shown = 8;
  std::vector<std::string> names;
  for (const auto& [name, entry] : header.entries) {
    if (names.size() == shown) {
      names.push_back(concat("and ", header.entries.size() - shown, " more"));
      break;
    }
    names.push_back(excerpt(name));
  }
  return names.empty() ? "none" : detail::join(names);
}

TensorView layout_in(const Header& header, const std::string& name) {
  const auto found = header.entries.find(name);
  if (found == header.entries.end()) {
    throw InputError(concat("it has no tensor ", excerpt(name), "; it has ", summary_of(header)));
  }
  const Entry& entry = found->second;
  const std::optional<DType> dtype = dtype_spelled(entry.dtype);
  if (!dtype) {
    throw InputError(concat(excerpt(name), " has the unsupported dtype ", excerpt(entry.dtype)));
  }
  if (entry.shape.size() > Extents::capacity) {
    throw InputError(concat(excerpt(name), " has ", entry.shape.size(), " axes, and the limit is ",
                            Extents::capacity));
  }
  return {nullptr, *dtype, entry.shape};
}

std::span<std::byte> bytes_of(const TensorView& dense) {
  return {static_cast<std::byte*>(dense.data()), static_cast<std::size_t>(dense.size_bytes())};
}

void write(const std::string& path, const std::map<std::string, TensorView>& tensors,
           Header header) {
  // With the widest elements first, every tensor is aligned for readers that map the file.
  std::multimap<int, std::string, std::greater<>> order;
  for (const auto& [name, tensor] : tensors) {
    order.emplace(size_of(tensor.dtype()), name);
  }
  i64 offset = 0;
  for (const auto& [width, name] : order) {
    const TensorView& tensor = tensors.at(name);
    const std::optional<std::string_view> spelling = spelling_of(tensor.dtype());
    if (!spelling) {
      throw InputError(
          concat(excerpt(name), " is ", name_of(tensor.dtype()), ", which the format lacks"));
    }
    header.entries[name] = {.dtype = std::string(*spelling),
                            .shape = {tensor.extents().begin(), tensor.extents().end()},
                            .begin = offset,
                            .end = offset + tensor.size_bytes()};
    offset += tensor.size_bytes();
  }
  const std::string text = print_header(header);
  const u64 length = text.size();

  Replacement file(path);
  file.append(std::as_bytes(std::span(&length, 1)));
  file.append(std::as_bytes(std::span(text)));
  for (const auto& [width, name] : order) {
    const TensorView& tensor = tensors.at(name);
    if (tensor.is_dense()) {
      file.append(bytes_of(tensor));
    } else {
      file.append(bytes_of(Device::simulator().upload(tensor)));
    }
  }
  file.commit();
}

}  // namespace

struct SafetensorsFile::State {
  explicit State(const std::string& file_path) : path(file_path), file(file_path) {
    const std::string text = read_header_text(file);
    data_offset = prefix_bytes + std::ssize(text);
    header = parse_header(text, file.size() - data_offset);
  }

  std::string path;
  InputFile file;
  i64 data_offset = 0;
  Header header;
};

SafetensorsFile::SafetensorsFile(const std::string& path)
    : state_(naming_file("read", path, [&] { return std::make_shared<State>(path); })) {}

SafetensorsFile::SafetensorsFile(const SafetensorsFile& other) = default;
SafetensorsFile::SafetensorsFile(SafetensorsFile&& other) noexcept = default;
SafetensorsFile& SafetensorsFile::operator=(const SafetensorsFile& other) = default;
SafetensorsFile& SafetensorsFile::operator=(SafetensorsFile&& other) noexcept = default;
SafetensorsFile::~SafetensorsFile() = default;

std::vector<std::string> SafetensorsFile::names() const {
  std::vector<std::string> names;
  names.reserve(state_->header.entries.size());
  for (const auto& [name, entry] : state_->header.entries) {
    names.push_back(name);
  }
  return names;
}

bool SafetensorsFile::contains(const std::string& name) const {
  return state_->header.entries.contains(name);
}

const std::map<std::string, std::string>& SafetensorsFile::metadata() const {
  return state_->header.metadata;
}

TensorView SafetensorsFile::layout(const std::string& name) const {
  return naming_file("read", state_->path, [&] { return layout_in(state_->header, name); });
}

Tensor SafetensorsFile::read(const std::string& name) const {
  const TensorView shape = layout(name);
  Tensor tensor = allocate_on_host(shape.dtype(), shape.extents());
  const i64 offset = state_->data_offset + state_->header.entries.at(name).begin;
  naming_file("read", state_->path, [&] { state_->file.read(offset, bytes_of(tensor)); });
  return tensor;
}

void write_safetensors(const std::string& path, const std::map<std::string, TensorView>& tensors,
                       const std::map<std::string, std::string>& metadata) {
  naming_file("write", path, [&] { write(path, tensors, {.metadata = metadata}); });
}

}  // namespace cubist
