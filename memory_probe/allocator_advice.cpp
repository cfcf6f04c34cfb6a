#include "memory_probe/allocator_advice.hpp"

#include <algorithm>
#include <cctype>

#include "xray/support/require.hpp"

namespace xray::detail {
namespace {

constexpr std::string_view kExpandable = "expandable_segments:True";
constexpr std::string_view kRoundup = "roundup_power2_divisions:4";

using Options = std::vector<std::string>;

std::vector<std::string> reading_order(const Installation& installation) {
  if (installation.torch >= std::pair(2, 10))
    return {kCudaVariable, kHipVariable, kGenericVariable};
  if (installation.vendor == Vendor::amd) return {kCudaVariable, kHipVariable};
  return {kCudaVariable};
}

/// Splits the value at the commas outside brackets. As in LibTorch, white space is ignored.
Options options_in(const std::string& value) {
  Options options(1);
  bool in_list = false;
  for (const char letter : value) {
    if (letter == '[' || letter == ']') in_list = letter == '[';
    if (letter == ',' && !in_list) {
      options.emplace_back();
    } else if (std::isspace(static_cast<unsigned char>(letter)) == 0) {
      options.back() += letter;
    }
  }
  std::erase(options, "");
  return options;
}

std::string_view key_of(std::string_view option) { return option.substr(0, option.find(':')); }

bool has_key(const Options& options, std::string_view option) {
  return std::ranges::any_of(options,
                             [&](const auto& own) { return key_of(own) == key_of(option); });
}

/// Corrects the usual mistakes: `=` for `:`, a truth value in the wrong case, and quotes that a
/// shell or an environment file has left in.
std::string respelled(std::string option) {
  std::erase_if(option, [](char letter) { return letter == '"' || letter == '\''; });
  std::ranges::replace(option, '=', ':');
  std::string lower = option;
  for (char& letter : lower) letter = std::tolower(static_cast<unsigned char>(letter));
  if (lower.ends_with(":true")) return text(key_of(lower), ":True");
  if (lower.ends_with(":false")) return text(key_of(lower), ":False");
  return option;
}

std::string joined(const Options& options) {
  std::string value;
  for (const std::string& option : options) value += (value.empty() ? "" : ",") + option;
  return value;
}

/// LibTorch reads a number and ignores what follows it, so a value may hold any character.
std::string set_command(Platform platform, const std::string& name, const std::string& value) {
  if (platform == Platform::windows) {
    std::string plain = value;
    std::erase_if(plain, [](char letter) { return letter == '"' || letter == '%'; });
    return text("set \"", name, "=", plain, "\"");
  }
  std::string quoted;
  for (const char letter : value) quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
  return text("export ", name, "='", quoted, "'");
}

std::string unset_command(Platform platform, const std::string& name) {
  return platform == Platform::windows ? text("set \"", name, "=\"") : "unset " + name;
}

class Adviser {
 public:
  Adviser(const Installation& installation, const OptionCheck& check)
      : installation_(installation), variables_(installation.variables), check_(check) {
    advice_.order = reading_order(installation);
    for (const std::string& name : advice_.order) {
      if (!advice_.obeyed && variables_.contains(name)) advice_.obeyed = name;
    }
  }

  AllocatorAdvice finish() {
    if (advice_.obeyed) {
      in_force_ = options_in(variables_.at(*advice_.obeyed));
      // Of two options with one key, the parser keeps the later.
      for (const std::string& option : in_force_) keep(*advice_.obeyed, option, true);
      // Splitting dropped any extra comma, so the whole value is checked too.
      const std::string& whole = variables_.at(*advice_.obeyed);
      if (advice_.problems.empty() && check_(whole)) {
        advice_.problems.push_back(text(*advice_.obeyed, " is refused: ", *check_(whole), "."));
      }
    }
    const bool malformed = !advice_.problems.empty();
    for (const auto& [name, value] : variables_) {
      if (name != advice_.obeyed) note_unread(name, options_in(value));
    }
    const bool left_empty =
        advice_.obeyed ? in_force_.empty() && !malformed : !variables_.empty() && unread_.empty();
    if (left_empty) {
      advice_.reason = "An empty value asks for the allocator's defaults, and is left as it is.";
      if (!unread_.empty()) {
        advice_.reason += text(" If you did not mean that, unset ", *advice_.obeyed, ".");
      }
      return advice_;
    }
    fit_platform();
    advice_.value = joined(wanted_);
    if (advice_.problems.empty() && wanted_ == in_force_) return advice_;
    const std::string name = advice_.obeyed.value_or(
        advice_.order.back() == kGenericVariable ? kGenericVariable : kCudaVariable);
    advice_.commands.push_back(set_command(installation_.platform, name, advice_.value));
    for (const std::string& other : unread_) {
      advice_.commands.push_back(unset_command(installation_.platform, other));
    }
    return advice_;
  }

