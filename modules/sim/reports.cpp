// Builds hazard reports, with source lines and element names.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module cubist.sim;

import cubist.ir;
import :reports;

namespace cubist::sim {
namespace {

constexpr std::size_t first_traced_origin = ir::index(Origin::never_written) + 1;

std::string describe_wait(const Wait& wait) {
  if (wait.object.empty()) {
    return concat(describe(wait.site), "\n    running");
  }
  std::string text =
      concat(describe(wait.site), "\n    ", wait.threads,
             wait.threads == 1 ? " thread waits for " : " threads wait for ", wait.object);
  if (wait.expected != 0) {
    text += concat(", which has ", wait.actual, " of ", wait.expected);
  }
  if (wait.expected_bytes != 0 || wait.actual_bytes != 0) {
    text += concat(" arrivals and ", wait.actual_bytes, " of ", wait.expected_bytes, " bytes");
  }
  return text;
}

std::string compose(const Report& report, std::string_view what) {
  constexpr std::size_t waits_shown = 12;
  std::string text = concat(name_of(report.hazard), " in kernel '", report.kernel, "': ", what);
  if (report.site) {
    text += concat("\n  here:    ", describe(*report.site));
  }
  if (report.other) {
    text += concat("\n  earlier: ", describe(*report.other));
  }
  for (std::size_t i = 0; i < std::min(report.waits.size(), waits_shown); ++i) {
    text += concat("\n  ", describe_wait(report.waits[i]));
  }
  if (report.waits.size() > waits_shown) {
    text += concat("\n  and ", report.waits.size() - waits_shown, " more");
  }
  return concat(text, "\n  remedy:  ", report.remedy, "\n  seed:    ", report.seed);
}

/// Where the language does the synchronising, as in a ring, it has its own advice to give.
std::string remedy_for(const Machine& machine, const Finding& finding) {
  const auto& buffers = machine.kernel.shared_buffers;
  const auto buffer = std::ranges::find(buffers, finding.element.buffer, &ir::SharedBuffer::name);
  if (buffer == buffers.end() || buffer->advice.empty()) {
    return finding.remedy;
  }
  switch (finding.hazard) {
    case Hazard::absent_block:
    case Hazard::deadlock:
    case Hazard::unfinished_copy:
    case Hazard::source_in_use:
    case Hazard::miscounted_barrier:
    case Hazard::lapped_waiter:
      return buffer->advice;
    case Hazard::data_race:
    case Hazard::missing_proxy_fence:
      return concat(buffer->advice, ". Between your own accesses, ", finding.remedy);
    default:
      return finding.remedy;
  }
}

template <class Name>
Taint intern(Machine& machine, Taint taint, const OpEvent& reader, u64 key, const Name& name) {
  std::vector<UnwrittenRead>& reads = machine.simulation.unwritten_reads;
  const std::size_t next = first_traced_origin + reads.size();
  // Once the table is nearly full, an origin tells the line but not the element.
  constexpr std::size_t exact_origins = 60000;
  const std::pair where(reader.position, next < exact_origins ? key : 0);
  auto found = machine.origins.find(where);
  if (found == machine.origins.end()) {
    if (next > std::numeric_limits<u16>::max()) {
      return taint;
    }
    reads.push_back({.element = name(), .site = site_of(machine, reader)});
    if (next >= exact_origins) {
      reads.back().element.coordinates.clear();
    }
    found = machine.origins.emplace(where, static_cast<Origin>(next)).first;
  }
  return Taint::of(taint.bytes, found->second);
}

}  // namespace

void Simulation::note_gap(std::string gap) {
  std::vector<std::string>& gaps = verdict.coverage.gaps;
  if (std::ranges::find(gaps, gap) == gaps.end()) {
    gaps.push_back(std::move(gap));
  }
}

void report(Machine& machine, const Finding& finding) {
  Report result{.hazard = finding.hazard,
                .kernel = machine.kernel.name,
                .buffer = finding.element.buffer,
                .element = finding.element.coordinates,
                .other = finding.other_site,
                .waits = finding.waits,
                .remedy = remedy_for(machine, finding),
                .seed = machine.options.seed};
  if (finding.event) {
    result.site = site_of(machine, *finding.event);
  }
  if (finding.other) {
    result.other = site_of(machine, *finding.other);
  }
  result.message = compose(result, finding.what);
  machine.simulation.verdict.report = std::move(result);
  throw Stop{};
}

void give_up(Machine& machine, std::string gap) {
  machine.simulation.note_gap(std::move(gap));
  throw Stop{};
}

void report_invalid(const Step& step, int lane, std::string what, std::string remedy) {
  report(step.machine, {.hazard = Hazard::invalid_operand,
                        .what = std::move(what),
                        .remedy = std::move(remedy),
                        .event = step.event(lane_bit(lane))});
}

void report_taint(Machine& machine, const OpEvent& event, Taint taint,
                  std::string_view destination) {
  if (taint.origin == Origin::skipped) {
    give_up(machine, concat("stopped where a value that was not simulated reached ", destination,
                            ", in ", describe(site_of(machine, event))));
  }
  Finding finding{.hazard = Hazard::unwritten_data,
                  .what = concat("data that nothing wrote reaches ", destination),
                  .remedy =
                      "write it before it is read (a new tensor with device.fill_bytes), or "
                      "mask it away with a select",
                  .event = event};
  if (taint.origin != Origin::never_written) {
    const UnwrittenRead& read =
        machine.simulation.unwritten_reads[ir::index(taint.origin) - first_traced_origin];
    finding.what =
        concat("nothing wrote ", describe(read.element), ", yet it reaches ", destination);
    finding.element = read.element;
    finding.other_site = read.site;
    finding.remedy += "; if another thread writes it, put a barrier such as s.sync_block() between";
  }
  report(machine, finding);
}

void Step::refuse_control(const Register& value) const {
  const int lane = first_lane(value.tainted & lanes);
  const bool branches = instruction.opcode == ir::Opcode::branch ||
                        instruction.opcode == ir::Opcode::for_loop ||
                        instruction.opcode == ir::Opcode::assertion;
  report_taint(machine, event(lane_bit(lane)), value.taint(lane),
               branches ? "a branch" : "an address or a count");
}

u64 Step::uniform(int i) const {
  const Register& value = control(i);
  const u64 bits = value.bits[first_lane(lanes)];
  for (const int lane : EachLane(lanes)) {
    if (value.bits[lane] != bits) {
      report_invalid(*this, lane,
                     concat("operand ", i, " is ", value.bits[lane], " in this lane and ", bits,
                            " in the warp's first"),
                     "give every lane of the warp the same value");
    }
  }
  return bits;
}

std::vector<SourceLine> lines_of(const ir::Program& program, ir::LocationId location) {
  std::vector<SourceLine> lines;
  for (const ir::Location& link : program.locations.chain(location)) {
    lines.push_back({.file = link.file, .line = link.line});
  }
  return lines;
}

Site site_of(const Machine& machine, const OpEvent& event) {
  const ir::Operation& operation = machine.operation_at(event.position);
  const auto warp = static_cast<int>(event.warp % machine.scopes.warps_per_block);
  return {.block = machine.block_index(event.warp),
          .thread = warp * warp_size + first_lane(event.epoch.lanes),
          .operation = std::string(ir::info(operation.opcode).name),
          .lines = lines_of(machine.simulation.program, operation.location)};
}

Element element_at(const Machine& machine, const Place& place) {
  if (place.buffer != nullptr) {
    return place.buffer->element_at(place.address);
  }
  // An address outside every buffer goes by the last one that starts before it.
  const i64 offset = static_cast<i64>(place.address) - shared_base;
  const auto fitness = [&](const ir::SharedBuffer& buffer) {
    const bool follows = offset >= buffer.offset;
    return std::pair(follows && offset < buffer.offset + buffer.bytes,
                     follows ? buffer.offset : -1 - buffer.offset);
  };
  const auto& buffers = machine.kernel.shared_buffers;
  const auto best = std::ranges::max_element(buffers, {}, fitness);
  if (best == buffers.end()) {
    return {.buffer = "shared memory", .coordinates = {offset}};
  }
  return {.buffer = best->name, .coordinates = {(offset - best->offset) / size_of(best->type)}};
}

Element element_of(const Machine& machine, ir::VariableId variable, i64 index) {
  const ir::Variable& declared = machine.kernel[variable];
  if (declared.description.empty()) {
    return {.buffer = declared.name.empty() ? "variable" : declared.name, .coordinates = {index}};
  }
  const int line = machine.simulation.program.locations[declared.location].line;
  return {.buffer = concat(declared.description, "_line", line), .coordinates = {index}};
}

Taint trace(Machine& machine, Taint taint, const OpEvent& reader, const Place& place) {
  if (taint.origin != Origin::never_written) {
    return taint;
  }
  const Place first = place + first_lane(taint.bytes);
  return intern(machine, taint, reader, first.address, [&] { return element_at(machine, first); });
}

Taint trace(Machine& machine, Taint taint, const OpEvent& reader, ir::VariableId variable,
            i64 index) {
  if (taint.origin != Origin::never_written) {
    return taint;
  }
  return intern(machine, taint, reader, index + 1,
                [&] { return element_of(machine, variable, index); });
}

}  // namespace cubist::sim
