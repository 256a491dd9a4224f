// `#pragma cubist list_kernels`, which toolchain/loadable/list_kernels.inc has after a user's file.
// It stands for calls on a `cubist::loadable::Listing`, which describe each function of the file
// that takes `Scope&` first, and each other kernel that the file expands.
#include <clang/AST/ASTConsumer.h>
#include <clang/AST/ASTContext.h>
#include <clang/AST/ASTLambda.h>
#include <clang/AST/DeclTemplate.h>
#include <clang/AST/DynamicRecursiveASTVisitor.h>
#include <clang/AST/ExprCXX.h>
#include <clang/Frontend/CompilerInstance.h>
#include <clang/Frontend/FrontendPluginRegistry.h>
#include <clang/Lex/Pragma.h>
#include <clang/Lex/Preprocessor.h>
#include <clang/Sema/Sema.h>
#include <llvm/Support/StringSaver.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace {

using clang::CXXMethodDecl;
using clang::CXXRecordDecl;
using clang::Expr;
using clang::FunctionDecl;
using clang::NamedDecl;
using clang::QualType;
using llvm::dyn_cast;
using llvm::dyn_cast_or_null;
using std::string;

string literal(llvm::StringRef text) {
  string escaped;
  llvm::raw_string_ostream{escaped}.write_escaped(text);
  return '"' + escaped + '"';
}

/// Its namespaces and classes, but for the anonymous and the inline ones, as in "std::".
string scope_of(const NamedDecl& declaration) {
  string scope;
  for (const auto* around = declaration.getDeclContext(); around; around = around->getParent()) {
    const auto* named = dyn_cast<NamedDecl>(around);
    if (named && named->getIdentifier() && !around->isInlineNamespace()) {
      scope.insert(0, named->getNameAsString() + "::");
    }
  }
  return scope;
}

/// With its template arguments, as in "fill<float>".
string name_of(const NamedDecl& declaration, bool is_qualified = false) {
  if (!declaration.getDeclName()) {
    return "lambda";
  }
  string name;
  llvm::raw_string_ostream stream{name};
  clang::PrintingPolicy policy = declaration.getASTContext().getPrintingPolicy();
  policy.SuppressUnwrittenScope = true;
  declaration.getNameForDiagnostic(stream, policy, is_qualified);
  return name;
}

/// Without template arguments, as in "std::optional". Empty if it is no class.
string class_of(QualType type) {
  const auto* record = type.getNonReferenceType()->getAsCXXRecordDecl();
  return record ? scope_of(*record) + record->getNameAsString() : "";
}

const clang::TemplateArgument& argument_of(QualType type, unsigned position) {
  const auto* instance = type->getAsCXXRecordDecl();
  return llvm::cast<clang::ClassTemplateSpecializationDecl>(instance)->getTemplateArgs()[position];
}

bool takes_scope(const FunctionDecl& function) {
  return function.getNumParams() > 0 &&
         function.getParamDecl(0)->getType()->isLValueReferenceType() &&
         class_of(function.getParamDecl(0)->getType()) == "cubist::Scope";
}

/// What an initialiser is made from, once its conversions, copies and names are taken off.
const Expr* origin_of(const Expr* value) {
  value = value->IgnoreParens();
  if (const auto* member = dyn_cast<clang::CXXDefaultInitExpr>(value)) {
    return origin_of(member->getExpr());
  }
  if (value->getType()->isArithmeticType() || value->getType()->isEnumeralType()) {
    return value;
  }
  if (value->IgnoreImplicit() != value) {
    return origin_of(value->IgnoreImplicit());
  }
  if (const auto* cast = dyn_cast<clang::CXXFunctionalCastExpr>(value)) {
    return origin_of(cast->getSubExpr());
  }
  if (const auto* made = dyn_cast<clang::CXXConstructExpr>(value)) {
    const bool has_one = made->getNumArgs() > 0 && !made->getArg(0)->isDefaultArgument() &&
                         (made->getNumArgs() == 1 || made->getArg(1)->isDefaultArgument());
    return has_one ? origin_of(made->getArg(0)) : value;
  }
  const auto* name = dyn_cast<clang::DeclRefExpr>(value);
  const auto* variable = name ? dyn_cast<clang::VarDecl>(name->getDecl()) : nullptr;
  const bool is_constant = variable && variable->getType().isConstQualified() &&
                           variable->hasInit() && class_of(value->getType()) != "std::nullopt_t";
  return is_constant ? origin_of(variable->getInit()) : value;
}

