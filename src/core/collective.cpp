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

void check_group(const Group& group) {
  require(group.size >= 1 && group.size <= kMaxRanks, "the group has {} ranks; expected 1 to {}", group.size,
          kMaxRanks);
  require(group.rank >= 0 && group.rank < group.size, "rank is {}; expected 0 to {}", group.rank, group.size - 1);
  require(group.size == 1 || group.all_gather != nullptr, "a group of {} ranks needs an all_gather", group.size);
}

void together(const Group& group, const std::function<void()>& step) {
  const std::vector<Outcome> outcomes = gather(group, attempt(step));
  // One rank's failure can make the others time out, so a timeout is the last choice of cause.
  const auto cause = std::ranges::max_element(outcomes, {}, [](const Outcome& outcome) {
    return std::pair(outcome.failed, outcome.code != ErrorCode::kTimeout);
  });
  if (cause->failed) raise(cause->code, "rank {}: {}", cause - outcomes.begin(), cause->message.data());
}

void require_agreement(const Group& group, const std::vector<Setting>& settings) {
  // Of one length for every caller, so that ranks that create different things are told so.
  std::array<int64_t, 16> values{};
  for (size_t field = 0; field < settings.size(); ++field) values.at(field) = settings[field].value;
  const auto everyones = gather(group, values);
  for (int rank = 1; rank < group.size; ++rank) {
    const size_t field = std::ranges::mismatch(everyones[0], everyones[rank]).in1 - everyones[0].begin();
    if (field == values.size()) continue;
    raise(ErrorCode::kMismatch, "ranks disagree about {}: rank 0 has {}, and rank {} has {}",
          field < settings.size() ? settings[field].name : "a setting", everyones[0][field], rank,
          everyones[rank][field]);
  }
}

}  // namespace expertway
