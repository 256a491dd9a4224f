// What the staging check needs to know of a declaration or a type.
#pragma once

#include <clang/AST/ASTContext.h>
#include <clang/AST/DeclCXX.h>
#include <clang/AST/DeclTemplate.h>
#include <clang/Basic/Module.h>
#include <clang/Basic/SourceManager.h>
#include <llvm/ADT/DenseMap.h>
#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/SmallVector.h>
#include <llvm/ADT/StringRef.h>

#include <cstdint>
#include <initializer_list>

namespace cubist::staging {

/// Empty for an operator, a constructor or a closure type.
inline llvm::StringRef name_of(const clang::NamedDecl* declaration) {
  return declaration != nullptr && declaration->getIdentifier() != nullptr ? declaration->getName()
                                                                           : "";
}

inline llvm::StringRef name_of(clang::QualType type) {
  return name_of(type->getAsCXXRecordDecl());
}

inline bool is_one_of(llvm::StringRef name, std::initializer_list<llvm::StringRef> names) {
  return llvm::is_contained(names, name);
}

/// Whose code a declaration is. The check reads the bodies of the first two kinds.
enum class Author : std::uint8_t {
  user,
  components,  ///< an imported module of Cubist's that is written in the language
  language,    ///< the modules that record kernels
  system,      ///< the standard library, and other system headers
};

/// What a type is made of, through its members and elements.
struct Makeup {
  bool host = false;       ///< ordinary data
  bool variables = false;  ///< a `Var`
  bool handles = false;    ///< any other object of the language; expansion checks its assignment
  bool container = false;  ///< something whose elements can come and go
  bool contained_handles = false;

  [[nodiscard]] bool is_staged() const { return variables || handles; }

  void add(const Makeup& part) {
    host |= part.host;
    variables |= part.variables;
    handles |= part.handles;
    container |= part.container;
    contained_handles |= part.contained_handles;
  }
};

class Declarations {
 public:
  Author author(const clang::Decl* declaration) {
    const auto [entry, is_new] = authors_.try_emplace(declaration);
    if (is_new) {
      entry->second = find_author(declaration);
    }
    return entry->second;
  }

  bool is_class_by(Author wanted, clang::QualType type) {
    const clang::CXXRecordDecl* record = type->getAsCXXRecordDecl();
    return record != nullptr && author(record) == wanted;
  }

  bool is_language_class(clang::QualType type, std::initializer_list<llvm::StringRef> names) {
    return is_one_of(name_of(type), names) && is_class_by(Author::language, type);
  }

  /// Whether a copy leads to the same elements as its original.
  bool is_view(clang::QualType type) {
    const llvm::StringRef name = name_of(type);
    return type->isPointerType() ||
           (is_class_by(Author::system, type) &&
            (name.contains_insensitive("iterator") || name.ends_with("view") ||
             name.contains("reference") || is_one_of(name, {"span", "subrange"}) ||
             name.contains("shared_ptr")));
  }

  /// Whether it holds a callable whose type it hides.
  bool is_function_wrapper(clang::QualType type) {
    return is_language_class(type, {"FunctionRef"}) ||
           (name_of(type) == "function" && is_class_by(Author::system, type));
  }

  bool is_wrapper(clang::QualType type) {
    return is_function_wrapper(type) ||
           (name_of(type) == "reference_wrapper" && is_class_by(Author::system, type));
  }

  /// Those that may run when an object of this type is called. A generic lambda has several.
  llvm::SmallVector<const clang::FunctionDecl*, 2> call_operators(clang::QualType type) {
    llvm::SmallVector<const clang::FunctionDecl*, 2> found;
    const clang::CXXRecordDecl* record = type->getAsCXXRecordDecl();
    if (record == nullptr || !record->hasDefinition() || author(record) > Author::components) {
      return found;
    }
    for (const clang::NamedDecl* member : record->lookup(
             record->getASTContext().DeclarationNames.getCXXOperatorName(clang::OO_Call))) {
      if (const auto* generic = llvm::dyn_cast<clang::FunctionTemplateDecl>(member)) {
        found.append(generic->spec_begin(), generic->spec_end());
      } else if (const auto* function = llvm::dyn_cast<clang::FunctionDecl>(member)) {
        found.push_back(function);
      }
    }
    return found;
  }

  bool is_callable(clang::QualType type) {
    return type->isFunctionType() || type->isFunctionPointerType() || is_function_wrapper(type) ||
           !call_operators(type).empty();
  }

  /// Of a pointer, an array, an iterator or a container; null for other types.
  static clang::QualType element_type(clang::QualType type) {
    if (type->isPointerType()) {
      return type->getPointeeType();
    }
    if (const clang::ArrayType* array = type->getAsArrayTypeUnsafe()) {
      return array->getElementType();
    }
    if (const clang::CXXRecordDecl* record = type->getAsCXXRecordDecl()) {
      for (const clang::NamedDecl* member :
           record->lookup(&record->getASTContext().Idents.get("value_type"))) {
        if (const auto* alias = llvm::dyn_cast<clang::TypedefNameDecl>(member)) {
          return alias->getUnderlyingType();
        }
      }
    }
    return {};
  }

