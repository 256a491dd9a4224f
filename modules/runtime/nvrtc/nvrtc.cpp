module;
#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <memory>
#include <sstream>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

// Last, since nvrtc.h includes <stdlib.h> inside extern "C", which GCC 15 cannot merge.
#include <dlfcn.h>
#include <nvrtc.h>

module cubist.runtime;

import :compiler;
import :library;

namespace cubist::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* library_name = "libnvrtc.so.13";

/// The absolute folders in a variable such as `PATH`.
std::vector<fs::path> folders_in(const char* variable) {
  std::vector<fs::path> folders;
  std::istringstream list(environment(variable));
  for (std::string folder; std::getline(list, folder, ':');) {
    if (folder.starts_with('/')) {
      folders.emplace_back(folder);
    }
  }
  return folders;
}

/// Where pip may have installed packages for the Pythons that this process would start.
std::vector<fs::path> package_folders() {
  std::vector<fs::path> prefixes{environment("VIRTUAL_ENV"), environment("CONDA_PREFIX")};
  for (const fs::path& programs : folders_in("PATH")) {
    prefixes.push_back((programs / "..").lexically_normal());
  }
  prefixes.push_back(fs::path(environment("HOME")) / ".local");

  std::vector<fs::path> folders = folders_in("PYTHONPATH");
  for (const fs::path& prefix : prefixes) {
    if (!prefix.is_absolute()) {
      continue;
    }
    std::error_code error;
    for (fs::directory_iterator entry(prefix / "lib", error), end; !error && entry != end;
         entry.increment(error)) {
      if (entry->path().filename().string().starts_with("python3")) {
        folders.push_back(entry->path() / "site-packages");
        folders.push_back(entry->path() / "dist-packages");
      }
    }
  }
  return folders;
}

SharedLibrary find_nvrtc() {
  if (const std::string folder = environment("CUBIST_NVRTC_DIR"); !folder.empty()) {
    SharedLibrary chosen(concat(folder, "/", library_name));
    if (!chosen.is_open()) {
      throw CompileError(concat("cannot load NVRTC from CUBIST_NVRTC_DIR: ", chosen.failure()));
    }
    return chosen;
  }
  SharedLibrary on_loader_path(library_name);
  if (on_loader_path.is_open()) {
    return on_loader_path;
  }
  const std::vector<std::string> folders = nvrtc_folders();
  for (const std::string& folder : folders) {
    SharedLibrary library(concat(folder, "/", library_name));
    if (library.is_open()) {
      return library;
    }
  }
  throw CompileError(concat("cannot load ", library_name, " from the loader's path or from ",
                            join(folders),
                            "; install CUDA 13 or pip's nvidia-cuda-nvrtc, or set CUDA_HOME"));
}

struct Nvrtc {
  template <class Signature>
  using Entry = Symbol<Signature, CompileError>;

  SharedLibrary library = find_nvrtc();
  Entry<decltype(nvrtcVersion)> version{library, "nvrtcVersion"};
  Entry<decltype(nvrtcGetErrorString)> error_string{library, "nvrtcGetErrorString"};
  Entry<decltype(nvrtcCreateProgram)> create{library, "nvrtcCreateProgram"};
  Entry<decltype(nvrtcDestroyProgram)> destroy{library, "nvrtcDestroyProgram"};
  Entry<decltype(nvrtcCompileProgram)> compile{library, "nvrtcCompileProgram"};
  Entry<decltype(nvrtcGetProgramLogSize)> log_size{library, "nvrtcGetProgramLogSize"};
  Entry<decltype(nvrtcGetProgramLog)> log{library, "nvrtcGetProgramLog"};
  Entry<decltype(nvrtcGetPTXSize)> ptx_size{library, "nvrtcGetPTXSize"};
  Entry<decltype(nvrtcGetPTX)> ptx{library, "nvrtcGetPTX"};
  Entry<decltype(nvrtcGetCUBINSize)> cubin_size{library, "nvrtcGetCUBINSize"};
  Entry<decltype(nvrtcGetCUBIN)> cubin{library, "nvrtcGetCUBIN"};
  std::string identity;