/// The `operator()` that takes `Scope&` first, of a class or of one of its bases. Null if none
/// does.
FunctionDecl* call_operator_of(const CXXRecordDecl* record) {
  if (record == nullptr || !record->hasDefinition()) {
    return nullptr;
  }
  const auto name = record->getASTContext().DeclarationNames.getCXXOperatorName(clang::OO_Call);
  for (NamedDecl* member : record->getDefinition()->lookup(name)) {
    FunctionDecl* function = member->getUnderlyingDecl()->getAsFunction();
    if (function && takes_scope(*function) && !function->isDeleted() &&
        member->getAccess() == clang::AS_public) {
      return function;
    }
  }
  for (const clang::CXXBaseSpecifier& base : record->bases()) {
    if (base.getAccessSpecifier() == clang::AS_public && record->lookup(name).empty()) {
      if (FunctionDecl* inherited = call_operator_of(base.getType()->getAsCXXRecordDecl())) {
        return inherited;
      }
    }
  }
  return nullptr;
}

/// A function under the name by which it is listed: its own, that of a constant which holds it, or
/// that of the class whose `operator()` it is.
struct Entry {
  NamedDecl* name;
  FunctionDecl* function;
  clang::SourceLocation place = name->getLocation();
  string refusal;  ///< one that follows from where it stands, and not from its signature
};

/// Finds where functions that take `Scope&` first are named without being called.
class Mentions : public clang::DynamicRecursiveASTVisitor {
 public:
  Mentions() { ShouldVisitTemplateInstantiations = true; }

  std::vector<clang::DeclRefExpr*> found;

  bool VisitCallExpr(clang::CallExpr* call) override {
    callees_.insert(call->getCallee()->IgnoreParenImpCasts());
    return true;
  }

  bool VisitDeclRefExpr(clang::DeclRefExpr* name) override {
    const auto* function = dyn_cast<FunctionDecl>(name->getDecl());
    if (function && takes_scope(*function) && !callees_.contains(name)) {
      found.push_back(name);
    }
    return true;
  }

 private:
  std::set<const Expr*> callees_;
};

/// Finds the functions of the file, and of the headers that are the user's own.
class Finder {
 public:
  explicit Finder(clang::Sema& sema) : sema_(sema), context_(sema.getASTContext()) {
    // Clang would leave these to the end of the text, and they show what reaches `expand`.
    sema.PerformPendingInstantiations();
    search(*context_.getTranslationUnitDecl());
    // A class whose objects have names is listed under those.
    std::erase_if(entries, [&](const Entry& entry) {
      return named_classes_.contains(entry.name->getCanonicalDecl());
    });
    if (exports.empty()) {
      add_expanded();
    }
  }

  std::vector<Entry> entries;
  std::vector<FunctionDecl*> exports;

  /// Whether it is there for other entries' sake, as a helper or as their template.
  [[nodiscard]] bool serves_others(const Entry& entry) const {
    const FunctionDecl* function = entry.function->getCanonicalDecl();
    const auto is_instance = [&](const Entry& other) {
      const FunctionDecl* pattern = other.function->getTemplateInstantiationPattern();
      return pattern && other.function != entry.function && pattern->getCanonicalDecl() == function;
    };
    // A template's call of an object that it was given names no function.
    const bool is_used_object = llvm::isa<CXXRecordDecl>(entry.name) && function->isReferenced();
    return !expanded_.contains(function) && (called_.contains(function) || is_used_object ||
                                             std::ranges::any_of(entries, is_instance));
  }

 private:
  [[nodiscard]] bool is_own(const clang::Decl& declaration) const {
    return !declaration.isFromASTFile() &&
           !context_.getSourceManager().isInSystemHeader(declaration.getLocation());
  }

