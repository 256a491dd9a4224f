// The staging check's errors.
#pragma once

#include <clang/AST/ASTContext.h>
#include <clang/Basic/Diagnostic.h>
#include <clang/Basic/SourceManager.h>
#include <llvm/ADT/DenseSet.h>

#include <cstdint>

#include "declarations.hpp"

namespace cubist::staging {

/// In the order of the messages' choices.
enum class BlockKind : std::uint8_t { loop, branch, role, element_function };

struct Block {
  BlockKind kind = BlockKind::loop;
  clang::SourceLocation place;
  unsigned number = 0;
  clang::SourceLocation call;  ///< in its own text, that leads to the code being walked
};

/// Reports each place once, however many calls and instantiations lead to it.
class Report {
 public:
  explicit Report(clang::ASTContext& context)
      : sources_(&context.getSourceManager()), engine_(&context.getDiagnostics()) {}

  void change(clang::SourceLocation place, const clang::NamedDecl* variable, const Block& block) {
    if (!reported_.insert(place).second) {
      return;
    }
    const llvm::StringRef name = name_of(variable);
    say(place, Level::Error,
        "%select{host variable '%1'|a host object}0 from outside the staged "
        "%select{loop|branch|role|element function}2 at line %3 is changed here once, at "
        "expansion, %select{however often the loop runs|whether or not the branch is taken|"
        "for the other roles too|not once for each element}2; use a Var or declare it inside, or "
        "write at_expansion(%select{%1|...}0) if that is meant")
        << name.empty() << name << static_cast<int>(block.kind) << line(block.place);
    show(block);
    if (block.call.isValid()) {
      say(block.call, Level::Note, "it makes the change through this call");
    }
    if (!name.empty()) {
      say(variable->getLocation(), Level::Note, "'%0' is declared here") << name;
    }
  }

  void hidden_state(clang::SourceLocation place, llvm::StringRef function, const Block& block) {
    if (!reported_.insert(place).second) {
      return;
    }
    say(place, Level::Error,
        "'%0' is called on the host, at expansion, and not for each %select{element of the staged "
        "element function|trip of the staged loop}1 at line %2; pass its results to the kernel in "
        "a tensor, or write at_expansion(%0)(...) if that is meant")
        << function << (block.kind == BlockKind::loop) << line(block.place);
    show(block);
  }

  void jump(clang::SourceLocation place, bool continues, clang::SourceLocation host_loop) {
    if (!reported_.insert(place).second) {
      return;
    }
    say(place, Level::Error,
        "s.%select{break_|continue_}0() cannot act on the C++ loop at line %1, only on a staged "
        "loop around it; make the C++ loop an s.range(n) or skip its work with a Var flag, or "
        "write at_expansion(s).%select{break_|continue_}0() if the staged loop is meant")
        << continues << line(host_loop);
    say(host_loop, Level::Note, "the C++ loop is here");
  }

  void lambda_return(clang::SourceLocation place, bool has_value, const Block& block) {
    if (!reported_.insert(place).second) {
      return;
    }
    say(place, Level::Error,
        "this return leaves only the lambda of the staged %select{loop|branch}0 at line %1, and "
        "%select{the kernel goes on|its value is dropped}2; %select{use s.return_() to end the "
        "thread or s.break_() to leave a loop, or write 'return leave_lambda();' if that is meant|"
        "use the result of the branch or assign to a Var, or cast the call to void if that is "
        "meant}3")
        << static_cast<int>(block.kind) << line(block.place) << has_value
        << (has_value && block.kind == BlockKind::branch);
    show(block);
  }

 private:
  using Level = clang::DiagnosticsEngine::Level;

  clang::DiagnosticBuilder say(clang::SourceLocation place, Level level, llvm::StringRef format) {
    const auto id_level = static_cast<clang::DiagnosticIDs::Level>(level);
    return engine_->Report(place, engine_->getDiagnosticIDs()->getCustomDiagID(id_level, format));
  }

  [[nodiscard]] unsigned line(clang::SourceLocation place) const {
    return sources_->getPresumedLineNumber(sources_->getFileLoc(place));
  }

  void show(const Block& block) { say(block.place, Level::Note, "the staged block is here"); }

  const clang::SourceManager* sources_;
  clang::DiagnosticsEngine* engine_;
  llvm::DenseSet<clang::SourceLocation> reported_;
};

}  // namespace cubist::staging