  Makeup makeup(clang::QualType type) {
    type = clang::QualType(type->getBaseElementTypeUnsafe(), 0);
    if (type->isPointerType() || type->isReferenceType()) {
      Makeup pointer = makeup(type->getPointeeType());
      pointer.host = true;
      return pointer;
    }
    const clang::CXXRecordDecl* record = type->getAsCXXRecordDecl();
    if (record == nullptr) {
      return {.host = true};
    }
    // The empty entry ends the recursion of a type that holds itself.
    const auto [entry, is_new] = makeups_.try_emplace(record);
    if (!is_new) {
      return entry->second;
    }
    const Makeup found =
        author(record) == Author::system ? system_makeup(record) : class_makeup(record);
    return makeups_[record] = found;
  }

 private:
  static Author find_author(const clang::Decl* declaration) {
    while (!declaration->getDeclContext()->getRedeclContext()->isFileContext()) {
      declaration = clang::Decl::castFromDeclContext(declaration->getDeclContext());
    }
    // An instantiation belongs to the module that asked for it, so go by its template.
    if (const auto* record = llvm::dyn_cast<clang::ClassTemplateSpecializationDecl>(declaration)) {
      if (!record->isExplicitSpecialization()) {
        declaration = record->getSpecializedTemplate();
      }
    } else if (const auto* function = llvm::dyn_cast<clang::FunctionDecl>(declaration)) {
      if (const clang::FunctionDecl* pattern = function->getTemplateInstantiationPattern(false)) {
        declaration = pattern;
      }
    }
    if (declaration->isInNamedModule()) {
      const llvm::StringRef module =
          declaration->getOwningModule()->getPrimaryModuleInterfaceName();
      if (is_one_of(module, {"cubist.thread", "cubist.tile", "cubist.untyped"})) {
        return Author::language;
      }
      if (module.starts_with("cubist.") && declaration->isFromASTFile()) {
        return Author::components;
      }
      return module == "std" ? Author::system : Author::user;
    }
    const clang::SourceManager& sources = declaration->getASTContext().getSourceManager();
    const bool is_built_in = declaration->isImplicit() && !is_closure(declaration);
    return is_built_in || declaration->isInStdNamespace() ||
                   sources.isInSystemHeader(declaration->getLocation())
               ? Author::system
               : Author::user;
  }

  static bool is_closure(const clang::Decl* declaration) {
    const auto* record = llvm::dyn_cast<clang::CXXRecordDecl>(declaration);
    return record != nullptr && record->isLambda();
  }

  Makeup class_makeup(const clang::CXXRecordDecl* record) {
    record = record->getDefinition();
    if (record == nullptr) {
      return {.host = true};
    }
    if (author(record) == Author::language) {
      if (is_one_of(name_of(record), {"Var", "AnyVariable"})) {
        return {.variables = true};
      }
      if (name_of(record) == "Scope" ||
          (!record->isAggregate() && !record->isTriviallyCopyable())) {
        return {.handles = true};
      }
    }
    Makeup whole;
    for (const clang::CXXBaseSpecifier& base : record->bases()) {
      whole.add(makeup(base.getType()));
    }
    for (const clang::FieldDecl* field : record->fields()) {
      whole.add(makeup(field->getType()));
    }
    return whole;
  }

  /// A system class is taken to hold what its template arguments name.
  Makeup system_makeup(const clang::CXXRecordDecl* record) {
    const llvm::StringRef name = name_of(record);
    const bool is_sequence = is_one_of(name, {"vector", "deque", "list", "optional"});
    Makeup whole;
    if (const auto* instance = llvm::dyn_cast<clang::ClassTemplateSpecializationDecl>(record)) {
      add_arguments(whole, instance->getTemplateArgs().asArray().take_front(is_sequence ? 1 : 2));
    }
    if (!is_one_of(name, {"array", "pair", "tuple"})) {
      whole.host |= !is_sequence;
      whole.container = true;
      whole.contained_handles = whole.handles;
    }
    return whole;
  }

  void add_arguments(Makeup& whole, llvm::ArrayRef<clang::TemplateArgument> arguments) {
    for (const clang::TemplateArgument& argument : arguments) {
      if (argument.getKind() == clang::TemplateArgument::Type) {
        whole.add(makeup(argument.getAsType()));
      } else if (argument.getKind() == clang::TemplateArgument::Pack) {
        add_arguments(whole, argument.pack_elements());
      }
    }
  }

  llvm::DenseMap<const clang::Decl*, Author> authors_;
  llvm::DenseMap<const clang::CXXRecordDecl*, Makeup> makeups_;
};

}  // namespace cubist::staging
