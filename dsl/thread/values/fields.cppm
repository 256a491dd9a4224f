// Users' structs, and standard containers, of staged and host fields.
module;
#include <boost/hana/for_each.hpp>
#include <boost/hana/length.hpp>
#include <boost/hana/tuple.hpp>
#include <boost/hana/unpack.hpp>
#include <concepts>
#include <cstddef>
#include <memory>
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

/// A struct is returned as a constant, since an assignment to it would store nothing.
template <class T>
using Returned = std::conditional_t<Staged<T>, T, const T>;

template <class X>
using ReturnedFor = Returned<decltype(snapshot(std::declval<const X&>()))>;

inline void check_host_parts_agree(bool agree) {
  if (!agree) {
    refuse(
        "a host field, or whether an optional is set, differs between two sides that meet on "
        "the device; make that field a Value");
  }
}

struct FieldLayout {
  i64 offset;
  i64 size;
};

struct StructLayout {
  std::vector<FieldLayout> fields;  ///< those that are listed, unless they are empty
  i64 size;
  i64 alignment;
  bool has_more_members;
  bool is_polymorphic;
};

/// Refuses a list that leaves a member out, or has one twice.
void check_field_list(StructLayout layout, bool needs_order);

/// Stands for any one member in the braces that initialise a `T`.
template <class T, std::size_t Position>
struct AnyMember {
  template <class Member>
    requires(!std::is_base_of_v<Member, T>)
  operator Member() const;
};

template <class T, std::size_t... I>
constexpr bool takes_initialisers(std::index_sequence<I...> /*positions*/) {
  if constexpr (std::is_aggregate_v<T>) {
    return requires { T{AnyMember<T, I>{}...}; };
  } else {
    return false;
  }
}

template <HasFields T>
void check_fields(const T& object, bool needs_order = false) {
  constexpr std::size_t listed = decltype(boost::hana::length(T::fields))::value;
  StructLayout layout{
      .size = sizeof(T),
      .alignment = alignof(T),
      .has_more_members = takes_initialisers<T>(std::make_index_sequence<listed + 1>{}),
      .is_polymorphic = std::is_polymorphic_v<T>};
  const auto add_field = [&](auto field) {
    if constexpr (!std::is_empty_v<std::remove_cvref_t<decltype(object.*field)>>) {
      const i64 offset = reinterpret_cast<const char*>(std::addressof(object.*field)) -
                         reinterpret_cast<const char*>(std::addressof(object));
      layout.fields.push_back({.offset = offset, .size = sizeof(object.*field)});
    }
  };
  boost::hana::for_each(T::fields, add_field);
  check_field_list(std::move(layout), needs_order);
}

/// Visits the staged parts of two objects side by side. Their host parts must be equal.
template <class T>
void zip_bundles(T& a, const T& b, FunctionRef<void(Bundle&, const Bundle&)> visit) {
  if constexpr (Staged<T>) {
    static_assert(std::derived_from<T, SnapshotOf<T>>,
                  "a struct that is copied as a whole holds Values, not Vars");
    visit(a.bundle(), b.bundle());
  } else if constexpr (HasFields<T>) {
    check_fields(a);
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
  T made = boost::hana::unpack(T::fields, make_all);
  check_fields(made, std::is_aggregate_v<T>);
  return made;
}

}  // namespace detail

/// Chooses between two structs, field by field.
template <HasFields T>
detail::Returned<T> select(const Value<bool>& condition, const T& if_true, const T& if_false,
                           Here here = {}) {
  const CallSite site{here};
  T result = if_true;
  const auto choose_part = [&](detail::Bundle& a, const detail::Bundle& b) {
    a = detail::choose(condition.bundle(), a, b);
  };
  detail::zip_bundles(result, if_false, choose_part);
  return result;
}

}  // namespace cubist
