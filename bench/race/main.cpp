// Usage: cubist-sample-kernel emit|simulate SAMPLE FOLDER ARGUMENT...
//
// Lets against_triton.py run a sample's kernel at any shape. An argument is a tensor
// (bf16:8,64:64,1 has extents, then strides), a scalar, or a number for expansion (k=8).
// `emit` writes FOLDER/kernel.c, a C library for sm_90a with the function `sample`. `simulate` runs
// the kernel on the simulator; argument i's bytes are in FOLDER/i, before and after.
#include <array>
#include <cstddef>
#include <cstdio>
#include <exception>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

import bench.race;
import cubist;
import cubist.cuda;
import cubist.files;

namespace {

using namespace cubist;

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream{text};
  for (std::string part; std::getline(stream, part, separator);) {
    parts.push_back(part);
  }
  return parts;
}

Extents parse_extents(const std::string& text) {
  Extents extents;
  for (const std::string& part : split(text, ',')) {
    extents.push_back(std::stoll(part));
  }
  return extents;
}

KernelArgument parse_argument(const std::string& word) {
  const std::vector<std::string> parts = split(word, ':');
  if (parts.size() == 1) {
    return word.find_first_of(".e") == std::string::npos ? KernelArgument{i64{std::stoll(word)}}
                                                         : KernelArgument{std::stod(word)};
  }
  const auto dtype = parts.size() == 3 ? parse_dtype(parts[0]) : std::nullopt;
  if (!dtype) {
    throw InputError("'" + word + "' is no tensor: write one as bf16:8,64:64,1");
  }
  return TensorView{nullptr, *dtype, parse_extents(parts[1]), parse_extents(parts[2])};
}

void emit(const Program& program, const std::string& folder) {
  const CompiledProgram compiled = compile_to_cubin(program);
  for (const std::string& warning : compiled.warnings) {
    std::fprintf(stderr, "warning: %s\n", warning.c_str());
  }
  std::string cubin;
  for (const std::byte byte : compiled.cubin) {
    cubin.push_back(static_cast<char>(byte));
  }
  const cuda::DeviceSource source = cuda::emit_cuda(program);
  const std::array programs{cuda::Specialisation{&program, source, cubin}};
  const cuda::HostLibrary library = cuda::emit_host_library("kernel", programs, 13000);
  detail::replace_file(folder + "/kernel.h", library.header);
  detail::replace_file(folder + "/kernel.c", library.source);

  // For whoever wants to read the code.
  detail::replace_file(folder + "/kernel.cu", source.text);
  detail::replace_file(folder + "/kernel.cubin", cubin);
}

void run(const Program& program, std::vector<KernelArgument> arguments, const std::string& folder) {
  const auto path = [&](std::size_t index) { return folder + "/" + std::to_string(index); };
  std::vector<Tensor> memory(arguments.size());
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (TensorView& tensor = arguments[i].tensor; arguments[i].is_tensor) {
      const std::string bytes = detail::read_file(path(i), tensor.span_bytes());
      memory[i] = allocate_on_host(DType::u8, {tensor.span_bytes()});
      bytes.copy(static_cast<char*>(memory[i].data()), bytes.size());
      tensor = tensor.at_address(memory[i].data());
    }
  }
  if (const Verdict verdict = simulate(program, {}, arguments); verdict.outcome != Outcome::clean) {
    throw HazardError{verdict};
  }
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].is_tensor) {
      const auto size = static_cast<std::size_t>(memory[i].size());
      detail::replace_file(path(i), {static_cast<const char*>(memory[i].data()), size});
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() < 3 || (words[0] != "emit" && words[0] != "simulate")) {
    std::fputs("usage: cubist-sample-kernel emit|simulate SAMPLE FOLDER ARGUMENT...\n", stderr);
    return 2;
  }
  try {
    bench::Request request{.options = {.name = "sample"}};
    std::vector<KernelArgument> arguments;
    for (const std::string& word : std::vector(words.begin() + 3, words.end())) {
      if (const std::vector<std::string> parts = split(word, '='); parts.size() == 2) {
        request.numbers[parts[0]] = std::stoi(parts[1]);
      } else if (arguments.emplace_back(parse_argument(word)).is_tensor) {
        request.tensors.push_back(arguments.back().tensor);
      }
    }
    const Program program = bench::expand_sample(words[1], request);
    if (words[0] == "emit") {
      emit(program, words[2]);
    } else {
      run(program, arguments, words[2]);
    }
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", words[1].c_str(), error.what());
    return 2;
  }
}
