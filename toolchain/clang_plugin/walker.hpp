// Walks a function as expansion would run it, but takes every C++ branch and loop once. It tracks
// which object each expression names, and which staged blocks are open when one is changed.
#pragma once

#include <clang/AST/ExprCXX.h>
#include <clang/AST/StmtCXX.h>
#include <llvm/ADT/DenseSet.h>
#include <llvm/ADT/SmallVector.h>
#include <llvm/Support/SaveAndRestore.h>

#include <initializer_list>
#include <optional>
#include <unordered_map>

#include "changes.hpp"
#include "counters.hpp"
#include "declarations.hpp"
#include "forwarding.hpp"
#include "known_functions.hpp"
#include "objects.hpp"
#include "report.hpp"

namespace cubist::staging {

class Walker {
 public:
  Walker(clang::ASTContext& context, Declarations& declarations, Report& report)
      : context_(&context),
        declarations_(&declarations),
        report_(&report),
        changes_(declarations, objects_, report) {}

  /// Checks a function or a variable's initialiser, and then each lambda that is written in it.
  void check(const clang::Decl* declaration) {
    Frame outermost{.self = objects_.make()};
    const llvm::SaveAndRestore in_frame(frame_, &outermost);
    if (const auto* function = llvm::dyn_cast<clang::FunctionDecl>(declaration)) {
      follow({.function = function, .self = objects_.make()});
    } else if (const auto* variable = llvm::dyn_cast<clang::VarDecl>(declaration)) {
      walk(variable->getInit());
    } else if (const auto* field = llvm::dyn_cast<clang::FieldDecl>(declaration)) {
      walk(field->getInClassInitializer());
    }
    while (!unchecked_lambdas_.empty()) {
      invoke(unchecked_lambdas_.pop_back_val(), {});
    }
  }

 private:
  // These bound the time and the stack that any source can take.
  static constexpr int most_steps = 50'000;  ///< for each call in the function being checked
  static constexpr int most_nesting = 1'000;
  static constexpr int most_recursion = 3;

  struct Frame {
    const Call* call = nullptr;
    const Frame* caller = nullptr;
    Object* self = nullptr;  ///< the `this` pointer
    Object* result = nullptr;
    std::unordered_map<const clang::ValueDecl*, Object*> variables;
  };

  Object* contents(const Operand& whole) { return changes_.contents(whole); }

  // ---- Statements ----

  /// Gives the object that an expression names. One that has no name is a new object.
  Object* walk(const clang::Stmt* node) {
    if (node == nullptr || nesting_ >= most_nesting) {
      return objects_.make();
    }
    ++steps_;
    const llvm::SaveAndRestore deeper(nesting_, nesting_ + 1);
    Object* object = nullptr;
    if (const auto* expression = llvm::dyn_cast<clang::Expr>(node)) {
      object = walk_expression(expression);
    } else {
      walk_statement(node);
    }
    return object != nullptr ? object : objects_.make();
  }

  Operand operand(const clang::Expr* expression) {
    return {walk(expression), expression->getType()};
  }

  void walk_children(const clang::Stmt* node) {
    for (const clang::Stmt* child : node->children()) {
      walk(child);
    }
  }

  void walk_statement(const clang::Stmt* node) {
    using llvm::dyn_cast;
    if (const auto* compound = dyn_cast<clang::CompoundStmt>(node)) {
      walk_compound(compound);
    } else if (const auto* statement = dyn_cast<clang::DeclStmt>(node)) {
      for (const clang::Decl* declaration : statement->decls()) {
        declare(dyn_cast<clang::VarDecl>(declaration));
      }
    } else if (const auto* loop = dyn_cast<clang::CXXForRangeStmt>(node)) {
      walk_range_for(loop);
    } else if (const auto* counted = dyn_cast<clang::ForStmt>(node)) {
      walk_for(counted);
    } else if (const auto* repeated = dyn_cast<clang::WhileStmt>(node)) {
      walk(repeated->getConditionVariableDeclStmt());
      walk_loop(node, is_staged_condition(repeated->getCond()), {repeated->getBody()});
    } else if (const auto* at_least_once = dyn_cast<clang::DoStmt>(node)) {
      walk_do(at_least_once);
    } else if (const auto* exit = dyn_cast<clang::ReturnStmt>(node)) {
      frame_->result = Objects::older(frame_->result, walk(exit->getRetValue()));
      check_return(exit);
    } else if (const auto* branch = dyn_cast<clang::IfStmt>(node);
               branch != nullptr && branch->isConstexpr()) {
      walk(branch->getInit());
      walk(branch->getNondiscardedCase(*context_).value_or(nullptr));
    } else {
      walk_children(node);
    }
  }