  void search(const clang::DeclContext& scope) {
    // `decls()` would read every declaration of every imported module.
    for (clang::Decl* declaration : scope.noload_decls()) {
      if (!is_own(*declaration) || declaration->isImplicit()) {
        continue;
      }
      if (scope.isTranslationUnit()) {
        outermost_.push_back(declaration);
      }
      if (FunctionDecl* function = declaration->getAsFunction()) {
        add_function(*function);
      } else if (auto* variable = dyn_cast<clang::VarDecl>(declaration)) {
        add_constant(*variable);
      } else if (auto* pattern = dyn_cast<clang::ClassTemplateDecl>(declaration)) {
        if (pattern->specializations().empty()) {
          add_class(*pattern->getTemplatedDecl());
        }
      } else if (const auto* inner = dyn_cast<clang::DeclContext>(declaration);
                 inner && !inner->isDependentContext()) {
        if (auto* record = dyn_cast<CXXRecordDecl>(declaration)) {
          add_class(*record);
        }
        search(*inner);
      }
    }
  }

  /// The types of the kernels that this file's code passes to `expand`, which `compile` calls.
  [[nodiscard]] std::vector<QualType> expanded_types() const {
    std::vector<QualType> types;
    const auto* unit = context_.getTranslationUnitDecl();
    const auto* library =
        unit->lookup(&context_.Idents.get("cubist")).find_first<clang::NamespaceDecl>();
    for (NamedDecl* overload : library->lookup(&context_.Idents.get("expand"))) {
      const auto* pattern = dyn_cast<clang::FunctionTemplateDecl>(overload);
      if (pattern == nullptr) {
        continue;
      }
      for (const FunctionDecl* instance : pattern->specializations()) {
        if (instance->isUsed() && instance->getNumParams() > 1) {
          const QualType type = instance->getParamDecl(1)->getType().getNonReferenceType();
          types.push_back(type->isPointerType() ? type->getPointeeType() : type);
        }
      }
    }
    return types;
  }

  /// Adds the kernels that reach `expand` and are not listed yet.
  void add_expanded() {
    Mentions mentions;
    for (clang::Decl* declaration : outermost_) {
      mentions.TraverseDecl(declaration);
    }
    for (const QualType type : expanded_types()) {
      CXXRecordDecl* record = type->getAsCXXRecordDecl();
      if (FunctionDecl* function = call_operator_of(record); function && is_own(*record)) {
        expanded_.insert(function->getCanonicalDecl());
        if (!named_classes_.contains(record->getCanonicalDecl()) &&
            std::ranges::count(entries, record, &Entry::name) == 0) {
          add_class(*record);
        }
      }
      // A function may get there through any number of pointers, which keep only its type.
      for (clang::DeclRefExpr* mention : mentions.found) {
        if (type->isFunctionProtoType() && mention->getType()->isFunctionProtoType() &&
            context_.hasSameFunctionTypeIgnoringExceptionSpec(mention->getType(), type)) {
          add_mentioned(*llvm::cast<FunctionDecl>(mention->getDecl()), mention->getLocation());
        }
      }
    }
  }

  void add_mentioned(FunctionDecl& function, clang::SourceLocation place) {
    const auto holds_it = [&](const Entry& entry) {
      return entry.function->getCanonicalDecl() == function.getCanonicalDecl();
    };
    expanded_.insert(function.getCanonicalDecl());
    if (std::ranges::none_of(entries, holds_it)) {
      add({&function, &function, place,
           string(function.isTemplateInstantiation() ? "it is an instance of a template"
                                                     : "it is defined outside this file") +
               "; name it outside any function, as in `constexpr auto my_kernel = " +
               name_of(function, true) + ";`"});
    }
  }

  void add_class(CXXRecordDecl& record) {
    FunctionDecl* function = call_operator_of(&record);
    if (function == nullptr || !record.isThisDeclarationADefinition() || record.isAbstract()) {
      return;
    }
    Entry entry{&record, function};
    if (record.isLambda()) {
      entry.refusal =
          "it is a lambda that only its function can reach; move it out, as in `constexpr auto "
          "my_kernel = [](Scope& s, ...) {...};`, with parameters for what it captures";
    } else if (record.isTemplated() || !has_default_value(record)) {
      entry.refusal =
          "it is a function object with no default value; name one outside any "
          "function, as in `const " +
          name_of(record) + (record.isTemplated() ? "<...>" : "") + " my_kernel{...};`";
    }
    add(entry);
  }

