#include "core/collective.hpp"

#include <algorithm>
#include <array>
#include <exception>
#include <string_view>

#include "core/require.hpp"

namespace expertway {
namespace {

struct Outcome {
  bool failed = false;
  ErrorCode code = ErrorCode::kSystem;
  std::array<char, 1024> message{};
};

Outcome failure(ErrorCode code, std::string_view message) {
  Outcome outcome{.failed = true, .code = code};
  message.copy(outcome.message.data(), outcome.message.size() - 1);
  return outcome;
}

Outcome attempt(const std::function<void()>& step) {
  try {
    step();
    return {};
  } catch (const Error& error) {
    return failure(error.code(), error.what());
  } catch (const std::exception& error) {
    return failure(ErrorCode::kSystem, error.what());
  } catch (...) {
    return failure(ErrorCode::kSystem, "an unknown exception was thrown");
  }
}

}  // namespace

void together(const Group& group, const std::function<void()>& step) {
  const std::vector<Outcome> outcomes = gather(group, attempt(step));
  // One rank's failure can make the others time out, so a timeout is the last choice of cause.
  const auto cause = std::ranges::max_element(outcomes, {}, [](const Outcome& outcome) {
    return std::pair(outcome.failed, outcome.code != ErrorCode::kTimeout);
  });
  if (cause->failed) raise(cause->code, "rank {}: {}", cause - outcomes.begin(), cause->message.data());
}

}  // namespace expertway
