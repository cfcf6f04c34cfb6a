#include "scenarios/scenario.hpp"

#include <map>

#include "ddp/launch.hpp"

namespace xray::scenarios {
namespace {

std::multimap<int, std::vector<Scenario>>& groups() {
  static std::multimap<int, std::vector<Scenario>> registered;
  return registered;
}

}  // namespace

Scenario right(std::string id, std::string title, std::function<detail::Panel()> measure) {
  return {std::move(id), detail::PanelKind::reference, std::move(title), std::move(measure)};
}

Scenario wrong(std::string id, std::string title, std::function<detail::Panel()> measure) {
  return {std::move(id), detail::PanelKind::emulation, std::move(title), std::move(measure)};
}

Register::Register(int place, std::vector<Scenario> scenarios) {
  groups().emplace(place, std::move(scenarios));
}

std::vector<Scenario> all() {
  std::vector<Scenario> scenarios;
  for (const auto& [place, group] : groups()) {
    scenarios.insert(scenarios.end(), group.begin(), group.end());
  }
  return scenarios;
}

detail::Panel run(const Scenario& scenario) {
  // Starting a rank takes longer than any scenario, so they all share one set of processes.
  const detail::SharedRanks ranks(scenario.id, [](const std::string& id) {
    for (const Scenario& each : all()) {
      if (each.id == id) each.measure();
    }
  });
  detail::Panel panel = scenario.measure();
  panel.id = scenario.id;
  panel.kind = scenario.kind;
  panel.title = scenario.title;
  return panel;
}

}  // namespace xray::scenarios
