// The check also covers a module's own unit, and the headers that it includes.
export module staging_check.refused;

import cubist;

extern "C++" {
#include "refused_in_a_header.hpp"
}

export void in_an_interface(cubist::Scope& s) {
  int n = 0;
  s.loop([&] { ++n; });  // expected-error {{'n'}}
}
