// What a checkpoint may be besides one safetensors file. Each failure is an `InputError` that gives
// the cause; the caller adds the path.
module;
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

export module cubist.safetensors.formats;

import cubist.base;

export namespace cubist::detail::safetensors {

enum class Format : u8 { safetensors, npy, index };

/// So much of a file's start tells its format.
constexpr i64 head_bytes = 512;

/// Throws for another kind of file, and says which. Bytes of no known kind count as safetensors.
Format format_of(std::string_view head);

/// The shard of each tensor, as a path that stays within the index's folder.
std::map<std::string, std::string> parse_index(std::string_view bytes);

/// The name of a folder's index, or else those of its .safetensors and .npy files.
struct FolderContents {
  std::optional<std::string> index;
  std::vector<std::string> files;
};

FolderContents list_checkpoint(const std::string& folder);

/// Those of `names`, which are sorted, that say how to decode the quantised tensor `name`: its
/// scales, zero points and the like.
std::vector<std::string> companions_of(const std::string& name, std::span<const std::string> names);

/// Whether a tensor of this name may be the scale or the zero point of some other.
bool is_scale_like(std::string name);

}  // namespace cubist::detail::safetensors
