// The files that the command writes. It marks each, and replaces only what bears its mark.
module;
#include <string>
#include <vector>

module cubist.command:outputs;

import cubist.operation.core;
import cubist.runtime;

namespace cubist::cli {

/// Throws the `InputError` that `write_result` would, but before all the work.
void check_result_path(const std::string& path, const std::vector<std::string>& inputs,
                       const NamedTensors& outputs);

/// If the file is one of `inputs`, it keeps its other tensors.
void write_result(const std::string& path, const std::vector<std::string>& inputs,
                  const NamedTensors& outputs);

enum class Report : u8 { svg, trace };

void check_report_path(const std::string& path, Report report);
void write_report(const std::string& path, Report report, std::string text);

/// Throws an `InputError` unless a file could be made or replaced there.
void check_writable(const std::string& path);

/// Whether writes to the two would reach one file, which need not exist.
bool is_same_file(const std::string& one, const std::string& other);

}  // namespace cubist::cli
