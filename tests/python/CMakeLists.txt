find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
set(pytest -B -m pytest -q -p no:cacheprovider "${CMAKE_CURRENT_SOURCE_DIR}")

add_test(NAME "python: NumPy" COMMAND Python::Interpreter ${pytest} -m "not torch")
set_tests_properties("python: NumPy" PROPERTIES LABELS python)

# The extension is built for one version of Python, so only a Python that is asked for will do.
add_test(NAME "python: PyTorch"
         COMMAND sh -c [[test -n "$CUBIST_TORCH_PYTHON" || exit 77; "$CUBIST_TORCH_PYTHON" "$@"]] --
                 ${pytest} -m torch)
set_tests_properties("python: PyTorch" PROPERTIES LABELS "python;torch" SKIP_RETURN_CODE 77)

set_tests_properties("python: NumPy" "python: PyTorch" PROPERTIES
  TIMEOUT 1200 ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python")
