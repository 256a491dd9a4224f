// Runs ResNet-18 or GPT-2 small from its published checkpoint. bench/models.py makes the inputs,
// and holds the logits to PyTorch's.
#include <algorithm>
#include <cstdio>
#include <functional>
#include <iostream>
#include <map>
#include <span>
#include <string>
#include <vector>

import cubist.kernels.lowering;
import samples.gpt2;
import samples.resnet;

using namespace cubist;

namespace {

constexpr const char* usage = R"(usage: sample-model resnet18|gpt2 WEIGHTS INPUTS OUTPUT [--time]
All three are safetensors files. INPUTS holds "images", f16 or bf16 [batch, height, width, 3], or
"tokens", i64 [batch, tokens]. OUTPUT gets "logits". With --time, which needs a GPU, each line on
stdin is then answered with the microseconds of one run.
)";

Graph graph_for(const std::string& model, const SafetensorsFile& weights, const TensorView& input) {
  if (model == "resnet18") {
    if (input.rank() != 4 || input.extent(3) != 3) {
      throw InputError("the images must be [batch, height, width, 3], not " + input.describe());
    }
    return samples::resnet(
        {.dtype = input.dtype(), .height = input.extent(1), .width = input.extent(2)});
  }
  // A model that was saved together with its head has the rest under this name.
  const char* prefix = weights.contains("transformer.wte.weight") ? "transformer." : "";
  return samples::gpt2({.tokens = input.extent(1), .prefix = prefix});
}

void answer_with_times(const Device& device, const std::function<void(Stream)>& work) {
  const OwnedStream stream = device.create_stream();
  const std::vector<std::function<void()>> twice(2, [&] { work(stream); });
  std::cout << device.name() << '\n' << std::flush;
  for (std::string line; std::getline(std::cin, line);) {
    // The second run does not wait for the host.
    std::cout << device.time_each(stream, twice).back() << '\n' << std::flush;
  }
}

void run(const std::vector<std::string>& words) {
  const std::string& model = words[0];
  const bool is_timed = words.size() > 4;
  const std::string input_name = model == "resnet18" ? "images" : "tokens";
  const SafetensorsFile weights{words[1]};
  const Tensor host_input = SafetensorsFile{words[2]}.read(input_name);
  const Graph graph = graph_for(model, weights, host_input).with_batch(host_input.extent(0));

  // With an H100's SMs, the simulator gets the tiles that one would. The tests check for races,
  // which would take long at this size.
  Device device = is_timed ? Device::cuda() : Device::best();
  if (device.is_simulator()) {
    device = Device::simulator({.sm_count = sm_90a.sm_count, .checks = false, .counts = false});
  }
  Executor executor{device, LibraryLowering{device}.lower(graph), weights};
  const Tensor input = device.upload(host_input);
  executor.run({{input_name, input}});

  const TensorView logits = executor.output("logits");
  const Tensor host_logits = Device::simulator().allocate(logits.dtype(), logits.extents());
  device.download(logits, host_logits);
  write_safetensors(words[3], {{"logits", host_logits}});
  std::cerr << model << " on " << device.name() << ": " << graph.size() << " graph nodes became "
            << executor.dag().size() - 1 << " programs, with " << executor.temporary_bytes()
            << " bytes between them\n";
  if (is_timed) {
    answer_with_times(device, [&](Stream stream) { executor.run({{input_name, input}}, stream); });
  }
}

}  // namespace

int main(int count, char** arguments) {
  const std::vector<std::string> words(arguments + 1, arguments + count);
  const bool is_complete = words.size() == 4 || (words.size() == 5 && words[4] == "--time");
  if (!is_complete || (words[0] != "resnet18" && words[0] != "gpt2")) {
    std::cerr << usage;
    return 2;
  }
  try {
    run(words);
  } catch (const Error& error) {
    std::cerr << "sample-model: " << error.what() << '\n';
    return dynamic_cast<const InputError*>(&error) != nullptr ? 2 : 1;
  }
}
