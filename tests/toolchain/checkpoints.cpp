// .npy files, shards, and files that are neither.
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <filesystem>
#include <map>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "files.hpp"

import cubist.reference;
import cubist.safetensors;
import cubist.testing;

using namespace cubist;
using namespace std::string_literals;
using Catch::Matchers::ContainsSubstring;
using reference::values_of;
using testing::ScratchFolder;
namespace fs = std::filesystem;

namespace {

const std::string arrays = "tests/toolchain/fixtures/npy";
const std::string first_shard = "model-00001-of-00002.safetensors";
const std::string second_shard = "model-00002-of-00002.safetensors";
const std::string index_name = "model.safetensors.index.json";

std::string npy(const std::string& header, const std::string& data) {
  return "\x93NUMPY\1\0"s + static_cast<char>(header.size()) + '\0' + header + data;
}

std::string npy(const std::string& descr, const std::string& shape, const std::string& data) {
  return npy("{'descr': " + descr + ", 'fortran_order': False, 'shape': " + shape + ", }\n", data);
}

void write_number(const std::string& path, const std::string& name, f32 number) {
  write_safetensors(path, {{name, {&number, DType::f32, {1}}}}, {{"format", "pt"}});
}

std::string index_of(const std::string& a, const std::string& b) {
  return "{\r\n\"weight_map\": {\"a\": \"" + a + "\",\r\n\"b\": \"" + b + "\"}}\r\n";
}

void check_two_shards(const std::string& path) {
  const SafetensorsFile file(path);
  CHECK(file.names() == std::vector<std::string>{"a", "b"});
  CHECK(values_of(file.read("a")) == std::vector<f64>{1});
  CHECK(values_of(file.read("b")) == std::vector<f64>{2});
  CHECK(file.metadata().at("format") == "pt");
}

}  // namespace

TEST_CASE("NumPy's files are read in each version, byte order and order of axes") {
  std::vector<f64> counting(24);
  std::iota(counting.begin(), counting.end(), 0);
  const SafetensorsFile folder(arrays);
  for (const std::string name : {"f16", "f32", "i64", "u8"}) {
    const Tensor tensor = SafetensorsFile(arrays + "/" + name + ".npy").read(name);
    CHECK(tensor.describe() == name + "[2, 3, 4]");
    CHECK(tensor.is_dense());
    CHECK(values_of(tensor) == counting);
    CHECK(values_of(folder.read(name)) == counting);
  }
}

TEST_CASE("a .npy file may hold a scalar or nothing, and be written by another hand") {
  const ScratchFolder folder;
  const auto read = [&](const std::string& bytes) {
    return SafetensorsFile(write_file(folder.file("x.npy"), bytes)).read("x");
  };
  CHECK(read(npy("'|b1'", "()", "\1")).describe() == "bool[]");
  CHECK(read(npy("'<f4'", "(2147483647, 0)", "")).describe() == "f32[2147483647, 0]");
  CHECK(values_of(read(npy(R"({"shape":(1L,),"fortran_order":True,"descr":">i2"})", "\1\2"))) ==
        std::vector<f64>{258});
}

