// The names that a generated library may give its functions. C has one namespace, and a linker
// takes the first definition that it meets, so a name that is taken would replace another function.
module;
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <set>
#include <string>
#include <string_view>

module cubist.cuda:symbols;

import cubist.ir;
import :c_api;
import :text;

namespace cubist::cuda {

bool is_listed(std::string_view name, std::string_view words) {
  return std::ranges::count(split(words, " "), name) != 0;
}

/// Asks the C library of this machine, whose exports are too many to list.
bool c_library_exports(const std::string& name) {
  static const std::array libraries = {
      dlopen("libc.so.6", RTLD_LAZY), dlopen("libm.so.6", RTLD_LAZY),
      dlopen("libdl.so.2", RTLD_LAZY), dlopen("libpthread.so.0", RTLD_LAZY),
      dlopen("librt.so.1", RTLD_LAZY)};
  return std::ranges::any_of(libraries, [&](void* library) {
    return library != nullptr && dlsym(library, name.c_str()) != nullptr;
  });
}

/// What that cannot find: functions that are linked statically, or that only newer releases have.
bool is_unexported_c_function(std::string_view name) {
  constexpr std::string_view math =
      "acospi asinpi atan2pi atanpi compoundn cospi exp10m1 exp2m1 fmaximum fminimum log10p1 "
      "log2p1 logp1 pown powr rootn rsqrt sinpi tanpi";
  const bool has_suffix = name.ends_with('f') || name.ends_with('l');
  return is_listed(name, math) ||
         (has_suffix && is_listed(name.substr(0, name.size() - 1), math)) ||
         name.starts_with("pthread_") || name.starts_with("stdc_") ||
         is_listed(name,
                   "arc4random at_quick_exit atexit free_aligned_sized free_sized fstat fstatat "
                   "lstat memalignment memset_explicit mknod mknodat stat strlcat strlcpy");
}

/// Macros and types of the headers that the generated files, or most of their callers, include.
bool is_in_c_headers(std::string_view name) {
  const auto is_integer_name = [&](std::string_view start, std::string_view end) {
    return name.starts_with(start) && name.ends_with(end) && name.size() > start.size() &&
           (is_digit(name[start.size()]) || name[start.size()] == '_');
  };
  for (const std::string_view end : {"_MAX", "_MIN", "_C", "_WIDTH"}) {
    if (is_integer_name("INT", end) || is_integer_name("UINT", end)) {
      return true;
    }
  }
  return is_integer_name("int", "_t") || is_integer_name("uint", "_t") ||
         name.starts_with("RTLD_") || name.starts_with("PTHREAD_") ||
         is_listed(name,
                   "BUFSIZ EOF FILE INFINITY NAN NULL SIZE_MAX alloca clock_t fpclassify fpos_t "
                   "intmax_t intptr_t isfinite isgreater isgreaterequal isless islessequal "
                   "islessgreater isnormal isunordered max_align_t off_t pid_t ptrdiff_t signbit "
                   "ssize_t std time_t uintmax_t uintptr_t unreachable va_arg va_copy va_end "
                   "va_list va_start");
}

/// NVIDIA's functions are a prefix and then a capital letter, as `cuInit` and `cudaMalloc` are.
bool is_cuda_name(std::string_view name) {
  if (name.ends_with("_last_error") || name.ends_with("_signature")) {
    return false;  // so that a library may be called cuKernels
  }
  return std::ranges::any_of(split("cu cuda nvrtc", " "), [&](std::string_view prefix) {
    return name.starts_with(prefix) && name.size() > prefix.size() && name[prefix.size()] >= 'A' &&
           name[prefix.size()] <= 'Z';
  });
}

bool is_cubist_name(const std::string& name) {
  const auto declares = [&](std::string_view text) {
    return text.find(concat(' ', name, '(')) != std::string_view::npos ||
           text.find(concat(' ', name, ';')) != std::string_view::npos;
  };
  return name.starts_with("cbt_") || name.starts_with("CBT_") || name.starts_with("CUBIST_") ||
         (name.starts_with("cubist_") &&
          (declares(tensor_declarations) || declares(type_declarations)));
}

/// Who has taken a name; empty if nobody has.
std::string_view owner_of(const std::string& name) {
  if (is_cubist_name(name)) {
    return "Cubist's C API";
  }
  if (is_cuda_name(name)) {
    return "CUDA";
  }
  if (c_library_exports(name) || is_unexported_c_function(name)) {
    return "the C library";
  }
  return is_reserved(name) || is_in_c_headers(name) ? "C, C++ or Cubist" : "";
}

/// Adds a name to a library's `symbols`, or throws an `InputError`.
void claim_symbol(std::set<std::string>& symbols, const std::string& name) {
  const auto is_letter = [](char c) { return is_alphanumeric(c) || c == '_'; };
  if (name.empty() || is_digit(name[0]) || name[0] == '_' ||
      !std::ranges::all_of(name, is_letter)) {
    throw InputError(concat("cannot export ", string_literal(name),
                            ": a name is a letter, then letters, digits and underscores"));
  }
  if (const std::string_view owner = owner_of(name); !owner.empty()) {
    throw InputError(concat("cannot export \"", name, "\": ", owner, " has taken that name; give ",
                            "exports.add another, such as \"my_", name, '"'));
  }
  if (!symbols.insert(name).second) {
    throw InputError(
        concat("the library would have two functions called ", name, "; rename an export"));
  }
}

}  // namespace cubist::cuda