 private:
  void keep(const std::string& name, std::string option, bool obeyed) {
    if (const auto refusal = check_(option)) {
      advice_.problems.push_back(text(name, " holds ", shown(option), ": ", *refusal, "."));
      option = respelled(option);
      if (check_(option)) return;
    }
    const auto same = std::ranges::find(wanted_, key_of(option), key_of);
    if (same == wanted_.end()) {
      wanted_.push_back(option);
    } else if (obeyed) {
      *same = option;
    }
  }

  void note_unread(const std::string& name, const Options& options) {
    const auto in_force = [&](const std::string& option) {
      return std::ranges::count(in_force_, option) > 0;
    };
    if (std::ranges::all_of(options, in_force)) return;
    unread_.push_back(name);
    const auto [major, minor] = installation_.torch;
    advice_.problems.push_back(
        std::ranges::count(advice_.order, name) == 0
            ? text(name, " has no effect: torch ", major, ".", minor, " does not read it.")
            : text(name, " has no effect: ", *advice_.obeyed,
                   in_force_.empty() ? " is set, and wins even though it is empty."
                                     : " is set and wins, and the two are not merged."));
    for (const std::string& option : options) keep(name, option, false);
  }

  void fit_platform() {
    const bool supported = installation_.platform == Platform::native_linux;
    if (!supported && std::erase(wanted_, kExpandable) > 0) {
      advice_.problems.emplace_back(
          "expandable_segments has no effect: it is not supported on Windows or WSL.");
    }
    const std::string_view remedy = supported ? kExpandable : kRoundup;
    if (std::ranges::count(wanted_, "backend:cudaMallocAsync") > 0) {
      advice_.reason = "The cudaMallocAsync backend manages its own pool.";
    } else if (!supported && installation_.vendor != Vendor::nvidia) {
      advice_.reason = "Windows and WSL have no expandable segments, and AMD has no fallback.";
    } else if (has_key(wanted_, remedy)) {
      advice_.reason = text("Your choice of ", key_of(remedy), " is kept.");
    } else {
      wanted_.emplace_back(remedy);
      advice_.reason =
          supported ? "Expandable segments keep batches of varying size from fragmenting memory."
                    : "Windows and WSL have no expandable segments; rounding sizes up lets batches "
                      "of varying size reuse blocks.";
    }
  }

  const Installation& installation_;
  const std::map<std::string, std::string>& variables_;
  const OptionCheck& check_;
  AllocatorAdvice advice_;
  Options in_force_;
  Options wanted_;
  /// Variables with options that are not in force.
  std::vector<std::string> unread_;
};

}  // namespace

AllocatorAdvice advise(const Installation& installation, const OptionCheck& check) {
  return Adviser(installation, check).finish();
}

std::pair<int, int> torch_release(const std::string& version) {
  std::istringstream in(version);
  std::pair release(-1, -1);
  char dot = 0;
  in >> release.first >> dot >> release.second;
  require(!in.fail() && dot == '.' && release.first >= 1 && release.second >= 0,
          "doctor: a torch version looks like 2.9 or 2.9.1, but this is ", shown(version), ".");
  return release;
}

std::string shown(const std::string& value) {
  std::string visible = value;
  std::ranges::replace_if(visible, [](unsigned char letter) { return std::iscntrl(letter); }, '?');
  return '"' + visible + '"';
}

}  // namespace xray::detail
