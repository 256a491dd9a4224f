# On its own, so that an interface can name a key without depending on the judge.
cubist_add_module(dispatch_key INTERFACES key.cppm IMPORTS cubist::runtime)

cubist_add_module(dispatch
  INTERFACES calls.cppm checker.cppm dispatch.cppm judge.cppm scratch.cppm table.cppm tuning.cppm
  SOURCES calls.cpp isolation.cpp json.cpp judge.cpp scratch.cpp store.cpp table.cpp tuning.cpp
  IMPORTS cubist::dispatch_key cubist::runtime
  USES cubist::files nlohmann_json::nlohmann_json)

# Neither is ever hot, and optimising them would double this library's build.
set_source_files_properties(isolation.cpp judge.cpp PROPERTIES COMPILE_OPTIONS -O0)

# The table that every program starts with.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS shipped.json)
file(READ shipped.json shipped)
file(CONFIGURE OUTPUT shipped.inc CONTENT "R\"table(@shipped@)table\"\n" @ONLY)
set_source_files_properties(store.cpp PROPERTIES INCLUDE_DIRECTORIES "${CMAKE_CURRENT_BINARY_DIR}")
