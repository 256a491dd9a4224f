module;
#include <array>
#include <boost/hana/tuple.hpp>
#include <boost/hana/unpack.hpp>
#include <concepts>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

export module cubist.thread:expand;

import cubist.runtime;
import :call_site;
import :scope;
import :signature;

export namespace cubist {

struct ExpandOptions {
  Target target = sm_90a;
  std::string name;  ///< if empty, that of the function, or of the function or file around a lambda
  bool simplify = true;
};

namespace detail {

Program run_expansion(const ExpandOptions& options, std::span<const Spec> specs,
                      FunctionRef<void(Signature&)> body, Here here);

template <class Function>
struct KernelTraits {
  static_assert(
      never<Function>,
      "a kernel returns void, takes Scope& first, and has no auto or template parameters");
};

template <class Function>
  requires requires { &Function::operator(); }
struct KernelTraits<Function> : KernelTraits<decltype(&Function::operator())> {};

template <class Class, class... Parameters>
struct KernelTraits<void (Class::*)(Scope&, Parameters...) const>
    : KernelTraits<void (*)(Scope&, Parameters...)> {};

template <class... Parameters>
struct KernelTraits<void (*)(Scope&, Parameters...)> {
  template <class Function>
  static void call(const Function& kernel, Signature& signature) {
    // Braces make the parameters in order.
    const boost::hana::tuple<std::remove_cvref_t<Parameters>...> parameters{
        Parameter<std::remove_cvref_t<Parameters>>::make(signature)...};
    signature.finish();
    signature.set_parameters(sizeof...(Parameters));
    const auto run = [&](const auto&... each) { kernel(Scope::current(), each...); };
    boost::hana::unpack(parameters, run);
  }
};

/// A target, or options, with the line of the call that they start.
struct ExpandRequest {
  ExpandOptions options;
  Here here;

  ExpandRequest(ExpandOptions given, Here caller = {}) : options(std::move(given)), here(caller) {}
  ExpandRequest(const Target& target, Here caller = {}) : options{.target = target}, here(caller) {}
};

struct CompileRequest {
  Device device;
  Here here;

  CompileRequest(Device given, Here caller = {}) : device(std::move(given)), here(caller) {}
};

}  // namespace detail

/// Runs `kernel` against a `Scope`, for a `Target` or with `ExpandOptions`.
///
/// `specs` follow the parameters. A tensor takes a `TensorSpec`, or a tensor to be exactly like; a
/// `Value` or `Size` takes `scalar(name)`; both may go without. An optional takes `std::nullopt` to
/// be absent. Any other parameter is a host value and is given as it is. A struct with `fields`
/// counts as its fields. What remains staged is passed at launch, in the same order.
template <class Function, class... Specs>
Program expand(const detail::ExpandRequest& request, const Function& kernel,
               const Specs&... specs) {
  const std::array<detail::Spec, sizeof...(Specs)> erased{detail::make_spec(specs)...};
  const auto body = [&](detail::Signature& signature) {
    detail::KernelTraits<std::decay_t<Function>>::call(kernel, signature);
  };
  return detail::run_expansion(request.options, erased, body, request.here);
}

/// Expands `kernel` for a device and loads it there.
template <class Function, class... Specs>
Executable compile(const detail::CompileRequest& request, const Function& kernel,
                   const Specs&... specs) {
  return request.device.load(expand({request.device.target(), request.here}, kernel, specs...));
}

/// The programs of a library that `cubist_add_kernels` builds.
class Exports {
 public:
  explicit Exports(const Target& target) : target_(target) {}

  [[nodiscard]] const Target& target() const { return target_; }
  [[nodiscard]] const std::vector<Program>& programs() const { return programs_; }

  /// Exports a program as a C function of that name.
  void add(std::string name, Program program);

  template <class Function, class... Specs>
    requires(!std::same_as<Function, Program>)
  void add(const LocatedText& name, const Function& kernel, const Specs&... specs) {
    const ExpandOptions options{.target = target_, .name = name.text};
    add(name.text, expand({options, name.here}, kernel, specs...));
  }

 private:
  Target target_;
  std::vector<Program> programs_;
};

}  // namespace cubist