TEST_CASE("a file that cannot be read is named for what it is") {
  const std::string zip = "PK\3\4" + std::string(26, '\1');
  const std::vector<std::pair<std::string, std::string>> kinds{
      {"", "it is empty"},
      {zip + "x.npy", ".npz archive"},
      {zip + "archive/data.pkl", "PyTorch checkpoint"},
      {zip + "notes.txt", "a zip archive"},
      {"\x80\2\x8A\nl\xFC\x9C", "torch.save"},
      {"GGUF\3\0\0\0\1\0\0\0"s, "GGUF"},
      {"\x08\x07\x12\x07pytorch", "ONNX"},
      {"\x1F\x8B\x08\0\0\0\0\0\0\3"s, "gzip"},
      {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
      {"\n<!DOCTYPE html>", "HTML"},
      {"Entry not found", "it starts with \"Entry not found\""},
      {R"({"model_type": "gpt2"})", "no \"weight_map\""},
      {std::string(64, '\0'), "zeros"},
      {npy("'|O'", "(1,)", "pickle"), "pickled Python objects"},
      {npy("'<V2'", "(1,)", "12"), "bfloat16"},
      {npy("'<c8'", "(1,)", "12345678"), "complex"},
      {npy("[('a', '<i4')]", "(1,)", "1234"), "structured"},
      {npy("'<f4'", "(2,)", "1234"), "truncated"},
      {npy("'<f4'", "(4294967296, 4294967296)", ""), "over 2^63"},
      {npy("'<f4'", "(1,)", "12345"), "1 bytes after its array"},
      {npy("'<f4'", "(-1,)", "1234"), "malformed"},
      {npy("{'descr': '<f4'}", "1234"), "needs a descr, a fortran_order and a shape"},
      {npy("'<f4'", "(1,)", "").substr(0, 30), "truncated"},
      {"\x93NUMPY\4\0\0\0\0\0"s, "version 4"}};
  const ScratchFolder folder;
  for (const auto& [bytes, kind] : kinds) {
    const std::string path = write_file(folder.file("model.safetensors"), bytes);
    CHECK_THROWS_WITH(SafetensorsFile(path), ContainsSubstring(path) && ContainsSubstring(kind));
  }
}

TEST_CASE("a header whose length begins like another format is still a header") {
  const ScratchFolder folder;
  for (const u64 length : {0x0280, 0x8B1F, 0x120708, 0x7B}) {
    const std::string prefix(reinterpret_cast<const char*>(&length), sizeof(length));
    const std::string header = "{}" + std::string(length - 2, ' ');
    CHECK(SafetensorsFile(write_file(folder.file("in"), prefix + header)).names().empty());
  }
}

TEST_CASE("shards are read through their folder or their index, however that was saved") {
  const ScratchFolder folder;
  write_number(folder.file(first_shard), "a", 1);
  CHECK_THROWS_WITH(SafetensorsFile(folder.path()),
                    ContainsSubstring(second_shard + "\" is missing"));
  write_number(folder.file(second_shard), "b", 2);
  check_two_shards(folder.path());

  write_number(folder.file("consolidated.safetensors"), "a", 3);
  CHECK_THROWS_WITH(SafetensorsFile(folder.path()).read("a"),
                    ContainsSubstring("consolidated") && ContainsSubstring(first_shard));

  const std::string index = index_of(first_shard, "./" + second_shard);
  for (const std::string& text : {index, "\xEF\xBB\xBF" + index, as_utf16(index)}) {
    check_two_shards(write_file(folder.file(index_name), text));
    check_two_shards(folder.path());
  }
}

TEST_CASE("an index and its shards may be links, as in Hugging Face's cache") {
  const ScratchFolder folder;
  fs::create_directories(folder.file("blobs"));
  fs::create_directories(folder.file("snapshots/main"));
  write_number(folder.file("blobs/1"), "a", 1);
  write_number(folder.file("blobs/2"), "b", 2);
  write_file(folder.file("blobs/3"), index_of(first_shard, second_shard));
  for (const auto& [name, blob] : std::map<std::string, std::string>{
           {first_shard, "1"}, {second_shard, "2"}, {index_name, "3"}}) {
    fs::create_symlink("../../blobs/" + blob, folder.file("snapshots/main/" + name));
  }
  check_two_shards(folder.file("snapshots/main"));
  check_two_shards(folder.file("snapshots/main/" + index_name));
}

TEST_CASE("an index that is damaged, or points outside its folder, is refused") {
  const ScratchFolder folder;
  fs::create_directory(folder.file("model"));
  write_number(folder.file("model/a"), "a", 1);
  write_number(folder.file("b"), "b", 2);
  write_file(folder.file("model/pointer"), "version https://git-lfs.github.com/spec/v1\n");
  const std::map<std::string, std::string> causes{
      {index_of("a", "../b"), "outside its folder"},
      {index_of("a", "a/../../b"), "outside its folder"},
      {index_of("a", folder.file("b")), "outside its folder"},
      {index_of("a", "a\\u0000"), "no file name"},
      {index_of("a", "b"), "its file \"b\": No such file"},
      {index_of("a", "a"), "puts \"b\" in \"a\", which has no such tensor"},
      {index_of("a", "pointer"), "its file \"pointer\": it is a Git LFS pointer"},
      {index_of("a", index_name), "it is JSON, not a file of tensors"},
      {index_of("a", "b\" \""), "line 3, column 11"}};
  for (const auto& [index, cause] : causes) {
    CHECK_THROWS_WITH(SafetensorsFile(write_file(folder.file("model/" + index_name), index)),
                      ContainsSubstring(cause));
  }
}
