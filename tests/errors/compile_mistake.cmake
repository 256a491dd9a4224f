# Passes if mistakes.cpp, with MISTAKE defined, fails to compile with a diagnostic that holds
# MESSAGE, names the mistake's line, and fits on one screen.
cmake_minimum_required(VERSION 3.28)
set(screen_rows 50)
set(screen_columns 160)

set(source "${CMAKE_CURRENT_LIST_DIR}/mistakes.cpp")
separate_arguments(flags NATIVE_COMMAND "${FLAGS}")
execute_process(COMMAND "${COMPILER}" ${flags} -std=c++20 -fsyntax-only -fno-color-diagnostics
                        "-D${MISTAKE}" "@${MODULES}" "${source}"
                RESULT_VARIABLE status OUTPUT_VARIABLE diagnostic ERROR_VARIABLE diagnostic)

# Where the repository lies must not decide what fits.
cmake_path(SET root NORMALIZE "${CMAKE_CURRENT_LIST_DIR}/../../")
string(REPLACE "${root}" "" diagnostic "${diagnostic}")
message("${diagnostic}")
if(status EQUAL 0)
  message(FATAL_ERROR "it compiles")
endif()

function(require part)
  string(FIND "${diagnostic}" "${part}" position)
  if(position EQUAL -1)
    message(FATAL_ERROR "the diagnostic lacks '${part}'")
  endif()
endfunction()

function(count_lines text result)
  string(REGEX MATCHALL "\n" ends "${text}")
  list(LENGTH ends count)
  set(${result} ${count} PARENT_SCOPE)
endfunction()

require("${MESSAGE}")

file(READ "${source}" text)
string(FIND "${text}" "#ifdef ${MISTAKE}\n" position)
string(SUBSTRING "${text}" 0 ${position} before)
count_lines("${before}" line)
math(EXPR line "${line} + 2")
require("mistakes.cpp:${line}:")

string(REPEAT "[^\n]" ${screen_columns} full_row)
string(REGEX REPLACE "(${full_row})" "\\1\n" wrapped "${diagnostic}")
count_lines("${wrapped}" rows)
message("${rows} rows of ${screen_columns} columns")
if(rows GREATER screen_rows)
  message(FATAL_ERROR "a screen has ${screen_rows} rows")
endif()
