module;
#include <algorithm>
#include <bit>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

module cubist.safetensors;

import cubist.files;
import cubist.runtime;
import cubist.safetensors.formats;
import cubist.safetensors.header;

namespace cubist {

using detail::concat;
using detail::InputFile;
using detail::Replacement;
using namespace detail::safetensors;

namespace {

using detail::naming_file;
namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

/// The header's length comes first, in this many bytes.
constexpr i64 prefix_bytes = sizeof(u64);

std::string read_header_text(const InputFile& file) {
  if (file.size() < prefix_bytes) {
    throw InputError(concat("it is truncated: ", file.size(), " bytes cannot hold a header"));
  }
  u64 length = 0;
  file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length > max_header_bytes) {
    throw InputError(
        concat("it is not a safetensors file, nor of any kind known here: its first 8 bytes give a "
               "header of ",
               length, " bytes, and the limit is ", max_header_bytes));
  }
  if (static_cast<i64>(length) > file.size() - prefix_bytes) {
    throw InputError(concat("it is truncated: its header takes ", length, " bytes, and there are ",
                            file.size() - prefix_bytes));
  }
  return file.text(prefix_bytes, static_cast<i64>(length));
}

/// One file of tensors.
struct Shard {
  explicit Shard(const std::string& file_path) : path(file_path), file(file_path) {
    const std::string head = file.text(0, head_bytes);
    const Format format = format_of(head);
    if (format == Format::index) {
      throw InputError("it is JSON, not a file of tensors");
    }
    if (format == Format::npy) {
      const auto [begin, end] = npy_header_span(head, file.size());
      data_offset = end;
      header.entries.emplace(fs::path(path).stem().string(),
                             parse_npy_header(file.text(begin, end - begin), file.size() - end));
    } else {
      const std::string text = read_header_text(file);
      data_offset = prefix_bytes + std::ssize(text);
      header = parse_header(text, file.size() - data_offset);
    }
  }

  std::string path;
  InputFile file;
  i64 data_offset = 0;
  Header header;
};

/// The shard that holds a tensor.
struct Home {
  const Shard* shard = nullptr;
  const Shard* rival = nullptr;  ///< another with that name, where no index decides
};

std::string summary_of(const std::map<std::string, Home>& tensors) {
  constexpr std::size_t shown = 8;
  std::vector<std::string> names;
  for (const auto& [name, home] : tensors) {
    if (names.size() == shown) {
      names.push_back(concat("and ", tensors.size() - shown, " more"));
      break;
    }
    names.push_back(excerpt(name));
  }
  return names.empty() ? "none" : detail::join(names);
}

TensorView layout_of(const std::string& name, const Entry& entry) {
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

/// From the order of bytes and of axes that the file has.
Tensor in_native_order(Tensor stored, const Entry& entry) {
  if (entry.is_big_endian) {
    const std::span<std::byte> bytes = bytes_of(stored);
    const std::size_t width = size_of(stored.dtype());
    for (std::size_t start = 0; start < bytes.size(); start += width) {
      std::ranges::reverse(bytes.subspan(start, width));
    }
  }
  if (!entry.is_column_major || stored.size() == 0) {
    return stored;
  }
  Extents strides;
  i64 stride = 1;
  for (const i64 extent : stored.extents()) {
    strides.push_back(std::exchange(stride, stride * extent));
  }
  Tensor dense = allocate_on_host(stored.dtype(), stored.extents());
  copy_on_host(dense, TensorView(stored.data(), stored.dtype(), stored.extents(), strides));
  return dense;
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
  explicit State(std::string given) : path(std::move(given)) {
    if (std::error_code ignored; fs::is_directory(path, ignored)) {
      add_folder();
    } else if (format_of(InputFile(path).text(0, head_bytes)) == Format::index) {
      add_index(path);
    } else {
      add(path);
    }
  }

  const Shard& add(const std::string& file) {
    const auto [place, is_new] = shards.try_emplace(file, file);
    const Shard& shard = place->second;
    if (is_new) {
      metadata.insert(shard.header.metadata.begin(), shard.header.metadata.end());
      for (const auto& [name, entry] : shard.header.entries) {
        Home& home = tensors[name];
        (home.shard == nullptr ? home.shard : home.rival) = &shard;
      }
    }
    return shard;
  }

  const Shard& add_part(const fs::path& folder, const std::string& file) {
    try {
      return add(folder / file);
    } catch (const InputError& error) {
      throw InputError(concat("its file ", excerpt(file), ": ", error.what()));
    }
  }

  /// What a shard holds beyond the index's list is kept, since it may be a weight's scale.
  void add_index(const fs::path& index) {
    const auto weight_map = parse_index(detail::read_file(index, max_header_bytes));
    std::map<std::string, const Shard*> listed;
    for (const auto& [name, file] : weight_map) {
      const Shard& shard = add_part(index.parent_path(), file);
      if (!shard.header.entries.contains(name)) {
        throw InputError(concat("its index puts ", excerpt(name), " in ", excerpt(file),
                                ", which has no such tensor"));
      }
      listed.emplace(name, &shard);
    }
    for (const auto& [name, shard] : listed) {
      tensors[name] = {.shard = shard};
    }
  }

  void add_folder() {
    const FolderContents contents = list_checkpoint(path);
    if (contents.index) {
      try {
        add_index(fs::path(path) / *contents.index);
      } catch (const InputError& error) {
        throw InputError(concat(excerpt(*contents.index), ": ", error.what()));
      }
    }
    for (const std::string& file : contents.files) {
      add_part(path, file);
    }
  }

  [[nodiscard]] const Shard& shard_of(const std::string& name) const {
    const auto found = tensors.find(name);
    if (found == tensors.end()) {
      throw InputError(
          concat("it has no tensor ", excerpt(name), "; it has ", summary_of(tensors)));
    }
    const auto [shard, rival] = found->second;
    if (rival != nullptr) {
      throw InputError(concat("both ", shard->path, " and ", rival->path, " have a tensor ",
                              excerpt(name), "; name the file that you mean"));
    }
    return *shard;
  }

  std::string path;
  std::map<std::string, Shard> shards;  ///< by path
  std::map<std::string, Home> tensors;
  std::map<std::string, std::string> metadata;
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
  names.reserve(state_->tensors.size());
  for (const auto& [name, home] : state_->tensors) {
    names.push_back(name);
  }
  return names;
}

bool SafetensorsFile::contains(const std::string& name) const {
  return state_->tensors.contains(name);
}

const std::map<std::string, std::string>& SafetensorsFile::metadata() const {
  return state_->metadata;
}

TensorView SafetensorsFile::layout(const std::string& name) const {
  return naming_file("read", state_->path, [&] {
    return layout_of(name, state_->shard_of(name).header.entries.at(name));
  });
}

Tensor SafetensorsFile::read(const std::string& name) const {
  const TensorView shape = layout(name);
  Tensor tensor = allocate_on_host(shape.dtype(), shape.extents());
  const Shard& shard = state_->shard_of(name);
  const Entry& entry = shard.header.entries.at(name);
  naming_file("read", shard.path,
              [&] { shard.file.read(shard.data_offset + entry.begin, bytes_of(tensor)); });
  return in_native_order(std::move(tensor), entry);
}

void write_safetensors(const std::string& path, const std::map<std::string, TensorView>& tensors,
                       const std::map<std::string, std::string>& metadata) {
  naming_file("write", path, [&] { write(path, tensors, {.metadata = metadata}); });
}

}  // namespace cubist
