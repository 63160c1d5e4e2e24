#include "core/log.hpp"

#include <fmt/format.h>

#include <cstdio>
#include <mutex>
#include <utility>

namespace expertway {
namespace {

struct Sink {
  std::mutex mutex;
  Logger logger;
};

/// Never destroyed, since a static exchange may be closed later than that.
Sink& sink() {
  static Sink& only = *new Sink;  // NOLINT(*-owning-memory, *-avoid-non-const-global-variables)
  return only;
}

}  // namespace

void set_logger(Logger logger) {
  const std::scoped_lock lock(sink().mutex);
  std::swap(sink().logger, logger);
}

void write_log(LogLevel level, std::string_view message) {
  // A copy runs outside the lock, since it may wait for Python's.
  const Logger logger = [] {
    const std::scoped_lock lock(sink().mutex);
    return sink().logger;
  }();
  if (logger) return logger(level, message);
  if (level == LogLevel::kWarning) std::fputs(fmt::format("expertway: {}\n", message).c_str(), stderr);
}

}  // namespace expertway
