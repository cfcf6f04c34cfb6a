#include "xray/support/files.hpp"

#include <cerrno>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

#include "xray/support/require.hpp"

namespace xray::detail {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void cannot_write(const fs::path& path, const std::error_code& error) {
  throw std::runtime_error(text("cannot write ", path.string(), ": ", error.message(), "."));
}

std::error_code last_error() { return {errno, std::generic_category()}; }

/// A rename would replace a device or pipe, such as /dev/stdout, instead of writing to it.
bool is_stream(const fs::path& path) {
  std::error_code ignored;
  return fs::is_other(path, ignored);
}

/// The file that `path` leads to, once it is known that it may be replaced.
fs::path destination(const fs::path& path) {
  std::error_code error;
  if (fs::is_directory(path, error)) cannot_write(path, make_error_code(std::errc::is_a_directory));
  if (!path.has_filename()) cannot_write(path, make_error_code(std::errc::invalid_argument));
  if (!fs::exists(path, error)) return path;
  if (!std::ofstream(path, std::ios::app)) cannot_write(path, last_error());
  return fs::canonical(path);
}

fs::path temporary_beside(const fs::path& path) {
  return path.parent_path() / text(".token-xray-", std::hex, std::random_device()());
}

std::error_code put(const fs::path& path, std::string_view content) {
  std::ofstream out(path, std::ios::binary);
  if (out) out.write(content.data(), content.size());
  if (out) out.close();
  return out ? std::error_code() : last_error();
}

/// Refuses deep nesting in one pass, before any of the document is built.
void require_shallow(std::string_view json) {
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < json.size(); ++i) {
    const char c = json[i];
    if (c == '"') quoted = !quoted;
    if (quoted) {
      i += c == '\\';
    } else if (c == '[' || c == '{') {
      require(++depth <= kMaxJsonDepth, "the JSON is nested more than ", kMaxJsonDepth,
              " levels deep.");
    } else if (c == ']' || c == '}') {
      --depth;
    }
  }
}

}  // namespace

void write_file(const fs::path& path, std::string_view content) {
  if (is_stream(path)) {
    if (const auto error = put(path, content)) cannot_write(path, error);
    return;
  }
  const fs::path final = destination(path);
  const fs::path temporary = temporary_beside(final);
  std::error_code error = put(temporary, content);
  if (!error && fs::exists(final))
    fs::permissions(temporary, fs::status(final).permissions(), error);
  if (!error) fs::rename(temporary, final, error);
  if (!error) return;
  std::error_code ignored;
  fs::remove(temporary, ignored);
  cannot_write(path, error);
}

void require_writable(const fs::path& path) {
  if (is_stream(path)) return;
  const fs::path temporary = temporary_beside(destination(path));
  if (const auto error = put(temporary, "")) cannot_write(path, error);
  fs::remove(temporary);
}

std::string read_file(const fs::path& path, uintmax_t max_bytes) {
  std::error_code error;
  const uintmax_t size = fs::file_size(path, error);
  require(!error, "cannot read ", path.string(), ": ", error.message(), ".");
  require(size <= max_bytes, path.string(), " has ", size, " bytes, but the limit is ", max_bytes,
          ".");
  std::string content(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(content.data(), size)) {
    throw std::invalid_argument(
        text("cannot read ", path.string(), ": ", last_error().message(), "."));
  }
  return content;
}

nlohmann::json parse_json(std::string_view json) {
  require(json.find_first_not_of(" \t\r\n") != std::string_view::npos, "the JSON is empty.");
  require(!json.starts_with("\xFF\xFE") && !json.starts_with("\xFE\xFF"),
          "the JSON is in UTF-16. Save it as UTF-8.");
  require_shallow(json);
  try {
    return nlohmann::json::parse(json);
  } catch (const nlohmann::json::exception& error) {
    const std::string_view what = error.what();
    throw std::invalid_argument(
        text("the JSON is damaged or cut short: ", what.substr(what.find("] ") + 2, 200)));
  }
}

}  // namespace xray::detail