  Nvrtc() {
    int major = 0;
    int minor = 0;
    call(version, &major, &minor);
    Dl_info origin{};
    const bool located = dladdr(library.find(version.name), &origin) != 0;
    std::error_code ignored;
    const fs::path file =
        fs::weakly_canonical(located ? origin.dli_fname : library.path(), ignored);
    // The version has no patch number; the file's name and size do.
    identity = concat("NVRTC ", major, ".", minor, " ", file.filename().string(), " ",
                      fs::file_size(file, ignored));
    // NVRTC opens this by its bare name, which works off the loader's path only if it is loaded.
    const SharedLibrary builtins(file.parent_path() /
                                 concat("libnvrtc-builtins.so.", major, ".", minor));
  }

  template <class Signature, class... Arguments>
  void call(const Entry<Signature>& entry, Arguments... arguments) const {
    if (const nvrtcResult result = entry.function(arguments...); result != NVRTC_SUCCESS) {
      throw CompileError(concat(entry.name, " failed: ", error_string.function(result)));
    }
  }

  [[nodiscard]] std::string read(const auto& size_entry, const auto& data_entry,
                                 nvrtcProgram program) const {
    std::size_t size = 0;
    call(size_entry, program, &size);
    std::string data(size, '\0');
    call(data_entry, program, data.data());
    return data;
  }
};

const Nvrtc& loaded_nvrtc() {
  static const Nvrtc nvrtc;
  return nvrtc;
}

std::string without_terminator(std::string text) {
  text.erase(text.find_last_not_of('\0') + 1);
  return text;
}

}  // namespace

std::vector<std::string> nvrtc_folders() {
  std::vector<std::string> folders;
  const auto add = [&](const fs::path& folder) {
    if (std::ranges::count(folders, folder.string()) == 0) {
      folders.push_back(folder.string());
    }
  };
  for (const std::string& root : {environment("CUDA_HOME"), environment("CUDA_PATH"),
                                  std::string("/usr/local/cuda"), std::string(CUBIST_CUDA_ROOT)}) {
    if (!root.empty()) {
      add(fs::path(root) / "lib64");
      add(fs::path(root) / "lib");
    }
  }
  for (const fs::path& packages : package_folders()) {
    std::error_code ignored;
    if (const fs::path folder = packages / "nvidia/cu13/lib"; fs::exists(folder, ignored)) {
      add(folder);
    }
  }
  return folders;
}

const std::string& nvrtc_identity() {
  return loaded_nvrtc().identity;
}

CompilerOutput run_nvrtc(const std::string& name, const std::string& source,
                         const std::vector<std::string>& flags) {
  const Nvrtc& nvrtc = loaded_nvrtc();
  nvrtcProgram program = nullptr;
  nvrtc.call(nvrtc.create, &program, source.c_str(), "cubist.cu", 0, nullptr, nullptr);
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(&program,
                                                                            nvrtc.destroy.function);
  std::vector<const char*> options;
  options.reserve(flags.size());
  for (const std::string& flag : flags) {
    options.push_back(flag.c_str());
  }
  const nvrtcResult result =
      nvrtc.compile.function(program, static_cast<int>(options.size()), options.data());
  std::string log = without_terminator(nvrtc.read(nvrtc.log_size, nvrtc.log, program));
  if (result != NVRTC_SUCCESS) {
    throw CompileError(
        concat("NVRTC refused '", name, "' (", nvrtc.error_string.function(result), "):\n", log));
  }
  return {.cubin = nvrtc.read(nvrtc.cubin_size, nvrtc.cubin, program),
          .ptx = without_terminator(nvrtc.read(nvrtc.ptx_size, nvrtc.ptx, program)),
          .log = std::move(log)};
}

}  // namespace cubist::detail
