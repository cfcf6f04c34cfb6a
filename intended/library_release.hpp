// The known releases of TRL and verl, and the checks of settings that their presets share.
#pragma once

#include <array>
#include <stdexcept>
#include <string_view>

#include "token_xray/policy_gradient.hpp"

namespace xray::detail {

class Release {
 public:
  static Release of_trl(std::string_view version);
  static Release of_verl(std::string_view version);

  bool before(std::string_view version) const;
  const intended::Source& source() const { return source_; }

 private:
  using Numbers = std::array<int, 3>;
  /// The oldest and the newest of a run of known releases.
  using Range = std::array<Numbers, 2>;

  Release(std::string_view library, std::string_view version, std::initializer_list<Range> known);

  Numbers numbers_{};
  intended::Source source_;
};

/// Refuses a setting that is turned on, and says which `effect` of it has no closed form.
void require_off(std::string_view operation, std::string_view setting, bool on,
                 std::string_view effect);

/// PPO's clipping at 1 - below and 1 + above.
intended::Surrogate clipped_at(std::string_view operation, double below, double above);

/// Adds to the objective what `build` makes of its config
/// under each of `versions` that accepts it.
template <class Config>
intended::PolicyGradient with_other_releases(intended::PolicyGradient objective,
                                             intended::PolicyGradient (*build)(const Config&),
                                             Config config,
                                             std::initializer_list<const char*> versions) {
  for (const char* version : versions) {
    config.version = version;
    try {
      objective.other_releases.push_back(build(config));
    } catch (const std::invalid_argument&) {
      continue;
    }
  }
  return objective;
}

}  // namespace xray::detail
