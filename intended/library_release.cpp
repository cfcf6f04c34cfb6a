#include "intended/library_release.hpp"

#include <algorithm>
#include <charconv>

#include "intended/require.hpp"

namespace xray::detail {
namespace {

using intended::require;
using intended::text;

struct Version {
  std::array<int, 3> numbers{};
  /// False for a development version or a release candidate, whose code could be any.
  bool released = true;
};

Version parsed(std::string_view library, std::string_view given) {
  Version version;
  std::string_view rest = given.substr(given.starts_with('v') ? 1 : 0);
  size_t count = 0;
  for (; count < version.numbers.size(); ++count) {
    if (count > 0 && !rest.starts_with('.') && !rest.starts_with('_')) break;
    const std::string_view digits = rest.substr(count > 0 ? 1 : 0);
    const char* first = std::to_address(digits.begin());
    const auto [end, error] = std::from_chars(first, first + digits.size(), version.numbers[count]);
    if (error != std::errc{} || version.numbers[count] < 0) break;
    rest = digits.substr(end - first);
  }
  require(count >= 2, "version: \"", given, "\" is no release of ", library,
          ". Write it as the package does, such as \"1.9.2\" or \"0.8.0\".");
  version.released = rest.empty() || rest.starts_with('+') || rest.starts_with(".post");
  return version;
}

}  // namespace

Release Release::of_trl(std::string_view version) {
  return {"TRL", version, {{{{1, 0, 0}, {1, 17, 1}}}, {{{1, 20, 0}, {1, 20, 0}}}}};
}

Release Release::of_verl(std::string_view version) {
  return {"verl", version, {{{{0, 7, 0}, {0, 9, 1}}}}};
}

Release::Release(std::string_view library, std::string_view version,
                 std::initializer_list<Range> known)
    : numbers_(known.begin()->front()) {
  const Version asked =
      version.empty() ? Version{std::rbegin(known)->back()} : parsed(library, version);
  for (const auto& [oldest, newest] : known) {
    if (oldest <= asked.numbers) numbers_ = std::min(asked.numbers, newest);
  }
  source_.library = library;
  source_.version = text(numbers_[0], ".", numbers_[1], ".", numbers_[2]);
  if (numbers_ == asked.numbers && asked.released) return;
  source_.unknown_version = version;
  source_.notes.push_back(text("The losses of ", library, " ", version,
                               " are not known here, so the objective follows ", source_.version,
                               "."));
}

bool Release::before(std::string_view version) const {
  return numbers_ < parsed(source_.library, version).numbers;
}

void require_off(std::string_view operation, std::string_view setting, bool on,
                 std::string_view effect) {
  require(!on, operation, ": ", setting, " is set, but there is no closed form for ", effect,
          ". Turn it off, in the step too, to check the rest of the loss.");
}

intended::Surrogate clipped_at(std::string_view operation, double below, double above) {
  require(below >= 0 && above >= 0, operation, ": the clip range must hold 1, but runs from ",
          1 - below, " to ", 1 + above, ". An epsilon cannot be negative.");
  return {.low = 1 - below, .high = 1 + above};
}

}  // namespace xray::detail
