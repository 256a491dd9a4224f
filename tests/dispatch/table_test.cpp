// Size classes, which entry answers for a problem, and tables as files.
#include <grp.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <chrono>
#include <compare>
#include <csignal>
#include <cstddef>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <unordered_set>
#include <utility>
#include <vector>

#include "../toolchain/files.hpp"
#include "process.hpp"

import cubist.dispatch;
import cubist.testing;

namespace {

using namespace cubist;
using Catch::Matchers::ContainsSubstring;

TableKey gemm(i64 m, i64 n, i64 k) {
  return {.card = "card",
          .kernel = "gemm",
          .size_class = SizeClass::matmul(m, n, k),
          .shape = {m, n, k}};
}

TableEntry won_by(const std::string& name, const TableKey& key) {
  return {key, {{.name = name, .us = 1}}};
}

DispatchTable table_of(const std::vector<TableEntry>& entries) {
  DispatchTable table;
  for (const TableEntry& entry : entries) {
    table.add(entry);
  }
  return table;
}

std::string name_in(const std::optional<TablePick>& pick) {
  return pick ? pick->candidate : "(none)";
}

u32 key_for(OpKind kind, const std::vector<Extents>& operands) {
  return SizeClass::for_op(kind, operands).key();
}

}  // namespace

TEST_CASE("size classes have their published keys") {
  static_assert(SizeClass::matmul(1024, 1024, 1024).key() == 0x140A0A);
  static_assert(SizeClass::for_op(OpKind::other, std::array{Extents{32, 32}}).key() == 10);
  for (const auto& [count, key] :
       std::map<u64, u32>{{0, 0}, {1, 0}, {1023, 9}, {1024, 10}, {65536, 16}}) {
    CHECK(SizeClass::from_elem_count(count).key() == key);
  }
  CHECK(SizeClass::matmul(64, 64, 64).key() == 0x0C0606);
  CHECK(SizeClass::matmul(256, 256, 256).key() == 0x100808);
  CHECK(SizeClass::matmul(1000, 1000, 1000).key() == 0x130909);
  CHECK(SizeClass::matmul(4096, 4096, 4096).key() == 0x180C0C);
  CHECK(SizeClass::matmul(1, 4096, 2048).key() == 0x0C000B);
  CHECK(SizeClass::matmul(1, 5632, 2048).key() == 0x0C000B);
  CHECK(SizeClass::attention(32, 128, 64).key() == 0x120706);
  CHECK(SizeClass::attention(32, 4096, 64).key() == 0x170C06);
  CHECK(SizeClass::attention(32, 4096, 128).key() == 0x180C07);
}

TEST_CASE("a size class's products saturate, and classes are ordered and hashed") {
  constexpr u64 huge = u64{1} << 40;
  CHECK(SizeClass::matmul(huge, huge, 0).key() == (63U << 16 | 40U << 8));
  CHECK(key_for(OpKind::other, {{huge, huge}}) == 63);
  CHECK(key_for(OpKind::other, {{huge, huge, 0}}) == 0);
  CHECK((SizeClass::matmul(64, 64, 64) < SizeClass::matmul(256, 256, 256)));
  const std::unordered_set<SizeClass> classes{SizeClass::from_elem_count(1024), SizeClass(10),
                                              SizeClass(9)};
  CHECK(classes.size() == 2);
}

TEST_CASE("an operation's class comes from its operands' last axes, or from a count") {
  CHECK(key_for(OpKind::matmul, {{7, 1, 2048}, {3, 4096}}) == 0x0C000B);
  CHECK(key_for(OpKind::attention, {{5, 32, 9, 64}, {5, 8, 4096, 64}}) == 0x170C06);
  CHECK(key_for(OpKind::matmul, {{32, 32}, {32}}) == 10);
  CHECK(key_for(OpKind::matmul, {{32, 32}}) == 10);
  CHECK(key_for(OpKind::attention, {{4, 4, 64}, {128, 64}}) == 10);
  CHECK(key_for(OpKind::matmul, {}) == 0);
}

