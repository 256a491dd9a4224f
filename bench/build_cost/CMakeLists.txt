# What `measure` builds. The first holds the sample's whole GEMM in one file, as a user's would.
set(kernel "${PROJECT_SOURCE_DIR}/samples/gemm_kernel.cppm")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${kernel}")
file(READ "${kernel}" text)
string(REGEX REPLACE "^.*\nexport module [^\n]*" "" text "${text}")
string(REPLACE "\nexport " "\n" text "${text}")
file(CONFIGURE OUTPUT own_gemm.cpp @ONLY CONTENT [[@text@
void cubist_exports(cubist::Exports& exports) {
  const cubist::TensorSpec square = cubist::shape(4096, 4096);
  exports.add("own_gemm", samples::gemm, square, square.column_major(), square);
}
]])

cubist_add_kernels(own_gemm SOURCES "${CMAKE_CURRENT_BINARY_DIR}/own_gemm.cpp" ARCHITECTURES 90a)
cubist_add_kernels(library_gemm SOURCES library_gemm.cpp ARCHITECTURES 90a IMPORTS cubist::matmul)
