#pragma once

#include <utility>

namespace xray::detail {

/// Whether this thread is taking a reading, and so not running the user's code.
inline bool& instrument_at_work() {
  thread_local bool at_work = false;
  return at_work;
}

/// Sets instrument_at_work() for as long as it lives.
struct InstrumentAtWork {
  bool before = std::exchange(instrument_at_work(), true);
  ~InstrumentAtWork() { instrument_at_work() = before; }
};

}  // namespace xray::detail
