module;
#include <span>
#include <string>
#include <variant>
#include <vector>

module cubist.loadable;

import cubist;
import cubist.untyped;

namespace cubist::loadable {

Reader::Reader(detail::Signature& signature, std::span<const Parameter> parameters,
               std::span<const Given> given)
    : signature_(&signature), parameters_(parameters), given_(given) {}

Scope& Reader::scope() {
  signature_->finish();
  return Scope::current();
}

bool Reader::skip_absent() {
  const auto* argument = std::get_if<Argument>(&given_[position_]);
  const bool is_absent = argument != nullptr && std::holds_alternative<std::monostate>(*argument);
  position_ += is_absent ? 1 : 0;
  return is_absent;
}

detail::AnyTensor Reader::tensor() {
  const Parameter& parameter = parameters_[position_];
  const DType type = parameter.type.value_or(std::get<TypedSpec>(given_[position_++]).dtype);
  detail::AnyTensor made =
      signature_->tensor({type, parameter.rank, parameter.access, parameter.demands_tma});
  made.writable = parameter.access != Access::in;
  return made;
}

detail::AnyValue Reader::scalar() {
  return signature_->scalar(parameters_[position_++].type.value_or(DType::i64));
}

Size Reader::size() {
  ++position_;
  return signature_->size();
}

const std::string& Reader::text() {
  return std::get<std::string>(std::get<Argument>(given_[position_++]));
}

f64 Reader::real() {
  return std::get<f64>(std::get<Argument>(given_[position_++]));
}

i64 Reader::integer() {
  return std::get<i64>(std::get<Argument>(given_[position_++]));
}

void Listing::function(const char* name, const char* scope, bool is_called, Here here) {
  file_->functions.push_back(
      {.name = name,
       .scope = scope,
       .place = detail::concat(here.where.file_name(), ':', here.where.line()),
       .here = here,
       .is_called = is_called});
}

void Listing::refusal(const char* reason) {
  file_->functions.back().refusal = reason;
}

void Listing::body(void (*call)(Reader&)) {
  file_->functions.back().body = call;
}

void Listing::parameter(const char* name, Form form) {
  file_->functions.back().parameters.push_back({.name = name,
                                                .kind = form.kind,
                                                .rank = form.rank,
                                                .access = form.access,
                                                .demands_tma = form.demands_tma,
                                                .is_optional = form.is_optional});
  if (form.has_type) {
    latest_parameter().type = form.type;
  }
}

void Listing::enumerator(const char* name, u64 bits) {
  latest_parameter().enumerators.push_back({name, static_cast<i64>(bits)});
}

void Listing::default_absent() {
  latest_parameter().default_value.emplace();
}

void Listing::default_text(const char* text) {
  latest_parameter().default_value = std::string{text};
}

void Listing::default_number(DType type, u64 bits) {
  Parameter& parameter = latest_parameter();
  if (type == DType::boolean) {
    parameter.default_value = bits != 0;
  } else if (type == DType::f64) {
    parameter.default_value = from_bits<f64>(bits);
  } else if (type == DType::i64) {
    parameter.default_value = from_bits<i64>(bits);
  } else {
    parameter.default_value = bits;
  }
  for (const Enumerator& enumerator : parameter.enumerators) {
    if (enumerator.value == from_bits<i64>(bits)) {
      parameter.default_value = enumerator.name;
    }
  }
}

void Listing::exports(decltype(File::exports) add) {
  file_->exports = add;
}

void Listing::exports(decltype(File::shaped_exports) add) {
  file_->shaped_exports = add;
}

Parameter& Listing::latest_parameter() const {
  return file_->functions.back().parameters.back();
}

}  // namespace cubist::loadable
