// Starts the ranks of a test.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "expertway/error.hpp"
#include "expertway/options.hpp"

namespace expertway::test {

enum class Launch : uint8_t { kThreads, kProcesses };

/// Runs `body` on every rank. A failed expectation or an exception on any of them fails the test.
void run_ranks(Launch launch, int ranks, const std::function<void(const Group&)>& body);

void meet(const Group& group);

/// Expects `call` to throw an `Error` whose message contains `text`.
void expect_error(ErrorCode code, std::string_view text, const std::function<void()>& call);

}  // namespace expertway::test