TEST_CASE("a problem's own entry wins over its class, and only pick_nearest leaves the class") {
  const DispatchTable table = table_of(
      {won_by("of 1024", gemm(1024, 1024, 1024)), won_by("of 1400", gemm(1400, 1400, 1400))});
  CHECK(name_in(table.pick(gemm(1024, 1024, 1024))) == "of 1024");
  CHECK(name_in(table.pick(gemm(1400, 1400, 1400))) == "of 1400");
  CHECK(table.pick(gemm(1400, 1400, 1400))->match == TableMatch::exact);
  CHECK(name_in(table.pick(gemm(1040, 1024, 1024))) == "of 1024");
  CHECK(name_in(table.pick(gemm(1390, 1400, 1400))) == "of 1400");
  CHECK(table.pick(gemm(1390, 1400, 1400))->match == TableMatch::size_class);

  const TableKey larger = gemm(1400, 1400, 2800);
  CHECK(name_in(table.pick(larger)) == "(none)");
  REQUIRE(name_in(table.pick_nearest(larger)) == "of 1400");
  CHECK(table.pick_nearest(larger)->match == TableMatch::nearest);
  CHECK(table.pick_nearest(larger)->distance == 1);
}

TEST_CASE("a miss keeps the problem's aspect, and a tie goes to the larger class") {
  const DispatchTable table =
      table_of({won_by("64", gemm(64, 64, 64)), won_by("256", gemm(256, 256, 256)),
                won_by("1024", gemm(1024, 1024, 1024)), won_by("gemv", gemm(1, 2048, 2048))});
  CHECK(name_in(table.pick_nearest(gemm(128, 128, 128))) == "256");
  CHECK(name_in(table.pick_nearest(gemm(512, 512, 512))) == "1024");
  for (i64 n = 2; n <= 1 << 20; n *= 4) {
    for (i64 k = 1; k <= 1 << 20; k *= 4) {
      CHECK(name_in(table.pick_nearest(gemm(1, n, k))) == "gemv");
      CHECK(name_in(table.pick_nearest(gemm(n, n, k))) != "gemv");
    }
  }
}

TEST_CASE("another card, kernel, set of candidates or variant shares no winner") {
  const DispatchTable table = table_of({won_by("winner", gemm(64, 64, 64))});
  for (std::string TableKey::* part :
       {&TableKey::card, &TableKey::kernel, &TableKey::candidate_set, &TableKey::variant}) {
    TableKey other = gemm(64, 64, 64);
    other.*part = "other";
    CHECK(name_in(table.pick_nearest(other)) == "(none)");
  }
  CHECK(candidate_set_of({"a", "b"}) == candidate_set_of({"b", "a"}));
  CHECK(candidate_set_of({"a", "b"}) != candidate_set_of({"a", "b", "c"}));
}

TEST_CASE("a pick passes over what does not apply, and what failed on any other problem") {
  const TableKey small = gemm(64, 64, 64);
  const TableKey large = gemm(999, 999, 999);
  const DispatchTable table =
      table_of({{small, {{.name = "fragile", .us = 1}, {.name = "sound", .us = 2}}},
                {large, {{.name = "fragile", .standing = Standing::wrong}}}});
  CHECK(name_in(table.pick(small)) == "fragile");
  CHECK(name_in(table.pick(gemm(65, 64, 64))) == "sound");
  CHECK(name_in(table.pick_nearest(large)) == "sound");
  const auto is_sound = [](const TablePick& pick) { return pick.candidate == "sound"; };
  CHECK(name_in(table.pick(small, {.applies = is_sound})) == "sound");
  CHECK(table.has_failed(small, "fragile"));
  CHECK_FALSE(table.has_failed(small, "sound"));
}

