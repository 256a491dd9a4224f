// Users' structs, and standard containers, of staged and host fields.
module;
#include <boost/hana/for_each.hpp>
#include <boost/hana/tuple.hpp>
#include <boost/hana/unpack.hpp>
#include <concepts>
#include <cstddef>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

export module cubist.thread:fields;

import cubist.base;
import :bundle;
import :call_site;
import :size;
import :staged;
import :value;

export namespace cubist {

/// Names a struct's fields, all of them and in order:
///
///     struct Best {
///       Value<f32> score;
///       Value<i32> where;
///       static constexpr auto fields = field_list(&Best::score, &Best::where);
///     };
///
/// It can then be held in a `Var`, returned from `s.if_()`, shuffled, and be a kernel's parameter.
template <class... Members>
constexpr auto field_list(Members... members) {
  static_assert((std::is_member_object_pointer_v<Members> && ...),
                "field_list() takes pointers to members, such as &Point::x");
  return boost::hana::make_tuple(members...);
}

template <class T>
concept HasFields = requires { T::fields; };

namespace detail {

template <class T>
concept TupleLike = requires { std::tuple_size<T>::value; };

template <class T>
constexpr bool is_optional = false;
template <class T>
constexpr bool is_optional<std::optional<T>> = true;

template <class T>
constexpr bool is_vector = false;
template <class T>
constexpr bool is_vector<std::vector<T>> = !std::is_arithmetic_v<T>;

/// The present contents of a variable or an element; any other object is its own snapshot.
template <class X>
auto snapshot(const X& source) {
  if constexpr (requires { typename X::Snapshot; }) {
    return typename X::Snapshot{source.read()};
  } else {
    return source;
  }
}

inline void check_host_parts_agree(bool agree) {
  if (!agree) {
    refuse(
        "a host field, or whether an optional is set, differs between two sides that meet on "
        "the device; make that field a Value");
  }
}

/// Visits the staged parts of two objects side by side. Their host parts must be equal.
template <class T>
void zip_bundles(T& a, const T& b, FunctionRef<void(Bundle&, const Bundle&)> visit) {
  if constexpr (Staged<T>) {
    static_assert(std::derived_from<T, SnapshotOf<T>>,
                  "a struct that is copied as a whole holds Values, not Vars");
    visit(a.bundle(), b.bundle());
  } else if constexpr (HasFields<T>) {
    const auto zip_field = [&](auto field) { zip_bundles(a.*field, b.*field, visit); };
    boost::hana::for_each(T::fields, zip_field);
  } else if constexpr (TupleLike<T>) {
    const auto zip_elements = [&]<std::size_t... I>(std::index_sequence<I...>) {
      (zip_bundles(std::get<I>(a), std::get<I>(b), visit), ...);
    };
    zip_elements(std::make_index_sequence<std::tuple_size_v<T>>{});
  } else if constexpr (is_optional<T>) {
    check_host_parts_agree(a.has_value() == b.has_value());
    if (a.has_value()) {
      zip_bundles(*a, *b, visit);
    }
  } else if constexpr (is_vector<T>) {
    check_host_parts_agree(a.size() == b.size());
    for (std::size_t i = 0; i < a.size(); ++i) {
      zip_bundles(a[i], b[i], visit);
    }
  } else if constexpr (std::same_as<T, Size>) {
    check_host_parts_agree((a == b).is_certain());
  } else if constexpr (std::equality_comparable<T>) {
    check_host_parts_agree(a == b);
  } else {
    static_assert(never<T>,
                  "name this struct's fields: static constexpr auto fields = field_list(&T::x, "
                  "...). A tensor or a pointer cannot vary on the device: hold an index instead");
  }
}

/// A copy of `source` with each staged part replaced.
template <class T>
T map_bundles(const T& source, FunctionRef<Bundle(const Bundle&)> transform) {
  T result = source;
  const auto replace = [&](Bundle& to, const Bundle& from) { to = transform(from); };
  zip_bundles(result, source, replace);
  return result;
}

/// Builds a `T` from `make(std::type_identity<Field>)` for each field in order.
template <HasFields T, class Make>
T make_from_fields(const Make& make) {
  const auto make_all = [&]<class... Fields>(Fields T::*... /*fields*/) {
    return T{make(std::type_identity<Fields>{})...};
  };
  return boost::hana::unpack(T::fields, make_all);
}

}  // namespace detail

/// Chooses between two structs, field by field.
template <HasFields T>
T select(const Value<bool>& condition, const T& if_true, const T& if_false, Here here = {}) {
  const CallSite site{here};
  T result = if_true;
  const auto choose_part = [&](detail::Bundle& a, const detail::Bundle& b) {
    a = detail::choose(condition.bundle(), a, b);
  };
  detail::zip_bundles(result, if_false, choose_part);
  return result;
}

}  // namespace cubist
