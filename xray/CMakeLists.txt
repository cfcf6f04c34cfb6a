token_xray_library(token_xray_core)
# Internal headers include nlohmann/json, and other folders include those. No installed header does.
target_link_libraries(token_xray_core PUBLIC token_xray_intended
                                             $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
set_source_files_properties(support/version.cpp PROPERTIES
  COMPILE_DEFINITIONS TOKEN_XRAY_VERSION="${PROJECT_VERSION}")