  /// Whether `T{}` makes one, and leaves no member to be zero for want of an initialiser.
  bool has_default_value(CXXRecordDecl& record) const {
    const clang::CXXConstructorDecl* constructor = sema_.LookupDefaultConstructor(&record);
    return constructor && !constructor->isDeleted() &&
           constructor->getAccess() == clang::AS_public && record.allowConstDefaultInit();
  }

  void add_function(FunctionDecl& function) {
    if (!function.doesThisDeclarationHaveABody() || !function.getIdentifier() ||
        function.isFunctionTemplateSpecialization() || function.isConsteval()) {
      return;
    }
    if (scope_of(function).empty() && function.getName() == "cubist_exports") {
      exports.push_back(&function);
    } else if (takes_scope(function)) {
      add({&function, &function});
    }
  }

  /// A lambda, a function object, or another name for a function, such as a template's instance.
  void add_constant(clang::VarDecl& variable) {
    if (!variable.hasInit() || variable.isTemplated()) {
      return;
    }
    const Expr* value = variable.getInit()->IgnoreUnlessSpelledInSource();
    if (const auto* address = dyn_cast<clang::UnaryOperator>(value)) {
      value = address->getSubExpr();
    }
    FunctionDecl* function = nullptr;
    if (const auto* record = variable.getType()->getAsCXXRecordDecl()) {
      function = is_own(*record) ? call_operator_of(record) : nullptr;
      named_classes_.insert(record->getCanonicalDecl());
    } else if (auto* name = dyn_cast<clang::DeclRefExpr>(const_cast<Expr*>(value))) {
      function = dyn_cast<FunctionDecl>(name->getDecl());
    }
    if (function && takes_scope(*function)) {
      add({&variable, function});
    }
  }

  void add(const Entry& entry) {
    entries.push_back(entry);
    note_calls(entry.function->getBody());
  }

  void note_calls(const clang::Stmt* statement) {
    if (statement == nullptr) {
      return;
    }
    if (const auto* call = dyn_cast<clang::CallExpr>(statement); call && call->getDirectCallee()) {
      called_.insert(call->getDirectCallee()->getCanonicalDecl());
      if (const auto* pattern = call->getDirectCallee()->getTemplateInstantiationPattern()) {
        called_.insert(pattern->getCanonicalDecl());
      }
    } else if (const auto* pending = dyn_cast<clang::UnresolvedLookupExpr>(statement)) {
      for (const NamedDecl* candidate : pending->decls()) {  // of a call in a template
        called_.insert(candidate->getUnderlyingDecl()->getCanonicalDecl());
      }
    }
    for (const clang::Stmt* child : statement->children()) {
      note_calls(child);
    }
  }

  clang::Sema& sema_;
  clang::ASTContext& context_;
  std::vector<clang::Decl*> outermost_;
  std::set<const clang::Decl*> named_classes_;
  std::set<const clang::Decl*> called_;
  std::set<const clang::Decl*> expanded_;
};

/// Turns text into tokens. In it, `@0` stands for a type or a declaration itself, so that nothing
/// of the user's needs to be spelled or looked up.
class Tokens {
 public:
  explicit Tokens(clang::Preprocessor& preprocessor) : preprocessor_(preprocessor) {}

  string refer(QualType type) { return refer(clang::tok::annot_typename, type.getAsOpaquePtr()); }
  string refer(NamedDecl* declaration) { return refer(clang::tok::annot_non_type, declaration); }