  void walk_compound(const clang::CompoundStmt* compound) {
    for (const clang::Stmt* statement : compound->body()) {
      const auto* expression = llvm::dyn_cast<clang::Expr>(statement);
      unused_ = expression != nullptr ? expression->IgnoreImplicit() : nullptr;
      walk(statement);
      // The device never gets to what follows.
      if (is_jump(expression)) {
        unreached_.insert(compound->body_back());
      }
    }
  }

  void declare(const clang::VarDecl* variable) {
    if (variable == nullptr) {
      return;
    }
    Object* object = bind(variable, walk(variable->getInit()));
    if (variable->hasGlobalStorage() && !variable->getType()->isReferenceType()) {
      object->birth = 0;
    }
    if (const auto* decomposition = llvm::dyn_cast<clang::DecompositionDecl>(variable)) {
      for (const clang::BindingDecl* binding : decomposition->bindings()) {
        declare(binding->getHoldingVar());
        Object* part = walk(binding->getBinding());
        frame_->variables[binding] = part;
        name(part, binding);
      }
    }
  }

  Object* bind(const clang::VarDecl* variable, Object* value) {
    Object* object = variable->getType()->isReferenceType() ? value : objects_.copy(value);
    name(object, variable);
    return frame_->variables[variable] = object;
  }

  static void name(Object* object, const clang::NamedDecl* variable) {
    if (object->variable == nullptr && !variable->isImplicit() && !name_of(variable).empty()) {
      object->variable = variable;
    }
  }

  // ---- Loops ----

  void walk_range_for(const clang::CXXForRangeStmt* loop) {
    walk(loop->getInit());
    walk(loop->getRangeStmt());
    walk(loop->getBeginStmt());
    const auto* begin = llvm::cast<clang::VarDecl>(loop->getBeginStmt()->getSingleDecl());
    const bool is_language_loop = declarations_->is_language_class(begin->getType(), {"Iterator"});
    if (is_language_loop && Objects::inherited(object_of(begin), &Object::is_unrolled)) {
      // It is no staged block, and expansion itself refuses a jump in it.
      walk(loop->getLoopVarStmt());
      walk(loop->getBody());
    } else {
      walk_loop(loop, is_language_loop, {loop->getLoopVarStmt(), loop->getBody()});
    }
  }

  void walk_for(const clang::ForStmt* loop) {
    const llvm::SaveAndRestore outer_counters(counters_);
    for (const clang::VarDecl* counter : counters_of(loop)) {
      if (!llvm::is_contained(counters_, counter)) {
        counters_.push_back(counter);
        bind(counter, objects_.make());
      }
    }
    walk(loop->getInit());
    walk(loop->getConditionVariableDeclStmt());
    walk_loop(loop, is_staged_condition(loop->getCond()), {loop->getBody(), loop->getInc()});
  }

  void walk_do(const clang::DoStmt* loop) {
    // A macro's `do { ... } while (false)` is no loop.
    if (bool repeats = true;
        loop->getCond()->EvaluateAsBooleanCondition(repeats, *context_) && !repeats) {
      walk(loop->getBody());
    } else {
      walk_loop(loop, false, {loop->getBody(), loop->getCond()});
    }
  }

  /// Walks a loop's condition, and tells whether it compares the iterator of a staged loop.
  bool is_staged_condition(const clang::Expr* condition) {
    const llvm::SaveAndRestore in_condition(compares_staged_iterator_, false);
    walk(condition);
    return compares_staged_iterator_;
  }

