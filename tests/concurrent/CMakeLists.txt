set(steps atomics.cpp author.cpp copies.cpp divergence.cpp exchanges.cpp meetings.cpp products.cpp
          warps.cpp)
cubist_add_module(concurrent
  INTERFACES author.cppm concurrent.cppm specimen.cppm SOURCES specimen.cpp ${steps}
  IMPORTS cubist::thread)

cubist_add_module(concurrent_campaign
  INTERFACES campaign.cppm worker.cppm SOURCES campaign.cpp worker.cpp
  IMPORTS cubist::concurrent
  USES cubist::clang_cuda cubist::cuda cubist::files nlohmann_json::nlohmann_json)
set_source_files_properties(${steps} campaign.cpp main.cpp PROPERTIES COMPILE_OPTIONS -O0)

cubist_add_program(cubist-concurrent SOURCES main.cpp
                   IMPORTS cubist::concurrent_campaign cubist::cuda cubist::files CLI11::CLI11)

cubist_add_test(concurrent SOURCES concurrent_test.cpp
                IMPORTS cubist::concurrent_campaign cubist::cuda cubist::testing cubist::wgmma_scan)

set(name "concurrent: a campaign judges, compiles and runs its programs")
add_test(NAME "${name}" COMMAND cubist-concurrent --count 20 --jobs 2 --runs 1 --simulate)
set_tests_properties("${name}" PROPERTIES LABELS concurrent TIMEOUT 600)
