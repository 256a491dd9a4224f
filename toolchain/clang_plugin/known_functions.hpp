// What the staging check knows of the functions whose bodies it does not read.
#pragma once

#include <clang/AST/DeclCXX.h>
#include <clang/AST/DeclTemplate.h>

#include <algorithm>
#include <cstdint>
#include <optional>

#include "declarations.hpp"
#include "report.hpp"

namespace cubist::staging {

/// The kind of block in which a function of the language runs the callables that it is given.
inline std::optional<BlockKind> block_opened_by(const clang::FunctionDecl* function) {
  const llvm::StringRef name = name_of(function);
  const auto* method = llvm::dyn_cast<clang::CXXMethodDecl>(function);
  const llvm::StringRef owner = method != nullptr ? name_of(method->getParent()) : "";
  const auto is = [&](llvm::StringRef type, std::initializer_list<llvm::StringRef> names) {
    return owner == type && is_one_of(name, names);
  };
  if (is("Scope", {"while_", "loop"}) || is("Ring", {"consume"})) {
    return BlockKind::loop;
  }
  if (is("Scope", {"if_", "switch_", "and_then", "or_else"}) || is("", {"case_", "in_leader"}) ||
      is("SlotLoads", {"load"})) {
    return BlockKind::branch;
  }
  if (is("", {"producer", "consumers"})) {
    return BlockKind::role;
  }
  if (is("RegisterTile", {"map", "for_each"}) || is("", {"map_lines"}) || is("Loop", {"map"})) {
    return BlockKind::element_function;
  }
  return std::nullopt;
}

/// Whether a method that is not const only gives access to the object.
inline bool is_accessor(const clang::CXXMethodDecl* method) {
  if (method->getOverloadedOperator() == clang::OO_Subscript ||
      is_one_of(name_of(method), {"begin", "end", "size", "empty", "front", "back", "data",
                                  "reserve", "shrink_to_fit", "lock", "unlock"})) {
    return true;
  }
  const auto is_const = [](const clang::NamedDecl* overload) {
    const auto* other = llvm::dyn_cast_or_null<clang::CXXMethodDecl>(overload->getAsFunction());
    return other != nullptr && other->isConst();
  };
  return llvm::any_of(method->getParent()->lookup(method->getDeclName()), is_const);
}

/// Whether a standard function takes a mutable reference only to give access to the object.
inline bool is_accessor(llvm::StringRef function) {
  return is_one_of(function, {"get", "get_if", "begin", "end", "rbegin", "rend", "data", "size",
                              "ref", "tie", "addressof", "__addressof", "as_const", "forward"});
}

/// Whether it is one of the C library's functions whose next result depends on the calls before.
inline bool has_hidden_state(const clang::FunctionDecl* function) {
  return is_one_of(name_of(function), {"rand", "random", "drand48", "lrand48", "mrand48", "strtok",
                                       "getchar", "scanf", "clock"}) &&
         function->isExternC();
}

inline bool constructs_from_arguments(llvm::StringRef function) {
  return function.contains("emplace") ||
         is_one_of(function, {"make_unique", "make_shared", "make_optional", "construct_at"});
}

/// Whether a standard algorithm gives its callable a reference to each element of its first range.
inline bool calls_on_elements(llvm::StringRef algorithm) {
  return is_one_of(algorithm, {"for_each", "for_each_n", "transform", "all_of", "any_of", "none_of",
                               "find_if", "find_if_not", "count_if", "copy_if"});
}

/// Which of a standard algorithm's ranges and iterators it writes through.
enum class Written : std::uint8_t { none, first, last };

inline Written written_by(llvm::StringRef algorithm) {
  if (is_one_of(algorithm,
                {"fill",      "fill_n",      "generate",     "generate_n",       "iota",
                 "sort",      "stable_sort", "partial_sort", "nth_element",      "reverse",
                 "rotate",    "shuffle",     "replace",      "replace_if",       "remove",
                 "remove_if", "unique",      "partition",    "stable_partition", "next_permutation",
                 "iter_swap", "swap_ranges", "shift_left",   "prev_permutation", "shift_right",
                 "make_heap", "push_heap",   "pop_heap"})) {
    return Written::first;
  }
  return is_one_of(algorithm, {"copy", "copy_n", "copy_if", "copy_backward", "move", "transform",
                               "reverse_copy", "rotate_copy", "partial_sum", "inclusive_scan",
                               "exclusive_scan", "adjacent_difference"})
             ? Written::last
             : Written::none;
}

/// A parameter's type as it is written, which tells `T&` from a `T&&` that was given an lvalue.
inline clang::QualType written_parameter_type(const clang::FunctionDecl* function, unsigned index) {
  if (const clang::FunctionTemplateDecl* primary = function->getPrimaryTemplate()) {
    function = primary->getTemplatedDecl();
  }
  return function->getParamDecl(std::min(index, function->getNumParams() - 1))
      ->getType()
      .getNonPackExpansionType();
}

}  // namespace cubist::staging