  /// Every token is placed at `place`, which is the line that a `Here` among them gives.
  void add(const string& text, clang::SourceLocation place) {
    const llvm::StringRef kept =
        llvm::StringSaver{preprocessor_.getPreprocessorAllocator()}.save(text);
    clang::Lexer lexer{place, preprocessor_.getLangOpts(), kept.begin(), kept.begin(), kept.end()};
    clang::Token token{};
    for (lexer.LexFromRawLexer(token); token.isNot(clang::tok::eof); lexer.LexFromRawLexer(token)) {
      if (token.is(clang::tok::raw_identifier)) {
        preprocessor_.LookUpIdentifierInfo(token);
      } else if (token.is(clang::tok::unknown)) {
        lexer.LexFromRawLexer(token);
        token = references_[std::stoul(string(token.getLiteralData(), token.getLength()))];
        token.setAnnotationEndLoc(place);
      }
      token.setLocation(place);
      tokens_.push_back(token);
    }
  }

  void enter() {
    if (tokens_.empty()) {
      return;  // Clang crashes on an empty stream
    }
    preprocessor_.EnterTokenStream(
        llvm::ArrayRef<clang::Token>(tokens_).copy(preprocessor_.getPreprocessorAllocator()),
        /*DisableMacroExpansion=*/true, /*IsReinject=*/false);
  }

 private:
  string refer(clang::tok::TokenKind kind, void* value) {
    clang::Token& token = references_.emplace_back();
    token.startToken();
    token.setKind(kind);
    token.setAnnotationValue(value);
    return "@" + std::to_string(references_.size() - 1) + " ";
  }

  clang::Preprocessor& preprocessor_;
  std::vector<clang::Token> references_;
  std::vector<clang::Token> tokens_;
};

/// Writes the calls that describe one function.
class Writer {
 public:
  Writer(const clang::ASTContext& context, Tokens& tokens) : context_(context), tokens_(tokens) {}

  string describe(const Entry& entry, bool is_called) {
    const string start = "cubist_listing.function(" + literal(name_of(*entry.name)) + ", " +
                         literal(scope_of(*entry.name)) + (is_called ? ", true);" : ", false);");
    string refusal = refusal_of(entry);
    string reads;
    string arguments;
    for (unsigned i = 1; refusal.empty() && i < entry.function->getNumParams(); ++i) {
      const clang::ParmVarDecl& parameter = *entry.function->getParamDecl(i);
      const QualType type = parameter.getType();
      const string local = "argument" + std::to_string(i);
      const string name = parameter.getName().empty() ? local : parameter.getNameAsString();
      const bool is_changed =
          type->isRValueReferenceType() ||
          (type->isReferenceType() && !type->getPointeeType().isConstQualified());
      if (is_changed && can_be_given(plain(type))) {
        refusal = "it may change its parameter '" + name +
                  "'; a kernel takes each by value or by const reference, even an output";
      } else if (can_be_given(plain(type))) {
        reads += "const auto " + local + " = " + read(plain(type), name, default_of(parameter));
        reads += ';';
        arguments += ", " + local;
      } else if (parameter.hasDefaultArg()) {
        break;  // C++ supplies this one and the rest.
      } else {
        refusal = "its parameter '" + name + "' is a " +
                  type.getAsString(context_.getPrintingPolicy()) +
                  ", which only C++ can give; call it from a function whose parameters are "
                  "tensors, Values, Sizes, numbers, enumerations, strings, optionals of those, or "
                  "plain structs of them";
      }
    }
    if (!refusal.empty()) {
      return start + "cubist_listing.refusal(" + literal(refusal) + ");";
    }
    return start + calls_ + "cubist_listing.body([](::cubist::loadable::Reader& reader) {" + reads +
           "(" + callee_of(entry) + ")(reader.scope()" + arguments + "); });";
  }

 private:
  string callee_of(const Entry& entry) {
    if (const auto* record = dyn_cast<CXXRecordDecl>(entry.name)) {
      return tokens_.refer(context_.getCanonicalTagType(record)) + "{}";
    }
    const bool is_object = entry.function->getOverloadedOperator() == clang::OO_Call;
    return tokens_.refer(is_object ? entry.name : entry.function);
  }

