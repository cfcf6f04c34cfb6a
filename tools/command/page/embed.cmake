# Puts the `files` into page.html by their type, and writes it to `output` as a C++ string.
foreach(name IN LISTS files)
  file(READ ${name} content)
  cmake_path(GET name EXTENSION type)
  string(APPEND all${type} "${content}")
endforeach()
file(READ page.html page)
string(REPLACE "/* style */" "${all.css}" page "${page}")
string(REPLACE "/* script */" "${all.js}" page "${page}")
file(WRITE ${output} "#include \"tools/command/page/page.hpp\"
const std::string_view xray::page::kTemplate = R\"page(${page})page\";
")
