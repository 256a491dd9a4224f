#include <sys/resource.h>
#include <sys/stat.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_exception.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <csignal>
#include <filesystem>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "files.hpp"

import cubist.reference;
import cubist.safetensors;
import cubist.testing;

using namespace cubist;
using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::MessageMatches;
using reference::values_of;
using testing::ScratchFolder;
namespace fs = std::filesystem;

namespace {

const std::string assorted = "tests/toolchain/fixtures/assorted.safetensors";

std::string length_prefix(u64 length) {
  return {reinterpret_cast<const char*>(&length), sizeof(length)};
}

std::string with_header(const std::string& header, const std::string& data) {
  return length_prefix(header.size()) + header + data;
}

std::string entry(const std::string& shape, const std::string& offsets) {
  return R"({"dtype":"U8","shape":)" + shape + R"(,"data_offsets":)" + offsets + "}";
}

void check_refused(const auto& action, const std::string& cause) {
  CHECK_THROWS_MATCHES(action(), InputError, MessageMatches(ContainsSubstring(cause)));
}

}  // namespace

TEST_CASE("a file from the Python package is read") {
  const SafetensorsFile file(assorted);
  for (const std::string name : {"i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "e4m3",
                                 "e5m2", "f16", "bf16", "f32", "f64"}) {
    CHECK(file.layout(name).describe() == name + "[2, 3]");
    CHECK(values_of(file.read(name)) == std::vector<f64>{0, 1, 2, 3, 4, 5});
  }
  CHECK(values_of(file.read("bool")) == std::vector<f64>{1, 0});
  CHECK(file.read("größe/重み").rank() == 0);
  CHECK(values_of(file.read("größe/重み")) == std::vector{-2.5});
  CHECK(file.read("empty").describe() == "f16[3, 0]");
  CHECK(file.metadata().at("format") == "pt");
  CHECK(file.names().size() == 19);
  CHECK(file.contains("complex"));
  check_refused([&] { return file.read("complex"); }, R"(unsupported dtype "C64")");
  check_refused([&] { return file.read("nine axes"); }, "9 axes, and the limit is 8");
  check_refused([&] { return file.read("a"); }, R"(no tensor "a"; it has "bf16", "bool")");
}

TEST_CASE("key order, white space, unknown fields and unaligned data do not matter") {
  const ScratchFolder folder;
  const SafetensorsFile file(write_file(folder.file("in"), with_header(R"( {
    "wide": {"data_offsets": [1, 5], "new": {"shape": [[-1.5, null]]}, "shape": [1], "dtype": "U32"},
    "__metadata__": null,
    "\u00e9": {"shape": [], "dtype": "U8", "data_offsets": [0, 1]}}   )",
                                                                       "\7\1\1\1\2")));
  CHECK(values_of(file.read("wide")) == std::vector<f64>{0x02010101});
  CHECK(values_of(file.read("é")) == std::vector<f64>{7});
}

TEST_CASE("a malformed header is refused with its cause") {
  const auto a = [](const std::string& shape, const std::string& offsets) {
    return R"({"a":)" + entry(shape, offsets) + "}";
  };
  const std::string whole = entry("[4]", "[0,4]");
  const std::map<std::string, std::string> causes{
      {"", "not valid JSON"},
      {"{} x", "not valid JSON"},
      {"{\"\xFF\":{}}", "not valid JSON"},
      {std::string(1'000'000, '['), "not a JSON object"},
      {R"({"a":{"x":)" + std::string(1'000'000, '['), "nests more than 16 deep"},
      {R"({"a\n":3})", R"(the entry for "a\n" is not a JSON object)"},
      {R"({"a":{"dtype":1}})", "is not a string"},
      {R"({"a":{"dtype":"U8","shape":[4]}})", "needs a dtype, a shape and two data_offsets"},
      {R"({"__metadata__":{"shape":[1]}})", "strings to strings"},
      {a("[4]", "[0,4,4]"), "two data_offsets"},
      {a("[-4]", "[0,4]"), "whole numbers"},
      {a("[4.0]", "[0,4]"), "whole numbers"},
      {a("[[4]]", "[0,4]"), "whole numbers"},
      {a("4", "[0,4]"), "whole numbers"},
      {a("[4]", "[0,18446744073709551615]"), "whole numbers"},
      {a("[" + detail::join(std::vector(65, 1)) + "]", "[0,1]"), "over 64 numbers"},
      {a("[4]", "[4,0]"), "before its start"},
      {a("[5]", "[0,4]"), "takes 5 bytes, but its data_offsets span 4"},
      {a("[4294967296,4294967296]", "[0,0]"), "over 2^63"},
      {a("[1000000000000]", "[0,1000000000000]"), "truncated"},
      {a("[3]", "[1,4]"), "starts at byte 1"},
      {a("[3]", "[0,3]"), "1 bytes after its last tensor"},
      {R"({"a":)" + whole + R"(,"b":)" + whole + "}", "the data before it ends at 4"},
      {R"({"a":)" + whole + R"(,"a":)" + whole + "}", "two tensors named"},
  };
  const ScratchFolder folder;
  for (const auto& [header, cause] : causes) {
    const std::string path = write_file(folder.file("in"), with_header(header, "1234"));
    check_refused([&] { return SafetensorsFile(path); }, cause);
  }
}