  static string refusal_of(const Entry& entry) {
    if (!entry.refusal.empty()) {
      return entry.refusal;
    }
    const FunctionDecl& function = *entry.function;
    const string name = entry.name->getNameAsString();
    if (function.isTemplated()) {
      return "it is a template; name an instance, as in `constexpr auto " + name +
             "_f32 = " + name + "<f32>;`, or call it from a function that is no template";
    }
    if (!function.getReturnType()->isVoidType()) {
      return "it returns a value, as a helper does; call it from a kernel, which returns void";
    }
    const auto* method = dyn_cast<CXXMethodDecl>(&function);
    if (!method || method->isStatic() || clang::isLambdaCallOperator(method)) {
      return {};
    }
    if (method->getOverloadedOperator() != clang::OO_Call) {
      return "it is a member that needs an object; make it static, or call it from a function";
    }
    return method->isConst() ? "" : "its operator() may change the object; make it const";
  }

  static QualType plain(QualType type) {
    return type.getNonReferenceType().getCanonicalType().getUnqualifiedType();
  }

  static const Expr* default_of(const clang::ParmVarDecl& parameter) {
    const Expr* value = nullptr;
    if (parameter.hasUninstantiatedDefaultArg()) {
      value = parameter.getUninstantiatedDefaultArg();
    } else if (parameter.hasDefaultArg()) {
      value = parameter.getDefaultArg();
    }
    return value && !value->isInstantiationDependent() ? value : nullptr;
  }

  /// Whether `Reader::next` takes it.
  [[nodiscard]] bool is_single(QualType type, bool may_be_optional = true) const {
    const string name = class_of(type);
    if (name == "std::optional") {
      return may_be_optional && is_single(argument_of(type, 0).getAsType(), false);
    }
    if (name == "std::basic_string" || name == "std::basic_string_view") {
      return argument_of(type, 0).getAsType()->isCharType();
    }
    if (type->isPointerType()) {
      return context_.hasSameType(type->getPointeeType(), context_.CharTy.withConst());
    }
    if (type->isEnumeralType() || (type->isBuiltinType() && type->isIntegerType())) {
      return context_.getTypeSize(type) <= 64;
    }
    return context_.hasSameType(type, context_.FloatTy) ||
           context_.hasSameType(type, context_.DoubleTy) || name == "cubist::TensorRef" ||
           name == "cubist::TmaTensor" || name == "cubist::UntypedParameter" ||
           name == "cubist::Value" || name == "cubist::Size";
  }

  [[nodiscard]] bool can_be_given(QualType type) const {
    const auto* record = type->getAsCXXRecordDecl();
    if (is_single(type)) {
      return true;
    }
    if (!record || !record->hasDefinition() || !record->isAggregate() || record->isUnion() ||
        record->getNumBases() != 0) {
      return false;
    }
    for (const clang::FieldDecl* field : record->fields()) {
      if (field->getName().empty() || field->getType()->isReferenceType() ||
          !can_be_given(plain(field->getType()))) {
        return false;
      }
    }
    return true;
  }

  /// Describes a parameter, and gives the expression that makes it. `initial` may be null.
  string read(QualType type, const string& name, const Expr* initial) {
    const string reference = tokens_.refer(type);
    initial = initial ? origin_of(initial) : nullptr;
    if (is_single(type)) {
      calls_ += "cubist_listing.parameter(" + literal(name) + ", ::cubist::loadable::form_of<" +
                reference + ">);";
      const bool is_optional = class_of(type) == "std::optional";
      describe_enumerators(is_optional ? argument_of(type, 0).getAsType() : type);
      if (initial) {
        describe_default(*initial, is_optional);
      }
      return "reader.next<" + reference + ">()";
    }
    const auto* braces = dyn_cast_or_null<clang::InitListExpr>(initial);
    string made = reference + "{";
    for (const clang::FieldDecl* field : type->getAsCXXRecordDecl()->fields()) {
      const Expr* own = initial ? nullptr : field->getInClassInitializer();
      made += read(plain(field->getType()), name + '.' + field->getNameAsString(),
                   braces ? braces->getInit(field->getFieldIndex()) : own);
      made += ',';
    }
    return made + "}";
  }

  static string bits_of(const llvm::APSInt& number) {
    return std::to_string(number.extOrTrunc(64).getZExtValue()) + "U";
  }

