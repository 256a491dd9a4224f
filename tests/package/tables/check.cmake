set(table "${folder}/tuned.json")

# Sets `code` to a hash of the library's source.
function(check_build succeeds pattern)
  execute_process(COMMAND "${CMAKE_COMMAND}" --build "${build}" --target tabled
                  RESULT_VARIABLE status OUTPUT_VARIABLE log ERROR_VARIABLE log)
  string(COMPARE EQUAL "${status}" 0 succeeded)
  if(NOT succeeded EQUAL succeeds OR NOT log MATCHES "${pattern}")
    message(FATAL_ERROR "expected '${pattern}', but the build ended with ${status}:\n${log}")
  endif()
  if(succeeded)
    file(SHA256 "${folder}/tabled.cubist/include/tabled.c" code)
    set(code "${code}" PARENT_SCOPE)
  endif()
endfunction()

file(REMOVE "${table}")
check_build(0 "tuned\\.json")
file(WRITE "${table}" "{\"version\": 1,")
check_build(0 "error: tabled: [^\n]*tuned\\.json")

# With one candidate, the winner is known. The build must prefer its table to this cache's.
file(REMOVE "${table}")
set(ENV{CUBIST_CACHE_DIR} "${folder}/cache")
execute_process(COMMAND "${tuner}" tune quantise --rows 512 --cols 256 --device sim --shortlist 1
                        --table "${table}" COMMAND_ERROR_IS_FATAL ANY)
check_build(1 "note: tabled: quantise for sm_90a takes the tuned winner 'rows 4 threads 128'")
set(first_code "${code}")

file(READ "${table}" text)
string(REPLACE "rows 4 threads 128" "rows 8 threads 256" text "${text}")
file(WRITE "${table}" "${text}")
check_build(1 "takes the tuned winner 'rows 8 threads 256'")
if(code STREQUAL first_code)
  message(FATAL_ERROR "another winner gave the same library")
endif()
