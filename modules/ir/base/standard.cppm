// The parts of the standard library that C++ looks up without the program naming them. With these,
// an importer can loop over, compare or unpack what Cubist returns, and include no header for it.
module;
#include <array>
#include <compare>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <new>
#include <optional>
#include <ostream>
#include <set>
#include <source_location>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <typeinfo>
#include <utility>
#include <variant>
#include <vector>

export module cubist.base:standard;

#ifdef __clang__

// NOLINTBEGIN(misc-unused-using-decls, cert-dcl58-cpp, bugprone-std-namespace-modification)
export namespace std {

using std::operator==;
using std::operator!=;
using std::operator<;
using std::operator<=;
using std::operator>;
using std::operator>=;
using std::operator<=>;
using std::operator+;
using std::operator-;
using std::operator<<;

using std::get;
using std::initializer_list;
using std::partial_ordering;
using std::source_location;
using std::strong_ordering;
using std::tuple_element;
using std::tuple_size;
using std::type_info;
using std::weak_ordering;

}  // namespace std

#ifdef __GLIBCXX__
// The iterators of libstdc++'s vectors, strings and spans.
export namespace __gnu_cxx {  // NOLINT(bugprone-reserved-identifier, readability-identifier-naming)

using __gnu_cxx::operator==;
using __gnu_cxx::operator<=>;
using __gnu_cxx::operator+;
using __gnu_cxx::operator-;

}  // namespace __gnu_cxx
#endif

export using ::operator new;
// NOLINTEND(misc-unused-using-decls, cert-dcl58-cpp, bugprone-std-namespace-modification)

#endif
