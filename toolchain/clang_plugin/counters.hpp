// Loop counters that are declared as in old C: `int j;`, and later `for (j = 0; ...)`.
#pragma once

#include <clang/AST/ExprCXX.h>
#include <clang/AST/Stmt.h>
#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/SmallVector.h>

namespace cubist::staging {

/// The local variable that an expression names, if it does.
inline const clang::VarDecl* local_named_by(const clang::Stmt* node) {
  const auto* reference = llvm::dyn_cast<clang::DeclRefExpr>(node);
  const auto* variable =
      reference != nullptr ? llvm::dyn_cast<clang::VarDecl>(reference->getDecl()) : nullptr;
  return variable != nullptr && variable->hasLocalStorage() ? variable : nullptr;
}

/// The `a = 0` and `b = 1` of `a = 0, b = 1`.
inline llvm::SmallVector<const clang::Stmt*, 2> comma_operands(const clang::Stmt* node) {
  llvm::SmallVector<const clang::Stmt*, 2> operands;
  const auto* comma = llvm::dyn_cast_or_null<clang::BinaryOperator>(node);
  if (comma != nullptr && comma->isCommaOp()) {
    operands = comma_operands(comma->getLHS());
    node = comma->getRHS();
  }
  operands.push_back(node);
  return operands;
}

inline const clang::VarDecl* local_assigned_by(const clang::Stmt* node) {
  const auto* binary = llvm::dyn_cast_or_null<clang::BinaryOperator>(node);
  return binary != nullptr && binary->getOpcode() == clang::BO_Assign
             ? local_named_by(binary->getLHS())
             : nullptr;
}

/// Whether `node` uses the variable anywhere but in a `for` that first gives it a new value.
inline bool is_used_outside_its_loops(const clang::VarDecl* variable, const clang::Stmt* node) {
  const auto uses = [&](const clang::Stmt* part) {
    return is_used_outside_its_loops(variable, part);
  };
  if (node == nullptr) {
    return false;
  }
  if (const auto* loop = llvm::dyn_cast<clang::ForStmt>(node)) {
    for (const clang::Stmt* start : comma_operands(loop->getInit())) {
      if (local_assigned_by(start) == variable) {
        return uses(llvm::cast<clang::BinaryOperator>(start)->getRHS());
      }
      if (uses(start)) {
        return true;
      }
    }
  }
  if (const auto* lambda = llvm::dyn_cast<clang::LambdaExpr>(node)) {
    // To capture a variable under its own name is no use of it.
    for (const auto& [capture, value] : llvm::zip(lambda->captures(), lambda->capture_inits())) {
      if (lambda->isInitCapture(&capture) && uses(value)) {
        return true;
      }
    }
    return uses(lambda->getBody());
  }
  return local_named_by(node) == variable || llvm::any_of(node->children(), uses);
}

/// The variables that a loop starts by assigning, and that each such loop might as well declare.
inline llvm::SmallVector<const clang::VarDecl*, 2> counters_of(const clang::ForStmt* loop) {
  llvm::SmallVector<const clang::VarDecl*, 2> counters;
  for (const clang::Stmt* start : comma_operands(loop->getInit())) {
    const clang::VarDecl* variable = local_assigned_by(start);
    if (variable == nullptr || !variable->getType()->isScalarType()) {
      continue;
    }
    const auto* function = llvm::dyn_cast<clang::FunctionDecl>(variable->getDeclContext());
    if (function != nullptr && variable->isLocalVarDecl() &&
        !is_used_outside_its_loops(variable, function->getBody())) {
      counters.push_back(variable);
    }
  }
  return counters;
}

}  // namespace cubist::staging
