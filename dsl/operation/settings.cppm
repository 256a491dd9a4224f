// Names and help for the members of a description's `Settings`, `Sizes` and `Config`.
module;
#include <algorithm>
#include <array>
#include <boost/hana/for_each.hpp>
#include <boost/hana/length.hpp>
#include <boost/hana/tuple.hpp>
#include <concepts>
#include <cstddef>
#include <limits>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

export module cubist.operation:settings;

import cubist.dispatch.calls;
import cubist.operation.core;
import cubist.untyped;

export namespace cubist::op {

/// A member that is a bool, an integer, an f32, an enumeration, an array of integers, or an
/// optional of one of those.
template <class Struct, class Member>
struct Setting {
  const char* name;
  Member Struct::* member;
  const char* help;
  const char* choices = "";
  i64 least = 0;
  i64 most = std::numeric_limits<i64>::max();
  bool is_required = false;

  /// An enumeration's words, from 0 on, with spaces between them.
  [[nodiscard]] constexpr Setting among(const char* words) const {
    Setting changed = *this;
    changed.choices = words;
    return changed;
  }

  /// For values that come by name. By default, integers go from 0 to the most that the type holds.
  [[nodiscard]] constexpr Setting within(i64 low, i64 high) const {
    Setting changed = *this;
    changed.least = low;
    changed.most = high;
    return changed;
  }

  [[nodiscard]] constexpr Setting required() const {
    Setting changed = *this;
    changed.is_required = true;
    return changed;
  }
};

template <class Struct, class Member>
constexpr Setting<Struct, Member> setting(const char* name, Member Struct::* member,
                                          const char* help = "") {
  return {name, member, help};
}

/// A member that only C++ can give, such as a user's function. It converts to whether it is set.
/// A call that sets one is checked every time.
template <class Struct, class Member>
struct Opaque {
  Member Struct::* member;
};

template <class Struct, class Member>
constexpr Opaque<Struct, Member> opaque(Member Struct::* member) {
  return {member};
}

/// `static constexpr auto list = op::settings(op::setting(...), ...);`, with every member.
template <class... Each>
constexpr auto settings(Each... each) {
  return boost::hana::make_tuple(each...);
}

struct NoSettings {
  static constexpr auto list = settings();
};

namespace detail {

template <class T>
std::optional<SettingValue> value_of(const T& member) {
  if constexpr (cubist::detail::is_optional<T>) {
    return member ? detail::value_of(*member) : std::nullopt;
  } else if constexpr (std::same_as<T, bool>) {
    return member;
  } else if constexpr (std::integral<T> || std::is_enum_v<T>) {
    return static_cast<i64>(member);
  } else if constexpr (std::floating_point<T>) {
    return static_cast<f64>(member);
  } else {
    return std::vector<i64>(member.begin(), member.end());
  }
}

template <class T>
void set_member(T& member, const SettingValue& value) {
  if constexpr (cubist::detail::is_optional<T>) {
    set_member(member.emplace(), value);
  } else if constexpr (std::same_as<T, bool>) {
    member = std::get<bool>(value);
  } else if constexpr (std::integral<T> || std::is_enum_v<T>) {
    member = static_cast<T>(std::get<i64>(value));
  } else if constexpr (std::floating_point<T>) {
    member = static_cast<T>(std::get<f64>(value));
  } else {
    for (std::size_t i = 0; i < member.size(); ++i) {
      member[i] = static_cast<T::value_type>(std::get<std::vector<i64>>(value)[i]);
    }
  }
}

template <class T>
void describe_type(SettingInfo& info) {
  using enum SettingInfo::Kind;
  if constexpr (cubist::detail::is_optional<T>) {
    describe_type<typename T::value_type>(info);
  } else if constexpr (std::same_as<T, bool>) {
    info.kind = flag;
  } else if constexpr (std::is_enum_v<T>) {
    info.kind = choice;
  } else if constexpr (std::floating_point<T>) {
    info.kind = real;
  } else if constexpr (std::integral<T>) {
    constexpr auto most = std::numeric_limits<T>::max();
    info.kind = integer;
    info.most = std::cmp_less(most, info.most) ? static_cast<i64>(most) : info.most;
  } else {
    describe_type<typename T::value_type>(info);
    info.kind = integers;
    info.count = std::tuple_size_v<T>;
  }
}

template <class T>
void note_member(CallForm& form, const T& member) {
  if constexpr (cubist::detail::is_optional<T>) {
    form.note(member.has_value() ? 1 : 0);
    if (member) {
      note_member(form, *member);
    }
  } else if constexpr (std::integral<T> || std::is_enum_v<T>) {
    form.note(static_cast<i64>(member));
  } else if constexpr (std::floating_point<T>) {
    form.note(static_cast<i64>(to_bits(member)));
  } else {
    for (const auto& element : member) {
      note_member(form, element);
    }
  }
}

/// Calls `visit` with each `Setting` of the struct's list.
template <class Struct, class Visit>
void for_each_setting(const Visit& visit) {
  constexpr std::size_t count = decltype(boost::hana::length(Struct::list))::value;
  static_assert(!cubist::detail::takes_initialisers<Struct>(std::make_index_sequence<count + 1>{}),
                "this struct's list leaves out a member; add an op::setting() for it");
  const auto unless_opaque = [&](const auto& each) {
    if constexpr (requires { each.name; }) {
      visit(each);
    }
  };
  boost::hana::for_each(Struct::list, unless_opaque);
}

template <class Struct>
ListedValues values_of(const Struct& object) {
  ListedValues values;
  const auto add = [&](const auto& each) {
    values.push_back(detail::value_of(object.*each.member));
  };
  for_each_setting<Struct>(add);
  return values;
}

template <class Struct>
Struct made_from(const ListedValues& values) {
  Struct object{};
  std::size_t next = 0;
  const auto set = [&](const auto& each) {
    if (const std::optional<SettingValue>& value = values[next++]) {
      set_member(object.*each.member, *value);
    }
  };
  for_each_setting<Struct>(set);
  return object;
}

template <class Struct>
std::vector<SettingInfo> setting_infos() {
  std::vector<SettingInfo> infos;
  const auto add = [&]<class Owner, class Member>(const Setting<Owner, Member>& each) {
    infos.push_back({.name = each.name,
                     .help = each.help,
                     .least = each.least,
                     .most = each.most,
                     .choices = words_of(each.choices),
                     .is_required = each.is_required});
    describe_type<Member>(infos.back());
  };
  for_each_setting<Struct>(add);
  return with_defaults(std::move(infos), detail::values_of(Struct{}));
}

template <class Struct>
void note_settings(CallForm& form, const Struct& object) {
  const auto note = [&](const auto& each) { note_member(form, object.*each.member); };
  for_each_setting<Struct>(note);
}

template <class Struct>
bool has_opaque(const Struct& object) {
  bool has = false;
  const auto look = [&](const auto& each) {
    if constexpr (!requires { each.name; }) {
      has = has || static_cast<bool>(object.*each.member);
    }
  };
  boost::hana::for_each(Struct::list, look);
  return has;
}

}  // namespace detail

}  // namespace cubist::op
