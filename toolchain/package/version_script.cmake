# Usage: cmake -P version_script.cmake OUTPUT INTERFACE...
#
# Gives all symbols of libcubist.so a version that follows the interfaces' text. That keeps the C++
# library inside apart from any other in the process, and makes the loader refuse a file that was
# built against other interfaces.
set(checksums "")
math(EXPR last "${CMAKE_ARGC} - 1")
foreach(index RANGE 4 ${last})
  file(SHA256 "${CMAKE_ARGV${index}}" checksum)
  string(APPEND checksums ${checksum})
endforeach()
string(SHA256 version "${checksums}")
string(SUBSTRING ${version} 0 12 version)
file(WRITE "${CMAKE_ARGV3}" "CUBIST_${version} {\n  global: *;\n};\n")