TEST_CASE("each criterion has its own winner, and it is never a wrong candidate") {
  const std::vector<Score> scores{{.name = "wrong", .standing = Standing::wrong},
                                  {.name = "rough", .us = 10, .error = 0.01},
                                  {.name = "fair", .us = 12, .error = 0.001},
                                  {.name = "exact and slow", .us = 50},
                                  {.name = "exact", .us = 30}};
  const DispatchTable table = table_of({{gemm(8, 8, 8), scores}});
  const auto best = [&](Criterion criterion) {
    return name_in(table.pick(gemm(8, 8, 8), {.criterion = criterion}));
  };
  CHECK(best(Criterion::fastest) == "rough");
  CHECK(best(Criterion::balanced) == "fair");
  CHECK(best(Criterion::most_accurate) == "exact");
}

TEST_CASE("a table is read back as it was written, whatever its text holds") {
  const TableEntry odd{gemm(1, 2, 3),
                       {{.name = "\"a\\b\", é", .us = 0.1, .error = 1e-300, .code = "12"},
                        {.name = "b", .standing = Standing::hung, .reason = "two\nlines"}}};
  const TableEntry plain = won_by("c", gemm(4, 5, 6));
  const std::string json = table_of({odd, plain}).to_json();
  CHECK(json == table_of({plain, odd}).to_json());
  for (const std::string& text : {json, "\xEF\xBB\xBF" + json + "\r\n"}) {
    const DispatchTable read = DispatchTable::from_json(text);
    REQUIRE(read.entries().size() == 2);
    CHECK(*read.find(odd.key) == odd);
    CHECK(*read.find(plain.key) == plain);
  }
}

