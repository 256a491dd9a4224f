// The staging check: a Clang plugin that refuses the staging mistakes that expansion cannot see.
// docs/explanation/staging.md has the rules. Its parts are headers, since each further source file
// would parse Clang's own headers again while every other compile waits.
#include <clang/AST/ASTConsumer.h>
#include <clang/AST/DeclFriend.h>
#include <clang/AST/DeclGroup.h>
#include <clang/Frontend/FrontendAction.h>
#include <clang/Frontend/FrontendPluginRegistry.h>
#include <llvm/ADT/SetVector.h>

#include <memory>
#include <string>
#include <vector>

#include "declarations.hpp"
#include "report.hpp"
#include "walker.hpp"

namespace cubist::staging {
namespace {

/// Checks what this compile parses or instantiates. An import is read only where that calls it.
class StagingCheck : public clang::ASTConsumer {
 public:
  bool HandleTopLevelDecl(clang::DeclGroupRef group) override {
    for (const clang::Decl* declaration : group) {
      collect(declaration);
    }
    return true;
  }

  void HandleInlineFunctionDefinition(clang::FunctionDecl* function) override { collect(function); }
  void HandleCXXStaticMemberVarInstantiation(clang::VarDecl* variable) override {
    collect(variable);
  }
  void HandleInterestingDecl(clang::DeclGroupRef /*imported*/) override {}

  void HandleTranslationUnit(clang::ASTContext& context) override {
    // A file with errors has holes in its tree, and one with no import has no kernel.
    if (context.getDiagnostics().hasUncompilableErrorOccurred() ||
        context.getExternalSource() == nullptr) {
      return;
    }
    Declarations declarations;
    Report report(context);
    for (const clang::Decl* definition : definitions_.takeVector()) {
      if (declarations.author(definition) == Author::user) {
        Walker(context, declarations, report).check(definition);
      }
    }
  }

 private:
  void collect(const clang::Decl* declaration) {
    if (declaration->isTemplated() || declaration->isInvalidDecl()) {
      return;
    }
    if (const auto* function = llvm::dyn_cast<clang::FunctionDecl>(declaration)) {
      if (function->doesThisDeclarationHaveABody() && !function->isDefaulted()) {
        definitions_.insert(function);
      }
    } else if (llvm::isa<clang::VarDecl, clang::FieldDecl>(declaration)) {
      definitions_.insert(declaration);
    } else if (llvm::isa<clang::NamespaceDecl, clang::LinkageSpecDecl, clang::ExportDecl,
                         clang::CXXRecordDecl>(declaration)) {
      for (const clang::Decl* member :
           clang::Decl::castToDeclContext(declaration)->noload_decls()) {
        collect(member);
      }
    }
  }

  llvm::SetVector<const clang::Decl*> definitions_;
};

class StagingAction : public clang::PluginASTAction {
 public:
  std::unique_ptr<clang::ASTConsumer> CreateASTConsumer(clang::CompilerInstance& /*compiler*/,
                                                        llvm::StringRef /*file*/) override {
    return std::make_unique<StagingCheck>();
  }

  bool ParseArgs(const clang::CompilerInstance& /*compiler*/,
                 const std::vector<std::string>& /*arguments*/) override {
    return true;
  }

  ActionType getActionType() override { return AddBeforeMainAction; }
};

const clang::FrontendPluginRegistry::Add<StagingAction> registration(
    "cubist-staging", "refuses staging mistakes that expansion cannot see");

}  // namespace
}  // namespace cubist::staging