  void walk_loop(const clang::Stmt* loop, bool is_staged,
                 std::initializer_list<const clang::Stmt*> parts) {
    const llvm::SaveAndRestore in_loop(host_loop_);
    if (is_staged) {
      host_loop_ = {};
      changes_.open_block(BlockKind::loop, loop->getBeginLoc());
    } else if (changes_.is_in_users_code) {
      host_loop_ = loop->getBeginLoc();
    }
    for (const clang::Stmt* part : parts) {
      walk(part);
    }
    if (is_staged) {
      changes_.close_block();
    }
  }

  void check_jump(const Operand& scope, const Call& call) {
    if (host_loop_.isValid() && scope.object->birth != Objects::exempt &&
        changes_.is_in_users_code) {
      report_->jump(call.place, name_of(call.function) == "continue_", host_loop_);
    }
  }

  // ---- Expressions ----

  Object* walk_expression(const clang::Expr* node) {
    using llvm::dyn_cast;
    if (const auto* cast = dyn_cast<clang::CastExpr>(node)) {
      const Operand source = operand(cast->getSubExpr());
      return cast->getCastKind() == clang::CK_ArrayToPointerDecay
                 ? objects_.pointer_to(contents(source))
                 : source.object;
    }
    if (const auto* reference = dyn_cast<clang::DeclRefExpr>(node)) {
      return object_of(reference->getDecl());
    }
    if (const auto* call = dyn_cast<clang::CallExpr>(node)) {
      return walk_call(call);
    }
    if (const auto* construction = dyn_cast<clang::CXXConstructExpr>(node)) {
      return construct(construction, objects_.make());
    }
    if (const auto* temporary = dyn_cast<clang::MaterializeTemporaryExpr>(node)) {
      return objects_.copy(walk(temporary->getSubExpr()));
    }
    if (const auto* access = dyn_cast<clang::MemberExpr>(node)) {
      return walk_member(access);
    }
    if (const auto* binary = dyn_cast<clang::BinaryOperator>(node)) {
      return walk_binary(binary);
    }
    if (const auto* unary = dyn_cast<clang::UnaryOperator>(node)) {
      return walk_unary(unary);
    }
    if (const auto* subscript = dyn_cast<clang::ArraySubscriptExpr>(node)) {
      walk(subscript->getIdx());
      return contents(operand(subscript->getBase()));
    }
    if (const auto* choice = dyn_cast<clang::ConditionalOperator>(node)) {
      walk(choice->getCond());
      Object* first = walk(choice->getTrueExpr());
      return Objects::older(first, walk(choice->getFalseExpr()));
    }
    if (const auto* lambda = dyn_cast<clang::LambdaExpr>(node)) {
      return make_closure(lambda);
    }
    if (const auto* list = dyn_cast<clang::InitListExpr>(node)) {
      return list->isTransparent() ? walk(list->getInit(0)) : make_aggregate(list, list->inits());
    }
    if (const auto* list = dyn_cast<clang::CXXParenListInitExpr>(node)) {
      return make_aggregate(list, list->getInitExprs());
    }
    if (llvm::isa<clang::CXXThisExpr>(node)) {
      return frame_->self;
    }
    if (llvm::isa<clang::ParenExpr, clang::FullExpr, clang::CXXBindTemporaryExpr,
                  clang::CXXStdInitializerListExpr>(node)) {
      return walk(*node->child_begin());
    }
    if (!llvm::isa<clang::UnaryExprOrTypeTraitExpr, clang::CXXNoexceptExpr>(node)) {
      walk_children(node);
    }
    return nullptr;
  }

  Object* object_of(const clang::ValueDecl* declaration) {
    if (const auto local = frame_->variables.find(declaration); local != frame_->variables.end()) {
      return local->second;
    }
    const auto* variable = llvm::dyn_cast<clang::VarDecl>(declaration);
    if (variable == nullptr || !variable->hasGlobalStorage()) {
      Object* object = objects_.make();
      object->function = llvm::dyn_cast<clang::FunctionDecl>(declaration);
      return object;
    }
    // Printing to std::cout or stderr is how one watches an expansion.
    const bool is_users = declarations_->author(variable) == Author::user;
    return objects_.make(is_users ? 0 : Objects::exempt, variable);
  }

