module;
#include <algorithm>
#include <any>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

module cubist.command;

import cubist.dispatch;
import :option;
import :selection;

namespace cubist::cli {
namespace {

using detail::concat;

op::Pick named_config(const op::AnyCall& call, const Target& target, const std::string& name) {
  const op::detail::ProblemPointer& problem = call.problem();
  if (problem->is_empty()) {
    throw InputError("--config has no effect, since the result is empty");
  }
  const std::vector<Candidate> candidates = call.candidates(target);
  op::Pick pick{.config = name, .is_exact = problem->is_exact()};
  if (const auto found = std::ranges::find(candidates, name, &Candidate::name);
      found != candidates.end()) {
    pick.expand = found->expand;
  } else if (const std::optional<op::detail::AnyConfig> config = problem->parse(target, name)) {
    // Unlike a candidate, this config is the user's own, and so is the fault if it cannot expand.
    pick.expand = [=] {
      try {
        return problem->program(target, *config);
      } catch (const ExpansionError& error) {
        throw InputError(concat("--config: '", name, "' gives no kernel: ", error.what()));
      }
    };
  } else {
    throw InputError(concat("--config: '", name, "' is no config of this problem; give a name ",
                            "as tune prints it, such as '", call.pick(target).config, "'"));
  }
  return pick;
}

}  // namespace

Options Selection::options_after(Options others) {
  others.push_back({"--config", "NAME", "Take this config, and not the table's or the model's",
                    [this](const std::string& text) { config_ = text; }});
  others.push_back(choice("--extents",
                          "Compile for these very extents (the default), for their size class as a "
                          "library call does, or for any",
                          {"exact", "class", "any"}, extents_));
  return others;
}

op::AnyCall Selection::with_extents(const op::AnyCall& call) const {
  if (extents_ == "exact") {
    return call;
  }
  return call.dynamic(extents_ == "any" ? op::Range::any : op::Range::size_class);
}

op::Pick Selection::pick(const op::AnyCall& call, const Device& device) const {
  return config_ ? pick(call, device.target()) : with_extents(call).pick(device, {.exact = true});
}

op::Pick Selection::pick(const op::AnyCall& call, const Target& target) const {
  const op::AnyCall chosen = with_extents(call);
  return config_ ? named_config(chosen, target, *config_) : chosen.pick(target);
}

std::string Selection::describe(const op::Pick& pick) const {
  // A table may give any name, and `emit` writes this into a comment.
  std::string name = pick.config.empty() ? "none" : pick.config;
  std::ranges::replace_if(name, [](char letter) { return letter < ' ' || letter > '~'; }, '?');
  const char* const origin = pick.is_tuned ? "tuned" : "untuned";
  return concat(name, " (", config_ ? "from --config" : origin,
                pick.is_exact ? "" : ", with dynamic extents", ")");
}

}  // namespace cubist::cli
