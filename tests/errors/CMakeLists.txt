cubist_add_module(refusals
  INTERFACES refusals.cppm SOURCES refusals.cpp
  IMPORTS cubist::cubist
  USES Catch2::Catch2)

cubist_add_test(errors SOURCES handles.cpp hardware.cpp numbers.cpp staging.cpp tensors.cpp tiles.cpp
                IMPORTS cubist::refusals cubist::untyped)

# The file as it stands holds each mistake's remedy, and must compile.
add_library(cubist_mistakes OBJECT mistakes.cpp)
target_link_libraries(cubist_mistakes PRIVATE cubist::components)
cubist_set_flags(cubist_mistakes)

if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  return()
endif()

# Compiles mistakes.cpp with one mistake switched on, against the modules that its build used.
function(does_not_compile mistake message)
  string(TOLOWER "errors: ${mistake} does not compile" name)
  string(REPLACE "_" " " name "${name}")
  add_test(NAME "${name}"
           COMMAND "${CMAKE_COMMAND}" "-DCOMPILER=${CMAKE_CXX_COMPILER}"
                   "-DFLAGS=${CMAKE_CXX_FLAGS}" "-DMODULES=$<TARGET_OBJECTS:cubist_mistakes>.modmap"
                   "-DMISTAKE=${mistake}" "-DMESSAGE=${message}"
                   -P "${CMAKE_CURRENT_SOURCE_DIR}/compile_mistake.cmake"
           WORKING_DIRECTORY "${CMAKE_BINARY_DIR}")
  set_tests_properties("${name}" PROPERTIES LABELS errors)
endfunction()

does_not_compile(LOGICAL_AND "s.and_then() or s.or_else()")
does_not_compile(LOGICAL_OR "s.and_then() or s.or_else()")
does_not_compile(NATIVE_IF "cannot see a staged value: use s.if_()")
does_not_compile(NATIVE_IF_ON_A_SIZE "a size may be unknown until launch")
does_not_compile(IF_WITH_A_VALUE_AND_NO_ELSE "an if_ that gives a value needs an else")
does_not_compile(MIXING_TYPES "convert one side with cast<T>()")
does_not_compile(A_FLOAT_BESIDE_AN_INTEGER "a float cannot be an integer operand")
does_not_compile(ARITHMETIC_ON_FP8 "have no arithmetic: cast<f32>()")
does_not_compile(A_BIT_CAST_THAT_RESIZES "bit_cast keeps the size")
does_not_compile(WRITING_AN_IN "must be Out or InOut")
does_not_compile(READING_AN_OUT "an Out tensor cannot be read: declare it InOut")
does_not_compile(ADDING_TO_AN_OUT "+= reads, and an Out tensor cannot be read")
does_not_compile(ASSIGNING_TO_A_NAMED_ELEMENT "a named element is a snapshot")
does_not_compile(ASSIGNING_TO_A_LINES_ELEMENT "line changes by with()")
does_not_compile(ASSIGNING_A_VIEW_TO_A_VIEW "to store, assign to elements")
does_not_compile(ASSIGNING_AN_OUT_TO_AN_OUT "an Out tensor cannot be read: declare it InOut")
does_not_compile(A_MISSING_INDEX "one index for each of its axes")
does_not_compile(A_FLOAT_INDEX "an index is an integer")
does_not_compile(A_STRUCT_WITHOUT_FIELDS "name this struct's fields")
does_not_compile(A_KERNEL_WITHOUT_A_SCOPE "takes Scope& first")
does_not_compile(A_TILE_THAT_IS_TOO_BIG "do not fit in the target's shared memory")
does_not_compile(A_CONFIG_THAT_BREAKS_A_RULE "stream-K goes with neither kind of split-K")
does_not_compile(A_COPY_THAT_CONVERTS "copy() does not convert")
does_not_compile(INTEGERS_SUMMED_IN_F32 "and integers in i32")