TEST_CASE("what is not a safetensors file is refused") {
  const ScratchFolder folder;
  REQUIRE(mkfifo(folder.file("pipe").c_str(), 0600) == 0);
  const std::map<std::string, std::string> causes{
      {folder.file("absent"), "cannot read " + folder.file("absent") + ": No such file"},
      {folder.file(""), "it is a folder"},
      {folder.file("pipe"), "not a regular file"},
      {write_file(folder.file("text"), "a,b,c\n1,2,3\n"), "not a safetensors file"},
      {write_file(folder.file("huge"), length_prefix(100'000'001)), "the limit is 100000000"},
  };
  for (const auto& [path, cause] : causes) {
    check_refused([&] { return SafetensorsFile(path); }, cause);
  }
}

TEST_CASE("a file cut at any byte is refused, even after it was opened") {
  const ScratchFolder folder;
  const std::string path = write_file(folder.file("in"), contents_of(assorted));
  const SafetensorsFile opened(path);
  for (auto size = fs::file_size(path); size-- > 0;) {
    fs::resize_file(path, size);
    check_refused([&] { return SafetensorsFile(path); }, "truncated");
  }
  check_refused([&] { return opened.read("f32"); }, "truncated");
}

TEST_CASE("a file with a changed byte is read or refused, and nothing else") {
  const ScratchFolder folder;
  const std::string original = contents_of(assorted);
  std::mt19937 random(1);
  int refused = 0;
  for (int trial = 0; trial < 500; ++trial) {
    std::string bytes = original;
    bytes[random() % bytes.size()] = original[random() % bytes.size()];
    try {
      const SafetensorsFile file(write_file(folder.file("in"), bytes));
      const Tensor tensor = file.read("f64");
      CHECK(tensor.size_bytes() == 48);
    } catch (const InputError&) {
      ++refused;
    }
  }
  CHECK(refused > 0);
  CHECK(refused < 500);
}

TEST_CASE("what is written is read back, and aligned") {
  const ScratchFolder folder;
  const Tensor odd = reference::random_integers(DType::i8, {3}, 1);
  const Tensor matrix = reference::random_normal(DType::bf16, {3, 5}, 2);
  const Tensor scalar = reference::random_normal(DType::f64, {}, 3);
  const std::map<std::string, TensorView> tensors{
      {"a \"name\"\n", odd}, {"transposed", matrix.transposed()}, {"ω", scalar}, {"", {}}};
  write_safetensors(folder.file("out"), tensors, {{"dtype", "any text"}});

  const SafetensorsFile file(folder.file("out"));
  for (const auto& [name, tensor] : tensors) {
    CHECK(file.layout(name).describe() == tensor.describe());
    CHECK(values_of(file.read(name)) == values_of(tensor));
  }
  CHECK(file.metadata().at("dtype") == "any text");
  const std::string bytes = contents_of(folder.file("out"));
  CHECK(bytes.find({static_cast<const char*>(scalar.data()), sizeof(f64)}) % 8 == 0);
}

TEST_CASE("a write follows a link and keeps the mode") {
  const ScratchFolder folder;
  fs::permissions(write_file(folder.file("private"), "old"), fs::perms::owner_all);
  fs::create_symlink("private", folder.file("link"));
  write_safetensors(folder.file("link"), {{"x", {}}});
  CHECK(SafetensorsFile(folder.file("private")).contains("x"));
  CHECK(fs::status(folder.file("private")).permissions() == fs::perms::owner_all);
}

TEST_CASE("a write follows a chain of links to a file that is yet to be made") {
  const ScratchFolder folder;
  fs::create_directory(folder.file("disk"));
  fs::create_symlink("disk/next", folder.file("link"));
  fs::create_symlink("result", folder.file("disk/next"));
  write_safetensors(folder.file("link"), {{"x", {}}});
  CHECK(fs::is_symlink(folder.file("link")));
  CHECK(SafetensorsFile(folder.file("disk/result")).contains("x"));
  fs::create_symlink("loop", folder.file("loop"));
  check_refused([&] { write_safetensors(folder.file("loop"), {}); }, "symbolic links");
}

TEST_CASE("a failed write leaves the old file and nothing else") {
  const ScratchFolder folder;
  const std::string path = write_file(folder.file("out"), "old");
  const Tensor large = reference::random_normal(DType::f32, {1 << 20}, 1);
  const auto check_write = [](const std::string& to, const std::string& name,
                              const TensorView& tensor, const std::string& cause) {
    check_refused([&] { write_safetensors(to, {{name, tensor}}); }, cause);
  };
  check_write(path, "x", TensorView(large.data(), DType::tf32, {1}), "which the format lacks");
  check_write(path, "__metadata__", large, "reserves the name");
  check_write(path, "\xFF", large, "UTF-8");
  check_write(folder.file("absent/out"), "x", large, "No such file");
  check_write(folder.file(""), "x", large, "it is a folder");

  // A limit on file sizes stands in for a full disk.
  rlimit before{};
  REQUIRE(getrlimit(RLIMIT_FSIZE, &before) == 0);
  const rlimit small{.rlim_cur = 1 << 20, .rlim_max = before.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  REQUIRE(setrlimit(RLIMIT_FSIZE, &small) == 0);
  check_write(path, "x", large, "File too large");
  REQUIRE(setrlimit(RLIMIT_FSIZE, &before) == 0);

  CHECK(contents_of(path) == "old");
  CHECK(count_files(folder.path()) == 1);
}
