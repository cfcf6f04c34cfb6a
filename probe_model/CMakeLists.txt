token_xray_library(token_xray_probe)
token_xray_uses_libtorch(token_xray_probe)
target_link_libraries(token_xray_probe PUBLIC token_xray_core)
target_link_libraries(token_xray INTERFACE token_xray_probe)

# at::RecordFunction has another layout without NDEBUG, and released LibTorch is built with it.
set_source_files_properties(types.cpp operation_observer.cpp leaks/own_model_leaks.cpp
  PROPERTIES COMPILE_DEFINITIONS NDEBUG SKIP_PRECOMPILE_HEADERS ON)
