// The staging check's model of host objects: when each was made, and what it leads to.
#pragma once

#include <clang/AST/Decl.h>
#include <llvm/ADT/SmallVector.h>

#include <deque>
#include <limits>
#include <utility>

namespace cubist::staging {

/// An object's parts are made when they are first asked for.
struct Object {
  unsigned birth = 0;  ///< how many staged blocks had opened before it was made
  const clang::NamedDecl* variable = nullptr;  ///< that it is, or is a part of
  Object* original = nullptr;                  ///< that it is a copy of
  Object* contents = nullptr;  ///< what it points to, or one object for all of its elements
  llvm::SmallVector<std::pair<const clang::FieldDecl*, Object*>, 0> members;

  const clang::FunctionDecl* function = nullptr;  ///< that it is, or points to
  Object* callable = nullptr;                     ///< that a function wrapper holds
  clang::QualType callable_type;
  bool is_unrolled = false;  ///< a loop that repeats on the host

  void hold(Object* held, clang::QualType type) {
    callable = held;
    callable_type = type;
  }
};

/// An object, with the type of the expression that gave it.
struct Operand {
  Object* object = nullptr;
  clang::QualType type;
};

struct Call {
  const clang::FunctionDecl* function = nullptr;
  Object* self = nullptr;
  llvm::SmallVector<Operand, 4> arguments;
  Object* rest = nullptr;  ///< stands for each further argument
  clang::SourceLocation place;
  bool is_block = false;      ///< the function is the innermost staged block's body
  bool drops_result = false;  ///< nothing uses what it returns
};

class Objects {
 public:
  /// The birth of an object that any block may change.
  static constexpr unsigned exempt = std::numeric_limits<unsigned>::max();

  /// Gives the new block's number. It is above the birth of every object from outside the block.
  unsigned open_block() { return ++blocks_; }

  Object* make() { return make(blocks_); }

  Object* make(unsigned birth, const clang::NamedDecl* variable = nullptr) {
    return &all_.emplace_back(Object{.birth = birth, .variable = variable});
  }

  Object* copy(Object* original, const clang::NamedDecl* variable = nullptr) {
    Object* object = make(blocks_, variable);
    object->original = original;
    return object;
  }

  Object* pointer_to(Object* target) {
    Object* pointer = make();
    pointer->contents = target;
    pointer->function = target->function;
    return pointer;
  }

  /// For a reference member, the object that it refers to.
  Object* member(Object* whole, const clang::FieldDecl* field) {
    for (const auto& [known, part] : whole->members) {
      if (known == field) {
        return part;
      }
    }
    Object* original = whole->original != nullptr ? member(whole->original, field) : nullptr;
    Object* part = part_of(whole, original, field->getType()->isReferenceType());
    whole->members.emplace_back(field, part);
    return part;
  }

  void set_member(Object* whole, const clang::FieldDecl* field, Object* value) {
    whole->members.emplace_back(field, field->getType()->isReferenceType() ? value : copy(value));
  }

  Object* contents(Object* whole, bool is_view) {
    if (whole->contents == nullptr) {
      Object* original = whole->original != nullptr ? contents(whole->original, is_view) : nullptr;
      whole->contents = part_of(whole, original, is_view);
    }
    return whole->contents;
  }

  /// The first value that is set, in the object or in those that it is a copy of.
  template <class T>
  static T inherited(const Object* object, T Object::* property) {
    while (object->*property == T{} && object->original != nullptr) {
      object = object->original;
    }
    return object->*property;
  }

  /// Where an expression may give either, the one that more blocks must leave alone.
  static Object* older(Object* a, Object* b) {
    return a != nullptr && a->birth <= b->birth ? a : b;
  }

 private:
  Object* part_of(const Object* whole, Object* original, bool is_shared) {
    Object* part = original;
    if (original == nullptr || !is_shared) {
      part = make(whole->birth);
      part->original = original;
    }
    if (part->variable == nullptr) {
      part->variable = whole->variable;
    }
    return part;
  }

  std::deque<Object> all_;
  unsigned blocks_ = 0;
};

}  // namespace cubist::staging
