// How a failure reaches the host and the other ranks. Only a rank's first is kept.
#pragma once

#include "core/atomics.hpp"
#include "core/calls.hpp"

#ifdef __CUDACC__
#define EXPERTWAY_COLD __host__ __device__ __noinline__ inline
#else
#define EXPERTWAY_COLD [[gnu::cold]] inline
#endif

namespace expertway {

EXPERTWAY_SHARED bool claim_failure(const Call& call) { return fetch_add(&call.control(call.rank)->failures, 1) == 0; }

EXPERTWAY_SHARED void tell_host(const Call& call, const Fault& fault) {
  call.report->fault = fault;
  // Publishes the fault. Partner: `Engine::check`.
  store_release(&call.report->failed, 1);
}

EXPERTWAY_COLD void raise_alarm(const Call& call, Problem problem, int peer, int detail, int64_t value, int64_t limit) {
  if (!claim_failure(call)) return;
  const Fault fault{problem, peer, detail, value, limit, call.rank, static_cast<CallKind>(call.fields[kKind])};
  tell_host(call, fault);
  for (int rank = 0; rank < call.ranks.value; ++rank) {
    call.control(rank)->faults[call.rank] = fault;
    // Publishes the fault. Partner: `heed_alarm`.
    store_release(&call.control(rank)->alarm, call.rank + 1);
  }
}

EXPERTWAY_COLD void heed_alarm(const Call& call) {
  if (!claim_failure(call)) return;
  Control* control = call.control(call.rank);
  // Makes that rank's fault readable. Partner: `raise_alarm`.
  tell_host(call, control->faults[load_acquire(&control->alarm) - 1]);
}

}  // namespace expertway
