// The trace event format: a process for each block, and tracks for each of its warps.
module;
#include <algorithm>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

module cubist.inspect;

namespace cubist {
namespace {

using detail::concat;

using Track = std::vector<const Event*>;

/// By warp, and then by what the tracks' names add to the warp's.
using BlockTracks = std::map<std::pair<int, std::string>, std::vector<Track>>;

/// A viewer drops slices that overlap on a track, so work in flight together takes several.
void place(const Event& event, BlockTracks& block) {
  const char* const work = event.site.operation == "wgmma" ? " MMAs" : " copies";
  auto& tracks = block[{event.site.thread / warp_size, event.asynchronous ? work : ""}];
  const auto free = std::ranges::find_if(
      tracks, [&](const Track& track) { return track.back()->last_step <= event.first_step; });
  (free != tracks.end() ? *free : tracks.emplace_back()).push_back(&event);
}

std::string name_record(const char* kind, int process, int thread, const std::string& name) {
  return concat(R"({"ph":"M","pid":)", process, R"(,"tid":)", thread, R"(,"name":")", kind,
                R"(_name","args":{"name":)", json_string(name), "}}");
}

std::string slice_record(int process, int thread, const Event& event) {
  const std::string name =
      concat(event.site.operation, event.object.empty() ? "" : " ", event.object);
  return concat(R"({"ph":"X","pid":)", process, R"(,"tid":)", thread, R"(,"ts":)", event.first_step,
                R"(,"dur":)", event.last_step - event.first_step, R"(,"name":)", json_string(name),
                R"(,"args":{"where":)", json_string(describe(event.site)), "}}");
}

}  // namespace

std::string to_trace_json(std::span<const Event> events) {
  std::map<std::pair<std::string, int>, BlockTracks> blocks;
  for (const Event& event : events) {
    place(event, blocks[{event.kernel, event.site.block}]);
  }

  // Viewers order tracks by their numbers.
  int number = 0;
  std::vector<std::string> records;
  for (const auto& [block, warps] : blocks) {
    const int process = ++number;
    records.push_back(
        name_record("process", process, process, concat(block.first, ", block ", block.second)));
    for (const auto& [warp, tracks] : warps) {
      for (const Track& track : tracks) {
        const int thread = ++number;
        records.push_back(
            name_record("thread", process, thread, concat("warp ", warp.first, warp.second)));
        for (const Event* event : track) {
          records.push_back(slice_record(process, thread, *event));
        }
      }
    }
  }
  return concat("{\"traceEvents\":[\n", detail::join(records, ",\n"), "\n]}\n");
}

}  // namespace cubist
