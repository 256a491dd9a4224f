// Files of rankings. They hold only what was measured, so they outlast changes to the model.
module;
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <fstream>
#include <functional>
#include <nlohmann/json.hpp>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

module cubist.bench.picks;

namespace cubist::bench {
namespace {

using Json = nlohmann::ordered_json;

/// Calls `visit(name, member)` for each member.
void for_each_member(GemmDescription& gemm, const auto& visit) {
  visit("m", gemm.m);
  visit("n", gemm.n);
  visit("k", gemm.k);
  visit("batches", gemm.batches);
  visit("stage", gemm.stage);
  visit("output", gemm.output);
  for (const std::string name : {"a", "b"}) {
    GemmOperand& operand = name == "a" ? gemm.a : gemm.b;
    visit(name + "_major", operand.major);
    visit(name + "_bytes", operand.bytes);
    visit(name + "_is_im2col", operand.is_im2col);
    visit(name + "_straddles", operand.straddles_lines);
  }
  visit("matrix_inputs", gemm.matrix_inputs);
  visit("vector_inputs", gemm.vector_inputs);
  visit("activation", gemm.activation);
  visit("is_aligned", gemm.is_aligned);
}

Json json_of(GemmDescription gemm) {
  Json all;
  for_each_member(gemm, [&](const std::string& name, const auto& member) { all[name] = member; });
  return all;
}

/// The file leaves out the members that have their defaults.
Json short_json_of(const GemmDescription& gemm) {
  Json all = json_of(gemm);
  const Json defaults = json_of({});
  for (const auto& [name, value] : defaults.items()) {
    if (all[name] == value) {
      all.erase(name);
    }
  }
  return all;
}

GemmDescription gemm_from(const Json& given) {
  GemmDescription gemm;
  for_each_member(
      gemm, [&](const std::string& name, auto& member) { member = given.value(name, member); });
  return gemm;
}

i64 nanoseconds(f64 microseconds) {
  return std::llround(1000 * microseconds);
}

}  // namespace

RankingWriter::RankingWriter(std::ostream& file, const Device& device) : file_(&file) {
  file << Json{{"card", device.name()},
               {"sm_count", device.target().sm_count},
               {"memory_bandwidth", device.target().memory_bandwidth}}
       << '\n';
}

void RankingWriter::add(const Ranking& ranking) {
  Json line{{"gemm", short_json_of(ranking.gemm)}};
  for (const auto& [config, time] : ranking.times) {
    const auto place = std::ranges::find(configs_, config) - configs_.begin();
    if (place == std::ssize(configs_)) {
      configs_.push_back(config);
      line["new_configs"].push_back(describe(config));
    }
    line["configs"].push_back(place);
    line["ns"].push_back(nanoseconds(time));
  }
  if (ranking.cublas > 0) {
    line["cublas_ns"] = nanoseconds(ranking.cublas);
  }
  *file_ << line << '\n' << std::flush;
}

Rankings read_rankings(const std::string& path) {
  std::ifstream file{path};
  std::string text;
  if (!std::getline(file, text)) {
    throw InputError(detail::concat("cannot read rankings from ", path));
  }
  const Json card = Json::parse(text);
  Rankings rankings;
  rankings.target.sm_count = card.at("sm_count");
  rankings.target.memory_bandwidth = card.at("memory_bandwidth");

  std::vector<PipelineConfig> configs;
  while (std::getline(file, text)) {
    const Json line = Json::parse(text);
    for (const std::string& name : line.value("new_configs", std::vector<std::string>{})) {
      const std::optional<PipelineConfig> config = parse_pipeline_config(name);
      if (!config) {
        throw InputError(detail::concat(path, " has a config with the unknown name ", name));
      }
      configs.push_back(*config);
    }
    Ranking& ranking = rankings.all.emplace_back();
    ranking.gemm = gemm_from(line.at("gemm"));
    ranking.cublas = line.value("cublas_ns", 0.0) / 1000;
    for (std::size_t i = 0; i < line.at("configs").size(); ++i) {
      ranking.times.emplace_back(configs.at(line.at("configs").at(i)),
                                 line.at("ns").at(i).get<f64>() / 1000);
    }
  }
  return rankings;
}

std::string estimates_of(const Target& target, const Ranking& ranking) {
  const std::vector<PipelineConfig> offered = pipeline_candidates(target, ranking.gemm);
  Json line{{"gemm", short_json_of(ranking.gemm)}, {"cublas_us", ranking.cublas}};
  for (const auto& [config, time] : ranking.times) {
    const detail::Estimate estimate = detail::estimate(target, ranking.gemm, config);
    line["configs"].push_back(describe(config));
    line["us"].push_back(time);
    line["terms"].push_back(estimate.terms);
    line["features"].push_back(estimate.features);
    line["is_offered"].push_back(std::ranges::find(offered, config) != offered.end());
  }
  return line.dump();
}

}  // namespace cubist::bench
