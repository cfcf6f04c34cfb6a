# A project of its own, which uses the installed package:
#   cmake -S examples -B /tmp/examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build /tmp/examples
cmake_minimum_required(VERSION 3.25)
project(TokenXrayExamples LANGUAGES CXX)

find_package(GTest REQUIRED)
find_package(TokenXray REQUIRED)

add_executable(trainer_test trainer_test.cpp)
target_link_libraries(trainer_test PRIVATE TokenXray::gtest GTest::gtest_main)

# This one fails, to show what a finding looks like.
add_executable(first_test first_test.cpp)
target_link_libraries(first_test PRIVATE TokenXray::gtest GTest::gtest_main)

enable_testing()
add_test(NAME trainer COMMAND trainer_test)
add_test(NAME first COMMAND first_test)
set_tests_properties(first PROPERTIES PASS_REGULAR_EXPRESSION "a mean of micro-batch means")