  Object* walk_member(const clang::MemberExpr* access) {
    const Operand base = operand(access->getBase());
    Object* whole = access->isArrow() ? contents(base) : base.object;
    if (const auto* field = llvm::dyn_cast<clang::FieldDecl>(access->getMemberDecl())) {
      Object* part = objects_.member(whole, field);
      name(part, field);
      return part;
    }
    return object_of(access->getMemberDecl());
  }

  Object* walk_binary(const clang::BinaryOperator* binary) {
    const Operand left = operand(binary->getLHS());
    const Operand right = operand(binary->getRHS());
    if (binary->isAssignmentOp()) {
      changes_.assign(left, right, binary->getOperatorLoc());
      return left.object;
    }
    if (binary->isCommaOp()) {
      return right.object;
    }
    if (binary->isPtrMemOp()) {
      return left.type->isPointerType() ? contents(left) : left.object;
    }
    if (binary->getType()->isPointerType()) {
      return left.type->isPointerType() ? left.object : right.object;
    }
    return nullptr;
  }

  Object* walk_unary(const clang::UnaryOperator* unary) {
    const Operand source = operand(unary->getSubExpr());
    if (unary->isIncrementDecrementOp()) {
      changes_.change(source, Change::certain, unary->getOperatorLoc());
    } else if (unary->getOpcode() == clang::UO_AddrOf) {
      return objects_.pointer_to(source.object);
    } else if (unary->getOpcode() == clang::UO_Deref && !unary->getType()->isFunctionType()) {
      return contents(source);
    }
    return source.object;
  }

  // ---- Making objects ----

  Object* make_closure(const clang::LambdaExpr* lambda) {
    Object* closure = objects_.make();
    for (const auto& [field, value] :
         llvm::zip(lambda->getLambdaClass()->fields(), lambda->capture_inits())) {
      objects_.set_member(closure, field, walk(value));
    }
    // A kernel may be a lambda that nothing in sight calls. The lambdas of a function that is
    // called have their turn when that function is checked.
    const bool is_called = frame_->call != nullptr && frame_->call->place.isValid();
    if (!is_called) {
      unchecked_lambdas_.push_back({closure, lambda->getType()});
    }
    return closure;
  }

  Object* make_aggregate(const clang::Expr* list, llvm::ArrayRef<clang::Expr*> values) {
    Object* whole = objects_.make();
    llvm::SmallVector<Operand, 4> parts;
    for (const clang::Expr* value : values) {
      if (value != nullptr) {
        parts.push_back(operand(value));
      }
    }
    const clang::QualType type = list->getType();
    const clang::CXXRecordDecl* record = type->getAsCXXRecordDecl();
    if (parts.empty()) {
      return whole;
    }
    if (record == nullptr) {
      whole->contents = objects_.copy(parts.front().object);
    } else if (declarations_->is_language_class(type, {"Role", "Case"})) {
      run_block(parts.back(), name_of(type) == "Role" ? BlockKind::role : BlockKind::branch,
                list->getBeginLoc(), false);
    } else if (name_of(type) == "array" && declarations_->is_class_by(Author::system, type)) {
      whole->original = parts.front().object;
    } else if (!record->isUnion() && record->getNumBases() <= parts.size()) {
      whole->original = record->getNumBases() > 0 ? parts.front().object : nullptr;
      for (const auto& [field, part] :
           llvm::zip(record->fields(), llvm::drop_begin(parts, record->getNumBases()))) {
        objects_.set_member(whole, field, part.object);
      }
    }
    return whole;
  }

  Object* construct(const clang::CXXConstructExpr* construction, Object* made) {
    const clang::CXXConstructorDecl* constructor = construction->getConstructor();
    const clang::QualType type = construction->getType();
    Call call{.function = constructor, .self = made, .place = construction->getLocation()};
    for (const clang::Expr* argument : construction->arguments()) {
      call.arguments.push_back(operand(argument));
    }
    const bool is_users = declarations_->author(constructor) == Author::user;
    if (((is_users && changes_.is_in_block()) || passes_callable(call)) &&
        can_follow(constructor)) {
      follow(call);
      return made;
    }
    if (call.arguments.empty()) {
      return made;
    }
    const Operand& first = call.arguments.front();
    if (constructor->isCopyOrMoveConstructor()) {
      changes_.by_unseen_function({}, call);
      return objects_.copy(first.object);
    }
    if (declarations_->is_function_wrapper(type)) {
      made->hold(first.object, first.type);
    } else if (name_of(type) == "reference_wrapper") {
      made->contents = first.object;
    } else if (declarations_->is_view(type)) {
      made->contents = contents(first);
    } else if (name_of(first.type) == "initializer_list") {
      made->original = first.object;
    } else if (!declarations_->is_class_by(Author::system, type)) {
      changes_.by_unseen_function({}, call);
    }
    return made;
  }

