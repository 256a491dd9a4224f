// What a file is, from its first bytes.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <string>
#include <string_view>
#include <utility>

module cubist.safetensors.formats;

import cubist.base;
import cubist.files;
import cubist.safetensors.header;

namespace cubist::detail::safetensors {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view white_space = " \t\r\n";
constexpr std::string_view convert = "; save its tensors as safetensors";
constexpr std::string_view from_pytorch = "; save its tensors with safetensors.torch.save_file";
constexpr std::string_view unpack = "; unpack it first";

struct Signature {
  std::string_view magic;
  std::string_view kind;
  std::string_view remedy;
  std::size_t offset = 0;
};

constexpr std::array signatures{
    Signature{"GGUF", "a GGUF file", convert},
    Signature{"\x89HDF", "an HDF5 file", convert},
    Signature{"TFL3", "a TensorFlow Lite model", convert, 4},
    Signature{"\x80\x02", "a Python pickle, as from PyTorch's torch.save", from_pytorch},
    Signature{"\x80\x03", "a Python pickle", convert},
    Signature{"\x80\x04", "a Python pickle", convert},
    Signature{"\x80\x05", "a Python pickle", convert},
    Signature{"\x1F\x8B", "compressed with gzip", unpack},
    Signature{"\x28\xB5\x2F\xFD", "compressed with zstd", unpack},
    Signature{"\xFD\x37zXZ", "compressed with xz", unpack},
    Signature{"BZh", "compressed with bzip2", unpack},
    Signature{"ustar", "a tar archive", unpack, 257},
    Signature{"\0\0\0\0\0\0\0\0\0"sv, "zeros at its start, as after a download that did not finish",
              "; fetch it again"},
};

[[noreturn]] void refuse(std::string_view kind, std::string_view remedy) {
  throw InputError(concat("it is ", kind, remedy));
}

bool holds(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

/// A header's length can begin with any format's magic, so this is asked first.
bool starts_as_safetensors(std::string_view head) {
  u64 length = 0;
  if (head.size() <= sizeof(length)) {
    return false;
  }
  std::memcpy(&length, head.data(), sizeof(length));
  const char first = head[sizeof(length)];
  return length <= max_header_bytes && (first == '{' || holds(white_space, {&first, 1}));
}

/// A protocol buffer whose first field is a small `ir_version`, and whose next is a model's too.
bool starts_as_onnx(std::string_view head) {
  return head.size() > 2 && head[0] == '\x08' && head[1] > 0 && head[1] < 32 &&
         holds("\x12\x1A\x22\x28\x32\x3A\x42", head.substr(2, 1));
}

/// The name of its first member tells who wrote it.
[[noreturn]] void refuse_zip(std::string_view head) {
  if (holds(head, ".npy")) {
    refuse("a NumPy .npz archive", "; unzip it, and name the folder of its .npy files");
  }
  if (holds(head, ".pkl") || holds(head, "/data/") || holds(head, "/version")) {
    refuse("a PyTorch checkpoint (a zip of pickles)", from_pytorch);
  }
  refuse("a zip archive", unpack);
}

Format format_of_text(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(white_space), text.size()));
  if (text.starts_with('{')) {
    return Format::index;
  }
  if (text.starts_with("version https://git-lfs")) {
    refuse("a Git LFS pointer", "; fetch the file itself with `git lfs pull`");
  }
  if (text.starts_with('<')) {
    refuse("an HTML or XML page", "; download the file itself, not the page about it");
  }
  refuse("text, not a safetensors file", concat("; it starts with ", excerpt(text.substr(0, 40))));
}

}  // namespace

Format format_of(std::string_view head) {
  if (head.empty()) {
    refuse("empty", ", as if truncated");
  }
  if (starts_as_safetensors(head)) {
    return Format::safetensors;
  }
  if (head.starts_with("\x93NUMPY")) {
    return Format::npy;
  }
  if (head.starts_with("PK\x03\x04") || head.starts_with("PK\x05\x06")) {
    refuse_zip(head);
  }
  for (const auto& [magic, kind, remedy, offset] : signatures) {
    if (head.substr(std::min(offset, head.size())).starts_with(magic)) {
      refuse(kind, remedy);
    }
  }
  if (starts_as_onnx(head)) {
    refuse("an ONNX model", convert);
  }
  const std::string text = as_utf8(head);
  const bool is_text = std::ranges::all_of(text, [](char byte) {
    return static_cast<u8>(byte) >= ' ' || holds(white_space, {&byte, 1});
  });
  // One byte of a header's length may be a letter.
  return is_text && head.size() > 1 ? format_of_text(text) : Format::safetensors;
}

}  // namespace cubist::detail::safetensors
