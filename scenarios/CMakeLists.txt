# An object library, so that the linker keeps the scenarios, which nothing refers to by name.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(token_xray_scenarios OBJECT ${sources})
token_xray_settings(token_xray_scenarios)
token_xray_uses_libtorch(token_xray_scenarios)
target_link_libraries(token_xray_scenarios PUBLIC token_xray)