  void describe_enumerators(QualType type) {
    if (const clang::EnumDecl* enumeration = type->getAsEnumDecl()) {
      for (const clang::EnumConstantDecl* each : enumeration->enumerators()) {
        calls_ += "cubist_listing.enumerator(" + literal(each->getName()) + ", " +
                  bits_of(each->getInitVal()) + ");";
      }
    }
  }

  /// A default that is no constant is left out, so a call must give that parameter.
  void describe_default(const Expr& value, bool is_optional) {
    const auto* made = dyn_cast<clang::CXXConstructExpr>(&value);
    const bool is_empty = made && made->getNumArgs() == 0;
    const auto* text = dyn_cast<clang::StringLiteral>(&value);
    Expr::EvalResult result;
    if (is_optional && (class_of(value.getType()) == "std::nullopt_t" ||
                        (is_empty && class_of(value.getType()) == "std::optional"))) {
      calls_ += "cubist_listing.default_absent();";
    } else if (text || (is_empty && class_of(value.getType()).starts_with("std::basic_string"))) {
      calls_ += "cubist_listing.default_text(" + literal(text ? text->getBytes() : "") + ");";
    } else if (value.EvaluateAsRValue(result, context_) && result.Val.isInt()) {
      const char* type = result.Val.getInt().isSigned() ? "i64" : "u64";
      describe_number(value.getType()->isBooleanType() ? "boolean" : type, result.Val.getInt());
    } else if (result.Val.isFloat()) {
      const llvm::APFloat wide{result.Val.getFloat().convertToDouble()};
      describe_number("f64", llvm::APSInt{wide.bitcastToAPInt()});
    }
  }

  void describe_number(const string& type, const llvm::APSInt& number) {
    calls_ += "cubist_listing.default_number(::cubist::DType::" + type + ", " + bits_of(number);
    calls_ += ");";
  }

  const clang::ASTContext& context_;
  Tokens& tokens_;
  string calls_;
};

class ListKernels : public clang::PragmaHandler {
 public:
  explicit ListKernels(const clang::CompilerInstance& compiler)
      : PragmaHandler("list_kernels"), compiler_(compiler) {}

  void HandlePragma(clang::Preprocessor& preprocessor, clang::PragmaIntroducer /*introducer*/,
                    clang::Token& /*name*/) override {
    preprocessor.DiscardUntilEndOfDirective();
    if (preprocessor.getDiagnostics().hasErrorOccurred()) {
      return;
    }
    const clang::ASTContext& context = compiler_.getASTContext();
    const auto place_of = [&](clang::SourceLocation place) {
      return context.getSourceManager().getExpansionLoc(place);
    };
    const Finder found{compiler_.getSema()};
    Tokens tokens{preprocessor};
    for (const Entry& entry : found.entries) {
      tokens.add(Writer{context, tokens}.describe(entry, found.serves_others(entry)),
                 place_of(entry.place));
    }
    for (FunctionDecl* exports : found.exports) {
      tokens.add("cubist_listing.exports(" + tokens.refer(exports) + ");",
                 place_of(exports->getLocation()));
    }
    tokens.enter();
  }

 private:
  const clang::CompilerInstance& compiler_;
};

/// A pragma's handler is given no syntax tree, so an action, which is, installs it.
class InstallPragma : public clang::PluginASTAction {
 protected:
  std::unique_ptr<clang::ASTConsumer> CreateASTConsumer(clang::CompilerInstance& compiler,
                                                        llvm::StringRef /*file*/) override {
    compiler.getPreprocessor().AddPragmaHandler("cubist", new ListKernels{compiler});
    return std::make_unique<clang::ASTConsumer>();
  }

  bool ParseArgs(const clang::CompilerInstance& /*compiler*/,
                 const std::vector<string>& /*arguments*/) override {
    return true;
  }

  ActionType getActionType() override { return AddBeforeMainAction; }
};

const clang::FrontendPluginRegistry::Add<InstallPragma> registration{
    "cubist-kernel-list", "lists a file's kernels for Python and for cubist check"};

}  // namespace