TEST_CASE("text that is no table is refused with the cause, and its file is left alone") {
  const std::string good = table_of({won_by("a", gemm(1, 2, 3))}).to_json();
  const auto with = [&](const std::string& part, const std::string& replacement) {
    return std::string(good).replace(good.find(part), part.size(), replacement);
  };
  const std::map<std::string, std::string> causes{
      {"", "not one whole JSON object"},
      {good.substr(0, good.size() / 2), "not one whole JSON object"},
      {std::string(100'000, '['), "not one whole JSON object"},
      {R"({"version": 2, "shelves": {}})", "version 2"},
      {R"({"version": 1, "entries": [7]})", "is missing"},
      {with("\"us\": 1", "\"us\": -1"), "\"us\" is negative"},
      {with("ranked", "crowned"), "\"standing\" is unknown"},
      {with("[1,2,3]", "[1,2.5,3]"), "\"shape\" is out of range"}};
  const testing::ScratchFolder folder;
  for (const auto& [text, cause] : causes) {
    const std::string path = write_file(folder.file("table.json"), text);
    CHECK_THROWS_WITH(DispatchTable::load(path),
                      ContainsSubstring(path) && ContainsSubstring(cause));
    CHECK_THROWS_AS(DispatchTable::from_json(good).merge_into(path), InputError);
    CHECK(contents_of(path) == text);
  }
}

TEST_CASE("a slip in a table is located by line and column, in any encoding") {
  const std::string good = table_of({won_by("a", gemm(1, 2, 3))}).to_json();
  const auto with = [&](const std::string& part, const std::string& replacement) {
    return std::string(good).replace(good.find(part), part.size(), replacement);
  };
  const std::map<std::string, std::string> places{
      {with("\n]}", ",\n]}"), "line 6, column 1: unexpected ']'"},
      {with("\"us\": 1", "\"us\": -1"), "line 5, column 47,"},
      {with("\"us\": 1.0", "\"us\": 1e999"), "line 5, column 51:"},
      {with("\"name\"", "\"nmae\""), "line 5, column 5, \"name\" is missing"},
      {with("\n]}", "\n],\n\"entries\": []}"),
       "line 7, column 9, \"entries\" is in this object twice"},
      {good + '\0' + good, "line 7, column 1:"}};
  for (const auto& [text, place] : places) {
    for (const std::string& saved : {text, "\xEF\xBB\xBF" + text, as_utf16(text)}) {
      CHECK_THROWS_WITH(DispatchTable::from_json(saved), ContainsSubstring(place));
    }
  }
  CHECK(DispatchTable::from_json(as_utf16(good)).to_json() == good);
}

TEST_CASE("a table with fields of its user's opens whole, and is never rewritten without them") {
  const DispatchTable table = table_of({won_by("a", gemm(1, 2, 3))});
  const std::string good = table.to_json();
  const testing::ScratchFolder folder;
  for (const char* before : {"\"version\"", "\"card\"", "\"name\""}) {
    const std::string text = std::string(good).insert(good.find(before), R"("note": "mine", )");
    const std::string path = write_file(folder.file("table.json"), text);
    CHECK(DispatchTable::load(path).to_json() == good);
    CHECK_THROWS_WITH(table.merge_into(path),
                      ContainsSubstring("lose the field \"note\", at line"));
    CHECK(contents_of(path) == text);
  }
}

TEST_CASE("a second user adds to a shared table, which stays its group's") {
  if (geteuid() != 0) {
    SKIP("needs root, to act as other users");
  }
  constexpr gid_t team = 65000;
  const testing::ScratchFolder folder;
  const std::string path = folder.file("table.json");
  REQUIRE(chmod(folder.path().c_str(), 0777) == 0);
  const auto add_as = [&](uid_t user) {
    return in_new_process([&] {
      umask(077);
      if (setgroups(1, &team) != 0 || setgid(user) != 0 || setuid(user) != 0) {
        return "cannot change user";
      }
      table_of({won_by("a", gemm(user, 1, 1))}).merge_into(path);
      return "done";
    });
  };
  REQUIRE(add_as(65001) == "done");
  REQUIRE(chown(path.c_str(), 65001, team) == 0);
  REQUIRE(chmod(path.c_str(), 0660) == 0);
  CHECK(add_as(65002) == "done");
  CHECK(add_as(65003) == "done");
  CHECK(DispatchTable::load(path).entries().size() == 3);
}

TEST_CASE("an entry that could not be read back does not cost a file its others") {
  const testing::ScratchFolder folder;
  const std::string path = folder.file("table.json");
  table_of({won_by("a", gemm(1, 2, 3))}).merge_into(path);
  const TableEntry bad{gemm(4, 5, 6), {{.name = "b", .us = std::numeric_limits<f64>::infinity()}}};
  CHECK_THROWS_AS(table_of({bad}).merge_into(path), InputError);
  CHECK(DispatchTable::load(path).entries().size() == 1);
}

TEST_CASE("sixteen processes that add to one table lose no entry") {
  constexpr int writers = 16;
  constexpr int entries_each = 4;
  const testing::ScratchFolder folder;
  const std::string path = folder.file("table.json");
  std::vector<Process> processes;
  processes.reserve(writers);
  for (int writer = 0; writer < writers; ++writer) {
    processes.emplace_back([&] {
      for (int entry = 0; entry < entries_each; ++entry) {
        table_of({won_by("a", gemm(writer, entry, 1))}).merge_into(path);
      }
      return "done";
    });
  }
  for (Process& process : processes) {
    CHECK(process.finish() == "done");
  }
  CHECK(DispatchTable::load(path).entries().size() == writers * entries_each);
}

TEST_CASE("a writer that is killed leaves a whole table, and no lock") {
  const testing::ScratchFolder folder;
  const std::string path = folder.file("table.json");
  for (int round = 0; round < 12; ++round) {
    table_of({won_by("kept", gemm(round, 0, 0))}).merge_into(path);
    Process writer([&]() -> std::string {
      for (i64 n = 1;; ++n) {
        table_of({won_by("a", gemm(round, n, 1))}).merge_into(path);
      }
    });
    std::this_thread::sleep_for(std::chrono::microseconds(1700 * round));
    kill(writer.id(), SIGKILL);
    CHECK(writer.finish() == "(it died)");
    const DispatchTable table = DispatchTable::load(path);
    for (int earlier = 0; earlier <= round; ++earlier) {
      CHECK(table.find(gemm(earlier, 0, 0)) != nullptr);
    }
  }
}
