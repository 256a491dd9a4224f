function(check_build target severity expected_files)
  set(outputs "${folder}/${target}.cubist/include")
  file(REMOVE "${outputs}/${target}.h" "${outputs}/${target}.c")
  execute_process(COMMAND "${CMAKE_COMMAND}" --build "${build}" --target ${target}
                  RESULT_VARIABLE status OUTPUT_VARIABLE log ERROR_VARIABLE log)
  set(outcome error)
  if(status EQUAL 0)
    set(outcome warning)
  endif()
  file(GLOB files RELATIVE "${outputs}" "${outputs}/*")
  if(NOT outcome STREQUAL severity OR NOT "${files}" STREQUAL "${expected_files}" OR
     NOT log MATCHES "${severity}: ${target}: hoard for sm_80: [^\n]* runs out of registers")
    message(FATAL_ERROR "${target} ended with status ${status} and the files [${files}]:\n${log}")
  endif()
endfunction()

check_build(spills_allowed warning "spills_allowed.c;spills_allowed.h")
check_build(spills_refused error "")
