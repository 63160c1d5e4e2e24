#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace expertway {

enum class LogLevel : uint8_t { kInfo, kWarning };

/// It is called on the thread that creates, rejoins or destroys an exchange, and must not throw.
using Logger = std::function<void(LogLevel level, std::string_view message)>;

/// For the whole process. An empty one restores the default, which writes warnings to stderr.
void set_logger(Logger logger);

}  // namespace expertway
