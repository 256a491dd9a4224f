// Hazard reports, which end a run.
module;
#include <optional>
#include <string>
#include <string_view>
#include <vector>

module cubist.sim:reports;

import cubist.ir;
import cubist.sim.verdict;
import :machine;

namespace cubist::sim {

using detail::concat;

struct Finding {
  Hazard hazard = Hazard::deadlock;
  std::string what;
  std::string remedy;
  Element element;
  std::optional<OpEvent> event;  ///< its first lane is the one named
  std::optional<OpEvent> other;
  std::optional<Site> other_site;  ///< instead of `other`, which cannot outlive its kernel
  std::vector<Wait> waits;
};

[[noreturn]] void report(Machine& machine, const Finding& finding);

/// Ends the run as incomplete.
[[noreturn]] void give_up(Machine& machine, std::string gap);

[[noreturn]] void report_invalid(const Step& step, int lane, std::string what, std::string remedy);

/// `taint` has reached `destination`, such as "an address".
[[noreturn]] void report_taint(Machine& machine, const OpEvent& event, Taint taint,
                               std::string_view destination);

[[noreturn]] void report_deadlock(Machine& machine);
[[noreturn]] void report_step_limit(Machine& machine, std::string what);

/// Every thread that can run is in a loop that only repeats itself.
[[noreturn]] void report_endless(Machine& machine);

/// Says what is wrong with `later`, which names `element`, and what to do about it.
Finding describe_conflict(const Machine& machine, const Conflict& conflict,
                          const AccessRecord& later, const std::string& element, bool is_global);

/// What to do about an asynchronous operation of this agent that may not be over.
std::string remedy_for_unfinished(Agent agent);

std::vector<SourceLine> lines_of(const ir::Program& program, ir::LocationId location);
Site site_of(const Machine& machine, const OpEvent& event);
Element element_at(const Machine& machine, const Place& place);
Element element_of(const Machine& machine, ir::VariableId variable, i64 index);

/// The same event, for other lanes of its warp.
inline OpEvent by_lanes(OpEvent event, LaneMask lanes) {
  event.epoch.lanes = lanes;
  return event;
}

/// Gives bytes that nothing wrote an origin that names their first reader.
Taint trace(Machine& machine, Taint taint, const OpEvent& reader, const Place& place);
Taint trace(Machine& machine, Taint taint, const OpEvent& reader, ir::VariableId variable,
            i64 index);

}  // namespace cubist::sim
