// Values as people type them. Each function throws an `InputError` that says what it expected.
module;
#include <string>
#include <vector>

export module cubist.command.spellings;

import cubist.base;

export namespace cubist::cli {

/// "4096", "4,096", "4_096", "4k", "4.096e3", "2^12" or "0x1000".
i64 parse_integer(const std::string& text, i64 least, i64 most);

/// "3,5", "3x5" or "(3, 5)".
std::vector<i64> parse_integers(const std::string& text, i64 least, i64 most);

/// A number that f32 holds as a finite value.
f32 parse_real(const std::string& text);

/// Whether `parse_real` gives that very number.
bool is_exact_in_f32(const std::string& text);

/// Cubist's name, or that of NumPy, PyTorch, safetensors or C.
DType parse_element_type(const std::string& text);

/// A compute capability, a card or a generation.
Target parse_architecture(const std::string& text);

/// The one of `choices` that `text` is, in any case, or is another word for.
std::string parse_choice(const std::string& text, const std::vector<std::string>& choices);

struct DeviceChoice {
  bool is_simulator = false;
  int ordinal = 0;  ///< of a GPU
};

DeviceChoice parse_device(const std::string& text);

}  // namespace cubist::cli
