// A scenario is a small loop together with what it must read. To add one, write it in any source
// of this folder and list it in that file's Register.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "xray/panels/panel.hpp"

namespace xray::scenarios {

struct Scenario {
  std::string id;
  detail::PanelKind kind;
  std::string title;
  std::function<detail::Panel()> measure;
};

/// A right loop of ours.
Scenario right(std::string id, std::string title, std::function<detail::Panel()> measure);

/// Our imitation of a fault.
Scenario wrong(std::string id, std::string title, std::function<detail::Panel()> measure);

/// Adds scenarios when the program starts. Groups are listed in the order of `place`.
struct Register {
  Register(int place, std::vector<Scenario> scenarios);
};

std::vector<Scenario> all();

/// The scenario's panel, with its id, kind and title.
detail::Panel run(const Scenario& scenario);

}  // namespace xray::scenarios
