#pragma once

inline void in_a_header(cubist::Scope& s) {
  int n = 0;
  s.loop([&] { ++n; });  // expected-error {{'n'}}
}
