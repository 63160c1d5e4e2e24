// A dispatch in one round: stage, flag, plan during the flag's fence, pull.
#include "core/dispatch_rows.hpp"
#include "core/expert_signals.hpp"
#include "cuda/decode_order.cuh"
#include "cuda/decode_plan.cuh"

namespace expertway::cuda {

template <class AnyTeam, bool kTimesWaits>
struct DecodeDispatch : DecodePlan<AnyTeam> {
  using Plan = DecodePlan<AnyTeam>;
  using Plan::call;
  using Plan::channel;
  using Plan::tables;
  using Plan::team;

  __device__ __forceinline__ void run() {
    if (channel.open() && send() && channel.parallel(kPlanningWarps, 0, [&] { plan(); }, [] {}, [&] { side_job(); })) {
      if (call.runs(kReceive)) pull();
      return;
    }
    channel.close();
    ExpertPlan(team, channel, call).abandon();
    if (call.compact()) DispatchRows(team, channel, call).abandon_ids();
    signal_all_experts(team, call);
  }

 private:
  static constexpr int kStagingWarps = kPlanningWarps;
  static constexpr int kIdWarp = kStagingWarps;
  static constexpr int kSizeWarp = kIdWarp + 1;
  static constexpr int kSignalStages = 4;

  [[nodiscard]] __device__ __forceinline__ Range own_slice() const {
    return call.geometry.slice(call.tokens, team.channel());
  }

  /// Every warp has one short job. Ends with a `sync`.
  __device__ __forceinline__ bool send() {
    const int warp = team.warp();
    if (warp == kSizeWarp) {
      if (call.runs(kReceive)) Plan::receive_sizes();
    } else if (!call.runs(kSend)) {
    } else if (warp == kIdWarp) {
      Plan::send_ids(own_slice());
    } else if (warp == kFlagWarp) {
      channel.greet_by_lanes(0);
      if (team.channel() == 0 && team.lane() == 0) store_word(call.routing.id, channel.id());
    } else {
      Dealer dealer(warp, kStagingWarps);
      DispatchRows(team, channel, call).stage(own_slice(), 0, true, dealer);
    }
    // Beside the wait for the sizes. The first block has the header to post, and the last one the summary to write.
    if (kTimesWaits && warp == kFlagWarp && call.runs(kReceive)) {
      channel.time_arrivals_by_lanes(call.geometry.channels.value / 2);
    }
    return channel.sync();
  }

  /// The last three warps' jobs, while the others plan.
  __device__ __forceinline__ void side_job() {
    if (team.warp() == 0) {
      if (call.runs(kSend)) Plan::record_choices(own_slice());
    } else if (team.warp() == 1) {
      if (call.runs(kReceive) && plans()) channel.check_headers_by_lanes(0);
    } else {
      if (call.runs(kSend)) own_slice().count > 0 ? channel.post_all_sent() : channel.post_idle();
      if (call.runs(kReceive) && tables().share.length > 0) channel.await_all_sent(tables().share.slice);
    }
  }

  /// The last block has the least else to do.
  [[nodiscard]] __device__ __forceinline__ bool summarises() const {
    return team.channel() == call.geometry.channels.value - 1;
  }
  [[nodiscard]] __device__ __forceinline__ bool plans() const {
    return tables().share.length > 0 || summarises() || call.compact();
  }

  __device__ __forceinline__ void plan() {
    if (!call.runs(kReceive) || !plans()) return;
    const Share& share = tables().share;
    Plan::tally(share);
    if (!channel.sync()) return;
    const auto column = Plan::sum_sources(summarises());
    if (!channel.sync()) return;
    // From the last warp down, since the first ones hold the experts' sums.
    if (kPlanningWarps - 1 - team.warp() < call.ranks.value)
      Plan::list_jobs(kPlanningWarps - 1 - team.warp(), share, summarises());
    if (summarises()) Plan::summarise_expert(column);
  }

  __device__ __forceinline__ void pull() {
    team.no_more_waits();
    const DispatchRows rows(team, channel, call);
    // A compact batch has no rows of one expert alone.
    const bool staged = AnyTeam::kExtras && call.signals != nullptr && !call.compact();
    const int32_t* sizes = staged ? sort_by_stage() : &tables().arrivals.count;
    const Job* jobs = tables().arrivals.jobs;
    // The flag warp takes each stage's fence, while the others go on to the next.
    const bool signals = staged && team.warp() == kFlagWarp;
    Dealer dealer(team.warp(), staged ? kMovingWarps : kDecodeWarps);
#pragma unroll 1
    for (int stage = 0; stage < kSignalStages; jobs += sizes[stage++]) {
      if (!signals) rows.pull(tables().share, jobs, sizes[stage], tables().targets, dealer);
      if (!staged) break;
      team.sync(true);
      if (signals) signal_experts(team, call, experts_of(stage));
    }
    if (call.compact()) rows.clear_ids(Plan::arrived_before(Plan::token_number(call.ranks.value, 0)));
    if (!staged) signal_all_experts(team, call);
  }

  /// The first stage is short, so that the consumer starts soon. Each later one doubles the experts that are complete.
  [[nodiscard]] __device__ __forceinline__ int first_stage_experts() const {
    return divide_up(call.local_experts, 1 << (kSignalStages - 1));
  }
  [[nodiscard]] __device__ __forceinline__ Range experts_of(int stage) const {
    const int end = first_stage_experts() << stage;
    const int first = stage == 0 ? 0 : end / 2;
    return Range{0, call.local_experts}.part(first, end - first);
  }

  /// A token is pulled in the stage of its lowest expert.
  [[nodiscard]] __device__ __forceinline__ const int32_t* sort_by_stage() const {
    return sort_jobs(team, tables().arrivals.jobs, tables().arrivals.count, [&](const Job& job) {
      int lowest = call.local_experts;
#pragma unroll 1
      for (int nth = 0; nth < job.count; ++nth) {
        lowest = smaller<int>(lowest, tables().targets[job.first + nth].route.expert);
      }
      return 32 - __clz(lowest / first_stage_experts());
    });
  }
};

const void* decode_dispatch_kernel(KernelVariant variant) {
  return pick_decode_kernel<DispatchCall, DecodeDispatch>(variant);
}

}  // namespace expertway::cuda