  // ---- Calls ----

  Object* walk_call(const clang::CallExpr* node) {
    Call call{.function = node->getDirectCallee(),
              .place = node->getExprLoc(),
              .drops_result = node == unused_};
    const auto* method = llvm::dyn_cast_or_null<clang::CXXMethodDecl>(call.function);
    llvm::ArrayRef arguments(node->getArgs(), node->getNumArgs());
    Operand self;
    if (const auto* member_call = llvm::dyn_cast<clang::CXXMemberCallExpr>(node);
        member_call != nullptr && method != nullptr) {
      self = operand(member_call->getImplicitObjectArgument());
      if (self.type->isPointerType()) {
        self = {contents(self), self.type->getPointeeType()};
      }
    } else if (method != nullptr && llvm::isa<clang::CXXOperatorCallExpr>(node)) {
      self = operand(arguments.front());
      arguments = arguments.drop_front();
    } else if (call.function == nullptr) {
      call.function = Objects::inherited(walk(node->getCallee()), &Object::function);
    }
    call.self = self.object;
    for (const clang::Expr* argument : arguments) {
      call.arguments.push_back(operand(argument));
    }
    if (call.function == nullptr) {
      return nullptr;
    }
    if (self.object != nullptr && call.function->getOverloadedOperator() == clang::OO_Equal &&
        (declarations_->author(call.function) != Author::user ||
         !has_readable_body(call.function))) {
      return call_assignment(node, self, call);
    }
    if (self.object != nullptr && call.function->getOverloadedOperator() == clang::OO_Call &&
        declarations_->is_wrapper(self.type)) {
      return invoke(self, call);
    }
    return call_function(node, self, call);
  }

  Object* call_function(const clang::CallExpr* node, const Operand& self, const Call& call) {
    const Author author = declarations_->author(call.function);
    if (author == Author::language) {
      return call_language(node, self, call);
    }
    if (author == Author::system) {
      return call_system(node, self, call);
    }
    // A component is read only to see in which blocks it calls the user's code.
    const bool is_readable = has_readable_body(call.function);
    if (author == Author::components || !is_readable) {
      changes_.by_unseen_function(self, call);
      if (!is_readable || !passes_callable(call)) {
        const llvm::SaveAndRestore may_open_a_staged_loop(host_loop_, {});
        invoke_callables(call, nullptr);
        return self.object != nullptr ? result_within(self, node) : nullptr;
      }
    }
    // Outside staged blocks, a function's own check finds all but what it does with callables.
    const bool matters = changes_.is_in_block() || passes_callable(call) || node->isGLValue() ||
                         declarations_->is_language_class(node->getType(), {"Loop"});
    return matters && can_follow(call.function) ? follow(call) : nullptr;
  }

  bool has_readable_body(const clang::FunctionDecl* function) {
    const Author author = declarations_->author(function);
    return (author == Author::user || author == Author::components) &&
           function->hasBody(function) && !function->isDefaulted() &&
           !function->isDependentContext();
  }

  bool can_follow(const clang::FunctionDecl* function) {
    if (frame_->call == nullptr || frame_->call->place.isInvalid()) {
      steps_ = 0;
    }
    int active = 0;
    for (const Frame* frame = frame_; frame->call != nullptr; frame = frame->caller) {
      active += frame->call->function == function ? 1 : 0;
    }
    return steps_ < most_steps && active < most_recursion && has_readable_body(function);
  }

