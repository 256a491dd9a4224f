cubist_add_module(test_operation INTERFACES shift.cppm IMPORTS cubist::operation)

cubist_add_test(operation SOURCES call_test.cpp forms_test.cpp
                IMPORTS cubist::test_operation cubist::testing)
