#pragma once

#include <stdexcept>
#include <string>

namespace expertway {

enum class ErrorCode {
  kInvalidArgument,  ///< Refused before anything was sent. The exchange is still usable.
  kSystem,           ///< The operating system or the GPU driver refused something.
  // The rest reach every rank and end the exchange.
  kTimeout,      ///< A peer did not arrive before the deadline.
  kMismatch,     ///< Ranks disagree about a call.
  kBadId,        ///< An expert id is out of range.
  kOverflow,     ///< More arrived than a static capacity holds.
  kInterrupted,  ///< `Config::interrupted` said so, on this rank or another.
};

class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  [[nodiscard]] ErrorCode code() const { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace expertway
