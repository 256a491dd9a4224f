// A user's module. Its templates are checked where they are instantiated.
export module staging_check.helpers;

import cubist;

export namespace helpers {

template <class Count>
void count_trips(cubist::Scope& s, const cubist::Value<cubist::i32>& trips, Count& count) {
  for ([[maybe_unused]] const auto k : s.range(trips)) {
    count += 1;
  }
}

template <class Body>
void in_first_lane(cubist::Scope& s, const Body& body) {
  s.if_(s.lane() == 0, body);
}

}  // namespace helpers
