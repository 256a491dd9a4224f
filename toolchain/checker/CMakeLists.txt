# `cubist check` links this with the user's file.
cubist_add_module(checker
  INTERFACES checker.cppm
  SOURCES arguments.cpp checker.cpp constraints.cpp main.cpp options.cpp report.cpp sizes.cpp
          subjects.cpp tails.cpp trials.cpp uses.cpp
  IMPORTS cubist::cubist cubist::exports cubist::inspect cubist::ir cubist::loadable
  USES cubist::command cubist::files nlohmann_json::nlohmann_json)
# The time goes to the simulator, to filling tensors and to the search for sizes.
set_source_files_properties(checker.cpp main.cpp options.cpp report.cpp subjects.cpp trials.cpp
                            PROPERTIES COMPILE_OPTIONS -O0)

# The `cubist` command prints the same help when it is given no file.
configure_file(check_options.txt "${PROJECT_BINARY_DIR}/${CUBIST_DATA_FOLDER}/check_options.txt" COPYONLY)
install(FILES check_options.txt DESTINATION "${CUBIST_DATA_FOLDER}")
file(READ check_options.txt text)
file(CONFIGURE OUTPUT check_options.hpp @ONLY
     CONTENT "constexpr const char* check_options = R\"(@text@)\";\n")
set_property(SOURCE options.cpp PROPERTY INCLUDE_DIRECTORIES "${CMAKE_CURRENT_BINARY_DIR}")
