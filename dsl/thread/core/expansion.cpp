module;
#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <source_location>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist::detail {
namespace {

thread_local Expansion* active = nullptr;
std::atomic<u32> serials{1};

/// Messages should point at the kernel, not at the library code between it and the recorder.
bool is_inside_dsl(std::string_view file) {
  constexpr std::string_view this_file = std::source_location::current().file_name();
  constexpr std::string_view root = this_file.substr(0, this_file.rfind("thread/core/"));
  constexpr std::array installed{"/cubist/modules/thread/", "/cubist/modules/tile/",
                                 "/cubist/modules/untyped/"};
  const auto is_under = [&](const char* folder) { return file.find(folder) != file.npos; };
  return (!root.empty() && file.starts_with(root)) || std::ranges::any_of(installed, is_under);
}

/// Nor should they point into `std::swap` or a container.
bool is_standard_header(std::string_view file) {
  return file.find("/include/c++/") != file.npos;
}

}  // namespace

u32 next_serial() {
  return ++serials;
}

u32 latest_serial() {
  return serials;
}

Expansion::Expansion(std::string name, const Target& target)
    : program{.name = std::move(name), .target = target},
      outer_(active),
      serial_(next_serial()),
      kernel_(std::make_unique<KernelRecorder>(*this, program.name)) {
  active = this;
}

Expansion::~Expansion() {
  active = outer_;
}

Expansion* Expansion::current_or_null() {
  return active;
}

Expansion& Expansion::current() {
  if (active == nullptr) {
    throw ExpansionError(
        "staged code ran outside a kernel: pass the function to expand() or compile()");
  }
  return *active;
}

void Expansion::next_kernel(std::string name) {
  if (!kernel_->is_blank()) {
    complete_kernel(*this);
    program.kernels.push_back(std::move(kernel_->kernel));
    program.plan.launches.push_back(std::move(kernel_->launch));
  }
  kernel_ = std::make_unique<KernelRecorder>(*this, std::move(name));
}

ir::ExpressionId Expansion::intern(const ir::Expression& expression) {
  const ExpressionKey key{expression.kind,
                          expression.constant,
                          expression.argument,
                          expression.axis,
                          ir::index(expression.operands[0]),
                          ir::index(expression.operands[1])};
  const auto next = static_cast<ir::ExpressionId>(program.plan.expressions.size());
  const auto [entry, is_new] = expressions_.try_emplace(key, next);
  if (is_new) {
    count_operation();
    program.plan.expressions.push_back(expression);
    if (expression.is_binary() && expression.kind <= ir::ExpressionKind::remainder &&
        location() != ir::LocationId::unknown) {
      program.plan.expressions.back().location = location();
      if (!program.plan.lines.contains(location())) {
        program.plan.lines.emplace(location(), program.locations.describe(location()));
      }
    }
  }
  return entry->second;
}

Size Expansion::reserve_workspace(const Size& bytes) {
  const Size offset = workspace_bytes_.value_or(0);
  // Not an assignment, since it may happen in any staged block.
  workspace_bytes_.emplace(offset + bytes);
  return offset;
}

void Expansion::add_check(ir::Check check) {
  if (checked_.insert(check.condition).second) {
    program.plan.checks.push_back(std::move(check));
  }
}

void Expansion::count_operation() {
  if (!pending_error.empty()) {
    throw ExpansionError(pending_error);
  }
  if (++operations_ > max_operations) {
    refuse("the program has more than ", max_operations,
           " operations; a C++ loop is unrolled, so write long ones with s.range()");
  }
}

ir::LocationId Expansion::location() const {
  return call_site == ir::LocationId::unknown ? last_site_ : call_site;
}

void Expansion::enter(Here here) {
  const std::source_location& where = here.where;
  if (is_inside_dsl(where.file_name()) || is_standard_header(where.file_name())) {
    return;
  }
  const auto [entry, is_new] = locations_.try_emplace({where.file_name(), where.line(), call_site});
  if (is_new) {
    functions.push_back(where.function_name());
    entry->second = program.locations.add(
        {.file = where.file_name(), .line = static_cast<int>(where.line()), .caller = call_site});
  }
  call_site = entry->second;
  last_site_ = call_site;
}

void throw_expansion_error(const std::string& message) {
  if (active == nullptr) {
    throw ExpansionError(message);
  }
  if (!active->pending_error.empty()) {
    throw ExpansionError(active->pending_error);
  }
  if (active->location() == ir::LocationId::unknown) {
    throw ExpansionError(message);
  }
  throw ExpansionError(
      concat(active->program.locations.describe(active->location()), ": ", message));
}

}  // namespace cubist::detail

namespace cubist {

CallSite::CallSite(Here here, Here holder) {
  if (detail::Expansion* expansion = detail::Expansion::current_or_null()) {
    outer_ = static_cast<u32>(expansion->call_site);
    was_inside_dsl_ =
        std::exchange(expansion->inside_dsl, detail::is_inside_dsl(holder.where.file_name()));
    expansion->enter(here);
  }
}

CallSite::~CallSite() {
  if (detail::Expansion* expansion = detail::Expansion::current_or_null()) {
    expansion->call_site = ir::LocationId{outer_};
    expansion->inside_dsl = was_inside_dsl_;
  }
}

void CallSite::call_back(FunctionRef<void()> body) const {
  detail::Expansion& expansion = detail::Expansion::current();
  const ir::LocationId inner = std::exchange(expansion.call_site, ir::LocationId{outer_});
  const bool inside_dsl = std::exchange(expansion.inside_dsl, was_inside_dsl_);
  body();
  expansion.call_site = inner;
  expansion.inside_dsl = inside_dsl;
}

}  // namespace cubist
