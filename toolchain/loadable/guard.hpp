// Turning an integer division by zero or a failed `assert` in a user's file into an
// `ExpansionError`. The builder has both call the handlers in guard.cpp.
#pragma once

#include <functional>
#include <string>

namespace cubist::loadable {

/// Calls `body` during an expansion. If it fails in one of those ways, its objects are not
/// destroyed, since the compiler has assumed that nothing throws there. `note` ends the message.
void call_guarded(const std::function<void()>& body, const std::string& note);

/// The same outside an expansion. It has a thread to itself, because a thread that has left an
/// expansion in this way would go on taking that for its current one.
void call_guarded_on_new_thread(const std::function<void()>& body);

}  // namespace cubist::loadable