  Object* follow(const Call& call) {
    const clang::FunctionDecl* function = nullptr;
    const clang::Stmt* body = call.function->getBody(function);
    Frame frame{.call = &call,
                .caller = frame_,
                .self = call.self != nullptr ? objects_.pointer_to(call.self) : objects_.make()};
    const llvm::SaveAndRestore in_frame(frame_, &frame);
    const llvm::SaveAndRestore in_code(changes_.is_in_users_code,
                                       declarations_->author(function) == Author::user);
    const bool is_first_call =
        changes_.is_in_block() && !call.is_block && changes_.innermost_block().call.isInvalid();
    if (is_first_call) {
      changes_.innermost_block().call = call.place;
    }
    for (const auto& [index, parameter] : llvm::enumerate(function->parameters())) {
      Object* argument = index < call.arguments.size() ? call.arguments[index].object : call.rest;
      bind(parameter, argument != nullptr ? argument : objects_.make());
    }
    if (const auto* constructor = llvm::dyn_cast<clang::CXXConstructorDecl>(function)) {
      initialise(constructor, call.self);
    } else if (is_lambda(function) && call.self != nullptr) {
      bind_captures(llvm::cast<clang::CXXMethodDecl>(function)->getParent(), call.self);
    }
    walk(body);
    if (is_first_call) {
      changes_.innermost_block().call = {};
    }
    return frame.result;
  }

  static bool is_lambda(const clang::FunctionDecl* function) {
    const auto* method = llvm::dyn_cast<clang::CXXMethodDecl>(function);
    return method != nullptr && method->getParent()->isLambda();
  }

  void initialise(const clang::CXXConstructorDecl* constructor, Object* made) {
    for (const clang::CXXCtorInitializer* initialiser : constructor->inits()) {
      const clang::Expr* value = initialiser->getInit();
      const auto* base = llvm::dyn_cast<clang::CXXConstructExpr>(value->IgnoreImplicit());
      if (const clang::FieldDecl* field = initialiser->getMember()) {
        objects_.set_member(made, field, walk(value));
      } else if (base != nullptr && !initialiser->isAnyMemberInitializer()) {
        construct(base, made);
      } else {
        walk(value);
      }
    }
  }

  void bind_captures(const clang::CXXRecordDecl* type, Object* closure) {
    for (const auto& [field, capture] : llvm::zip(type->fields(), type->captures())) {
      Object* part = objects_.member(closure, field);
      if (capture.capturesVariable()) {
        frame_->variables[capture.getCapturedVar()] = part;
        // What a closure of unknown origin refers to has only the closure's name so far.
        if (field->getType()->isReferenceType() && part->variable == closure->variable) {
          part->variable = nullptr;
        }
        name(part, capture.getCapturedVar());
      } else if (capture.capturesThis()) {
        frame_->self = field->getType()->isPointerType() ? part : objects_.pointer_to(part);
      }
    }
  }

  // ---- Callables ----

  bool passes_callable(const Call& call) {
    return llvm::any_of(call.arguments,
                        [&](const Operand& each) { return declarations_->is_callable(each.type); });
  }

  /// Makes `call` to whatever `callable` is or holds.
  Object* invoke(Operand callable, Call call) {
    for (int layers = 0; layers < most_recursion && declarations_->is_wrapper(callable.type);
         ++layers) {
      if (name_of(callable.type) == "reference_wrapper") {
        const auto* wrapper =
            llvm::cast<clang::ClassTemplateSpecializationDecl>(callable.type->getAsTagDecl());
        callable = {contents(callable), wrapper->getTemplateArgs()[0].getAsType()};
      } else if (Object* held = Objects::inherited(callable.object, &Object::callable)) {
        callable = {held, Objects::inherited(callable.object, &Object::callable_type)};
      }
    }
    auto functions = declarations_->call_operators(callable.type);
    if (const auto* function = Objects::inherited(callable.object, &Object::function)) {
      functions.push_back(function);
    }
    call.self = callable.object;
    Object* result = nullptr;
    for (const clang::FunctionDecl* function : functions) {
      call.function = function;
      if (can_follow(function)) {
        result = follow(call);
      }
    }
    return result;
  }

  // ---- The language ----

