# Each NAME.cpp here is a libFuzzer target, fuzz_NAME, which tools/develop/fuzz/run builds and runs.
if(NOT CMAKE_CXX_COMPILER_ID MATCHES Clang)
  return()
endif()

# The readers and all that they call, built again with coverage and sanitizers. Sources that only a
# live step reaches are left out, and come from the ordinary libraries if anything needs them.
file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/xray/*/*.cpp
                                    ../../command/checkpoint/*.cpp)
list(FILTER sources EXCLUDE REGEX "/xray/((oom|ranks|samples|trial|updates)/|support/version)")
foreach(name rows supervised)
  list(APPEND sources ${PROJECT_SOURCE_DIR}/intended/${name}.cpp)
endforeach()
add_library(token_xray_fuzzed STATIC EXCLUDE_FROM_ALL ${sources})
token_xray_settings(token_xray_fuzzed)
target_link_libraries(token_xray_fuzzed PUBLIC token_xray_core nlohmann_json::nlohmann_json)
target_compile_definitions(token_xray_fuzzed PUBLIC _GLIBCXX_ASSERTIONS)
target_compile_options(token_xray_fuzzed PUBLIC -O1 -gline-tables-only -UNDEBUG
                       -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
target_link_options(token_xray_fuzzed PUBLIC -fsanitize=fuzzer,address,undefined)
# clang-tidy would check a source once for each of its compile commands.
set_target_properties(token_xray_fuzzed PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

file(GLOB fuzzers CONFIGURE_DEPENDS *.cpp)
foreach(source ${fuzzers})
  cmake_path(GET source STEM name)
  add_executable(fuzz_${name} EXCLUDE_FROM_ALL ${source})
  token_xray_settings(fuzz_${name})
  target_link_libraries(fuzz_${name} PRIVATE token_xray_fuzzed)
endforeach()
