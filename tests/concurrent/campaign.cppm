// Many generated programs: judged and compiled on every core, and run in one CUDA context.
module;
#include <string>

export module concurrent.campaign;

import cubist.base;

export namespace concurrent {

struct CampaignOptions {
  int count = 100;  ///< of programs that count
  cubist::u64 first_seed = 0;
  int jobs = 1;
  int runs = 20;
  int seconds = 3600;  ///< after which it starts no more

  std::string write_clang;  ///< a folder to fill with Clang's cubins; nothing is run
  std::string run_clang;    ///< such a folder, whose programs are run in place of NVRTC's
  bool simulates = false;   ///< runs them on the simulator, in place of a GPU
};

struct Findings {
  std::string json;
  std::string summary;
  bool passed = false;  ///< `count` were reached, and none was different or failed
};

/// Call it while the process has one thread and no CUDA context.
Findings run_campaign(const CampaignOptions& options);

}  // namespace concurrent