  Object* call_language(const clang::CallExpr* node, const Operand& self, const Call& call) {
    const llvm::StringRef function = name_of(call.function);
    if (function == "at_expansion") {
      return objects_.make(Objects::exempt);
    }
    if (self.object != nullptr && is_one_of(function, {"break_", "continue_"})) {
      check_jump(self, call);
    }
    if (self.object != nullptr && name_of(self.type) == "Iterator" &&
        call.function->getOverloadedOperator() == clang::OO_ExclaimEqual) {
      compares_staged_iterator_ = !Objects::inherited(self.object, &Object::is_unrolled);
    }
    Object* result = nullptr;
    if (self.object != nullptr && name_of(self.type) == "Loop") {
      bool is_unrolled = Objects::inherited(self.object, &Object::is_unrolled);
      // A loop that is unrolled only sometimes must also be right when it is staged.
      if (function == "unrolled" &&
          !node->getArg(0)->EvaluateAsBooleanCondition(is_unrolled, *context_)) {
        is_unrolled = false;
      }
      result = objects_.make();
      result->is_unrolled = is_unrolled;
    }
    const std::optional<BlockKind> kind = block_opened_by(call.function);
    if (!kind || (result != nullptr && result->is_unrolled)) {
      const llvm::SaveAndRestore may_open_a_staged_loop(host_loop_, {});
      changes_.by_unseen_function(self, call);
      invoke_callables(call, nullptr);
      return result;
    }
    const bool drops_result =
        function == "consume" || (call.drops_result && is_one_of(function, {"if_", "switch_"}));
    for (const Operand& argument : call.arguments) {
      if (declarations_->is_callable(argument.type)) {
        run_block(argument, *kind, call.place, drops_result);
      }
    }
    return result;
  }

  void run_block(const Operand& body, BlockKind kind, clang::SourceLocation place,
                 bool drops_result) {
    const llvm::SaveAndRestore in_block(
        host_loop_, kind == BlockKind::loop ? clang::SourceLocation{} : host_loop_);
    changes_.open_block(kind, place);
    invoke(body, {.place = place, .is_block = true, .drops_result = drops_result});
    changes_.close_block();
  }

  bool calls_language(const clang::Expr* expression, std::initializer_list<llvm::StringRef> names) {
    const auto* call = llvm::dyn_cast_or_null<clang::CallExpr>(
        expression != nullptr ? expression->IgnoreImplicit()->IgnoreParens() : nullptr);
    const clang::FunctionDecl* function = call != nullptr ? call->getDirectCallee() : nullptr;
    return is_one_of(name_of(function), names) &&
           declarations_->author(function) == Author::language;
  }

  bool is_jump(const clang::Expr* expression) {
    return calls_language(expression, {"return_", "break_", "continue_"});
  }

  void check_return(const clang::ReturnStmt* exit) {
    const Call* call = frame_->call;
    if (call == nullptr || !call->is_block || !is_lambda(call->function) ||
        !changes_.is_in_users_code) {
      return;
    }
    // An open range-for in the lambda is a later block, and expansion refuses a return from it.
    const Block& block = changes_.innermost_block();
    if (block.place != call->place || block.kind > BlockKind::branch) {
      return;
    }
    const clang::Expr* value = exit->getRetValue();
    const bool has_value = !call->function->getReturnType()->isVoidType();
    const auto* body = llvm::dyn_cast<clang::CompoundStmt>(call->function->getBody());
    // A template may hand on the result of a call, whether or not there is one.
    const bool forwards = value != nullptr && call->function->isTemplateInstantiation() &&
                          body != nullptr && body->body_back() == exit;
    const bool is_meant = has_value ? !call->drops_result
                                    : forwards || unreached_.contains(exit) || is_jump(value) ||
                                          calls_language(value, {"leave_lambda"});
    if (!is_meant) {
      report_->lambda_return(exit->getReturnLoc(), has_value, block);
    }
  }

  // ---- Functions whose bodies are not read ----

  Object* call_assignment(const clang::CallExpr* node, const Operand& target, const Call& call) {
    const auto* tie = llvm::dyn_cast<clang::CallExpr>(node->getArg(0)->IgnoreImplicit());
    if (tie != nullptr && name_of(tie->getDirectCallee()) == "tie") {
      for (const clang::Expr* tied : tie->arguments()) {
        changes_.change(operand(tied), Change::assignment, call.place);
      }
    } else if (declarations_->is_view(target.type) &&
               name_of(target.type).ends_with("reference")) {  // to a bit
      changes_.change({contents(target), context_->BoolTy}, Change::assignment, call.place);
    } else {
      changes_.assign(target, call.arguments.front(), call.place);
      changes_.by_unseen_function({}, call);
    }
    return target.object;
  }

