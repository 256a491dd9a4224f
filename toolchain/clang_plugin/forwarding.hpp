// Finds the user's constructor to which a standard function, such as `emplace_back` or
// `make_unique`, forwards its arguments.
#pragma once

#include <clang/AST/ExprCXX.h>
#include <llvm/ADT/DenseMap.h>
#include <llvm/ADT/DenseSet.h>
#include <llvm/ADT/STLExtras.h>

#include <utility>

#include "declarations.hpp"
#include "objects.hpp"

namespace cubist::staging {

class Forwarding {
 public:
  Forwarding(Declarations& declarations, Objects& objects)
      : declarations_(&declarations), objects_(&objects) {}

  /// The result has no function if there is no such constructor.
  Call construction_by(const Call& call) {
    found_ = {.self = objects_->make(), .place = call.place};
    for (const auto& [parameter, argument] :
         llvm::zip(parameters_of(call.function), call.arguments)) {
      forwarded_[parameter] = argument.object;
    }
    search_function(call.function);
    return std::move(found_);
  }

 private:
  static llvm::ArrayRef<clang::ParmVarDecl*> parameters_of(const clang::FunctionDecl* function) {
    function->hasBody(function);
    return function->parameters();
  }

  /// The first call's argument that an expression hands on, or null.
  Object* forwarded_by(const clang::Expr* expression) {
    expression = expression->IgnoreParenCasts();
    if (const auto* call = llvm::dyn_cast<clang::CallExpr>(expression)) {
      return name_of(call->getDirectCallee()) == "forward" ? forwarded_by(call->getArg(0))
                                                           : nullptr;
    }
    const auto* reference = llvm::dyn_cast<clang::DeclRefExpr>(expression);
    return reference != nullptr && reference->getDecl()->getType()->isReferenceType()
               ? forwarded_.lookup(reference->getDecl())
               : nullptr;
  }

  void search_function(const clang::FunctionDecl* function) {
    if (!function->hasBody(function) || !searched_.insert(function).second) {
      return;
    }
    if (const auto* constructor = llvm::dyn_cast<clang::CXXConstructorDecl>(function)) {
      for (const clang::CXXCtorInitializer* initialiser : constructor->inits()) {
        search(initialiser->getInit());
      }
    }
    search(function->getBody());
  }

  void search(const clang::Stmt* node) {
    if (node == nullptr || found_.function != nullptr) {
      return;
    }
    if (const auto* construction = llvm::dyn_cast<clang::CXXConstructExpr>(node)) {
      search_call(construction->getConstructor(),
                  {construction->getArgs(), construction->getNumArgs()});
    } else if (const auto* call = llvm::dyn_cast<clang::CallExpr>(node);
               call != nullptr && !llvm::isa<clang::CXXOperatorCallExpr>(call)) {
      search_call(call->getDirectCallee(), {call->getArgs(), call->getNumArgs()});
    }
    for (const clang::Stmt* child : node->children()) {
      search(child);
    }
  }

  void search_call(const clang::FunctionDecl* function,
                   llvm::ArrayRef<const clang::Expr*> arguments) {
    const auto is_forwarded = [&](const clang::Expr* each) {
      return forwarded_by(each) != nullptr;
    };
    if (function == nullptr || llvm::none_of(arguments, is_forwarded)) {
      return;
    }
    const Author author = declarations_->author(function);
    if (author == Author::system) {
      for (const auto& [parameter, argument] : llvm::zip(parameters_of(function), arguments)) {
        forwarded_[parameter] = forwarded_by(argument);
      }
      search_function(function);
    } else if (author == Author::user && llvm::isa<clang::CXXConstructorDecl>(function)) {
      found_.function = function;
      for (const clang::Expr* argument : arguments) {
        Object* object = forwarded_by(argument);
        found_.arguments.push_back(
            {object != nullptr ? object : objects_->make(), argument->getType()});
      }
    }
  }

  Declarations* declarations_;
  Objects* objects_;
  llvm::DenseMap<const clang::ValueDecl*, Object*> forwarded_;  ///< for each parameter on the way
  llvm::DenseSet<const clang::FunctionDecl*> searched_;
  Call found_;
};

}  // namespace cubist::staging
