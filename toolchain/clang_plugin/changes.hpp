// Which changes to host objects the open staged blocks refuse.
#pragma once

#include <clang/AST/DeclCXX.h>
#include <llvm/ADT/STLExtras.h>

#include <cstdint>
#include <vector>

#include "declarations.hpp"
#include "known_functions.hpp"
#include "objects.hpp"
#include "report.hpp"

namespace cubist::staging {

enum class Change : std::uint8_t {
  certain,
  assignment,  ///< which a Var, or a struct or container of them, passes on to the device
  exchange,    ///< a swap or a move, which a container does without touching its elements
  possible,    ///< by a function whose body is elsewhere
};

class Changes {
 public:
  Changes(Declarations& declarations, Objects& objects, Report& report)
      : declarations_(&declarations), objects_(&objects), report_(&report) {}

  /// Cubist's components were checked when they were built, and a user cannot mark them.
  bool is_in_users_code = true;

  void open_block(BlockKind kind, clang::SourceLocation place) {
    blocks_.push_back({.kind = kind, .place = place, .number = objects_->open_block()});
  }
  void close_block() { blocks_.pop_back(); }
  [[nodiscard]] bool is_in_block() const { return !blocks_.empty(); }
  Block& innermost_block() { return blocks_.back(); }

  Object* contents(const Operand& whole) {
    return objects_->contents(whole.object, declarations_->is_view(whole.type));
  }

  void change(const Operand& target, Change how, clang::SourceLocation place) {
    if (blocks_.empty() || target.object->birth >= blocks_.back().number || !is_in_users_code) {
      return;
    }
    const Makeup makeup = declarations_->makeup(target.type);
    const bool is_on_host = how == Change::certain ||
                            (how == Change::assignment && makeup.contained_handles) ||
                            (how == Change::exchange && makeup.container) ||
                            (makeup.host && (how != Change::possible || !makeup.is_staged()));
    // A role may hand what it makes to the roles after it, and an element function may collect.
    const bool hands_out =
        makeup.is_staged() && makeup.container && !declarations_->is_view(target.type);
    for (const Block& block : llvm::reverse(blocks_)) {
      const bool is_strict = block.kind == BlockKind::loop || block.kind == BlockKind::branch;
      if (is_on_host && target.object->birth < block.number && (is_strict || !hands_out)) {
        report_->change(place, target.object->variable, block);
        return;
      }
    }
  }

  void assign(const Operand& target, const Operand& source, clang::SourceLocation place) {
    change(target, Change::assignment, place);
    if (declarations_->is_view(target.type) && declarations_->is_view(source.type)) {
      target.object->contents = contents(source);
      target.object->function = Objects::inherited(source.object, &Object::function);
    } else if (declarations_->is_function_wrapper(target.type)) {
      target.object->hold(source.object, source.type);
    }
  }

  /// `self` is empty unless the function is a method.
  void by_unseen_function(const Operand& self, const Call& call) {
    if (blocks_.empty()) {
      return;
    }
    if (self.object != nullptr) {
      change_self(self, call);
    }
    change_arguments(call);
  }

  void by_standard_function(llvm::StringRef function, const Call& call) {
    if (blocks_.empty() || is_accessor(function)) {
      return;
    }
    if (function == "swap") {
      for (const Operand& argument : call.arguments) {
        change(argument, Change::exchange, call.place);
      }
    } else if (function == "exchange") {
      change(call.arguments.front(), Change::exchange, call.place);
    } else if (function.ends_with("inserter") || function.starts_with("erase")) {
      change(call.arguments.front(), Change::certain, call.place);
    } else if (const Written written = written_by(function); written != Written::none) {
      change_range(function, written, call);
    } else {
      change_arguments(call);
    }
  }

  /// Only a block that repeats expects the call to give a new result.
  void by_hidden_state(const Call& call) {
    for (const Block& block : llvm::reverse(blocks_)) {
      if (is_in_users_code &&
          (block.kind == BlockKind::loop || block.kind == BlockKind::element_function)) {
        report_->hidden_state(call.place, name_of(call.function), block);
        return;
      }
    }
  }

  /// One object stands for all that a container's pointers lead to. It is the youngest, so that a
  /// change is refused only if it would be for each of them.
  void put_in_container(const Operand& container, const Call& call) {
    const llvm::StringRef method = name_of(call.function);
    const bool adds = method.starts_with("push") || method.starts_with("emplace") ||
                      (method == "insert" && call.arguments.size() < 3);
    const clang::QualType type = Declarations::element_type(container.type);
    if (!adds || call.arguments.empty() || type.isNull() || !declarations_->is_view(type) ||
        !declarations_->is_view(call.arguments.back().type)) {
      return;
    }
    Object* element = contents(container);
    Object* target = contents(call.arguments.back());
    const Object* known = Objects::inherited(element, &Object::contents);
    if (known == nullptr || known->birth < target->birth) {
      element->contents = target;
    }
  }

 private:
  void change_self(const Operand& self, const Call& call) {
    const auto* method = llvm::cast<clang::CXXMethodDecl>(call.function);
    if (method->isConst() || method->isStatic() || is_accessor(method)) {
      return;
    }
    if (declarations_->author(method) != Author::system) {
      change(self, Change::possible, call.place);
    } else if (is_one_of(name_of(method), {"assign", "fill"})) {
      change(self, Change::assignment, call.place);
    } else {
      change(self, name_of(method) == "swap" ? Change::exchange : Change::certain, call.place);
    }
  }

  void change_range(llvm::StringRef algorithm, Written written, const Call& call) {
    const Operand* range = &call.arguments.front();
    if (written == Written::last) {
      for (const Operand& argument : call.arguments) {
        range = declarations_->is_view(argument.type) && !declarations_->is_callable(argument.type)
                    ? &argument
                    : range;
      }
    }
    const clang::QualType element = Declarations::element_type(range->type);
    // The adaptors of std::views have the names of algorithms.
    const bool is_adaptor = name_of(call.function->getReturnType()).ends_with("view");
    if (!element.isNull() && !element->isVoidType() && !is_adaptor) {
      const bool assigns = algorithm.starts_with("fill") || written == Written::last;
      change({contents(*range), element}, assigns ? Change::assignment : Change::exchange,
             call.place);
    }
  }

  /// Takes each mutable reference or pointer in the function's declaration at its word.
  void change_arguments(const Call& call) {
    const bool is_standard_swap =
        name_of(call.function) == "swap" && declarations_->author(call.function) == Author::system;
    for (const auto& [parameter, argument] :
         llvm::zip(call.function->parameters(), call.arguments)) {
      const clang::QualType type = parameter->getType();
      const clang::QualType target = type->getPointeeType();
      if (target.isNull() || target.isConstQualified() || target->isFunctionType()) {
        continue;
      }
      const clang::QualType written =
          written_parameter_type(call.function, parameter->getFunctionScopeIndex());
      if (type->isRValueReferenceType()) {
        if (declarations_->makeup(target).container && !declarations_->is_view(target) &&
            !target.isTriviallyCopyableType(call.function->getASTContext())) {
          change(argument, Change::exchange, call.place);
        }
      } else if (written->isLValueReferenceType()) {
        change(argument, is_standard_swap ? Change::exchange : Change::possible, call.place);
      } else if (written->isPointerType()) {
        change({contents(argument), target}, Change::possible, call.place);
      }
    }
  }

  Declarations* declarations_;
  Objects* objects_;
  Report* report_;
  std::vector<Block> blocks_;  ///< that are open
};

}  // namespace cubist::staging