  Object* call_system(const clang::CallExpr* node, Operand self, const Call& call) {
    llvm::StringRef function = name_of(call.function);
    // The algorithms of std::ranges are objects.
    if (self.object != nullptr && self.type.isConstQualified() &&
        call.function->getOverloadedOperator() == clang::OO_Call) {
      function = name_of(self.object->variable);
      self = {};
    }
    if (changes_.is_in_block() && constructs_from_arguments(function)) {
      construct_through(call);
    }
    if (self.object != nullptr) {
      changes_.by_unseen_function(self, call);
      changes_.put_in_container(self, call);
      invoke_callables(call, nullptr);
      return result_within(self, node);
    }
    if (has_hidden_state(call.function)) {
      changes_.by_hidden_state(call);
    }
    if (call.arguments.empty()) {
      return nullptr;
    }
    const Operand& first = call.arguments.front();
    if (is_one_of(function, {"move", "forward", "as_const"}) && call.arguments.size() == 1) {
      return first.object;
    }
    if (is_one_of(function, {"ref", "addressof"})) {
      return objects_.pointer_to(first.object);
    }
    if (function == "invoke") {
      Call forwarded = call;
      forwarded.arguments.erase(forwarded.arguments.begin());
      return invoke(first, forwarded);
    }
    if (is_one_of(function, {"apply", "visit"}) && call.arguments.size() == 2) {
      const Operand& whole = call.arguments.back();
      // A generic lambda is walked for all the types that it is ever given, such as host ones.
      return invoke(first,
                    {.rest = declarations_->makeup(whole.type).host ? contents(whole) : nullptr,
                     .place = call.place});
    }
    changes_.by_standard_function(function, call);
    invoke_callables(call, calls_on_elements(function) ? contents(first) : nullptr);
    return function.starts_with("make_shared") ? nullptr : result_within(first, node);
  }

  void construct_through(const Call& call) {
    const Call construction = Forwarding(*declarations_, objects_).construction_by(call);
    if (construction.function == nullptr) {
      return;
    }
    if (can_follow(construction.function)) {
      follow(construction);
    } else {
      changes_.by_unseen_function({}, construction);
    }
  }

  /// A reference or a view that a function returns is taken to lead into `source`.
  Object* result_within(const Operand& source, const clang::CallExpr* node) {
    if (node->isGLValue()) {
      return context_->hasSameUnqualifiedType(node->getType(), source.type) ? source.object
                                                                            : contents(source);
    }
    return declarations_->is_view(node->getType()) ? objects_.pointer_to(contents(source))
                                                   : nullptr;
  }

  /// A function that is given a callable is taken to call it, on `element` if there is one.
  void invoke_callables(const Call& call, Object* element) {
    if (!changes_.is_in_block()) {
      return;
    }
    Call callback{.place = call.place};
    if (element != nullptr) {
      callback.arguments.push_back({element, {}});
    }
    for (const Operand& argument : call.arguments) {
      if (declarations_->is_callable(argument.type)) {
        invoke(argument, callback);
      }
    }
  }

  clang::ASTContext* context_;
  Declarations* declarations_;
  Report* report_;

  Objects objects_;
  Changes changes_;
  Frame* frame_ = nullptr;
  llvm::SmallVector<Operand> unchecked_lambdas_;
  const clang::Expr* unused_ = nullptr;  ///< the latest expression that was a whole statement
  llvm::DenseSet<const clang::Stmt*> unreached_;
  clang::SourceLocation host_loop_;  ///< the innermost loop, unless that is a staged one
  llvm::SmallVector<const clang::VarDecl*, 4> counters_;  ///< of the open loops; see counters.hpp
  bool compares_staged_iterator_ = false;
  int steps_ = 0;
  int nesting_ = 0;
};

}  // namespace cubist::staging
