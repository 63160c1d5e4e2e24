// How a failure reaches the host and the other ranks. Only a rank's first is kept. Each function is for one thread.
#pragma once

#include "core/atomics.hpp"
#include "core/calls.hpp"
#include "core/team.hpp"

namespace expertway {

EXPERTWAY_SHARED bool claim_failure(const Call& call) {
  return fetch_add(&call.control(call.rank)->failed_channels, 1) == 0;
}

EXPERTWAY_SHARED void tell_host(const Call& call, const Failure& failure) {
  call.report->failure = failure;
  // Publishes the fault. Partner: `Engine::has_failed`.
  store_release(&call.report->failed, 1);
}

EXPERTWAY_SHARED Failure failure_of(const Call& call, const Fault& fault) {
  return {fault, call.rank, static_cast<CallKind>(call.fields[kKind])};
}

EXPERTWAY_SHARED void alarm_window(const Call& call, int window, const Failure& failure) {
  call.control(window)->failures[call.rank] = failure;
  // Publishes the fault. Partner: `heed_alarm`.
  store_release(&call.control(window)->alarm, call.rank + 1);
}

EXPERTWAY_SHARED void raise_alarm(const Call& call, const Fault& fault) {
  if (!claim_failure(call)) return;
  const Failure failure = failure_of(call, fault);
  tell_host(call, failure);
  EXPERTWAY_NO_UNROLL
  for (int rank = 0; rank < call.ranks.value; ++rank) alarm_window(call, rank, failure);
}

/// Returns whether any rank has raised one.
EXPERTWAY_SHARED bool heed_alarm(const Call& call) {
  Control* control = call.control(call.rank);
  // Makes that rank's fault readable. Partner: `raise_alarm`.
  const uint64_t alarm = load_acquire(&control->alarm);
  if (alarm != 0 && claim_failure(call)) tell_host(call, control->failures[alarm - 1]);
  return alarm != 0;
}

}  // namespace expertway
