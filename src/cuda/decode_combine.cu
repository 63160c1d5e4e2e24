// A combine in one round: push, flag, list the home's sums during the flag's fence, collect.
#include "core/combine_terms.hpp"
#include "core/expert_signals.hpp"
#include "cuda/decode_order.cuh"

namespace expertway::cuda {

// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result): indices are within the tables, and
// 64-bit arithmetic is slow on the GPU.

struct CombineTables {
  // Pushes to peers, pushes to this rank itself, then the sums.
  enum Stage : uint8_t { kToPeers, kToSelf, kSums };
  static constexpr int kFirstOwnJob = kDecodeRoutes;
  static constexpr int kFirstSum = kFirstOwnJob + kDecodeChoices;

  int32_t job_counts[kSums + 1];
  Job jobs[kFirstSum + kDecodeSlice];
  Term terms[kDecodeRoutes + kDecodeChoices + CombineCall::kMostBiases * kDecodeSlice];
  Share share;
  int32_t starts[kWarpLanes + 1];  // Where each rank's tokens start among all ranks'.
  uint32_t batch;
  // With signals.
  Range runs[2];                   // They alternate, so that the flag warp can be one ahead.
  RowBlock blocks[kDecodeRoutes];  // Of each push's terms.
};

template <class AnyTeam, bool kTimesWaits>
struct DecodeCombine {
  AnyTeam& team;
  Channel<AnyTeam>& channel;
  const CombineCall& call;

  __device__ __forceinline__ static CombineTables& tables() { return decode_tables<CombineTables>(); }

  __device__ __forceinline__ static void reset() {
    if (threadIdx.x <= CombineTables::kSums) tables().job_counts[threadIdx.x] = 0;
  }

  __device__ __forceinline__ void run() {
    if (team.warp() == 1) recall_sizes();
    if (channel.open() && exchange()) return;
    channel.close();
    spoil_output(team, call, tables().share);
  }

 private:
  __device__ __forceinline__ void recall_sizes() {
    const int starts = call.routing.source_starts[smaller(team.lane(), call.ranks.value)];
    const auto batch = static_cast<uint32_t>(*call.routing.id);
    const int most = team.most(__shfl_down_sync(kAllLanes, starts, 1) - starts);
    tables().starts[team.lane()] = starts;
    if (team.lane() > 0) return;
    tables().share = share_of(call, team.channel(), batch == 0 ? call.tokens : most);
    tables().batch = batch;
    if (batch == 0) channel.fail(Problem::kFailedBatch, 0, 0, 0, 0);
  }

  __device__ __forceinline__ bool exchange() {
    using enum CombineTables::Stage;
    const bool flags = team.warp() == kFlagWarp;
    bool listed = true;
    if (call.runs(kSend) && flags) greet();
    if (call.runs(kSend) && !flags) {
      if (team.warp() < kListingWarps) {
        list_pushes();
      } else {
        mail_weights();
        meter_slice(call, team.channel(), team.thread() - kListingWarps * kWarpLanes,
                    (kMovingWarps - kListingWarps) * kWarpLanes);
      }
      listed = channel.sync_all_but_last();
    }
    if constexpr (AnyTeam::kExtras) {
      if (call.runs(kSend) && call.has_signals() && !sort_pushes()) return false;
    }
    // The stages run one copy of the code, which the first leaves in the instruction cache. This rank's own rows need
    // no flag, so they wait until the others' is under way.
#pragma unroll 1
    for (int stage = call.runs(kSend) ? kToPeers : kToSelf;; ++stage) {
      if (stage == kToSelf && call.runs(kReceive)) flags ? await_rows() : list_sums();
      __syncwarp();
      if constexpr (AnyTeam::kExtras) {
        sum_in_runs(stage, listed && !flags);
      } else if (listed && !flags) {
        sum(stage, {0, tables().job_counts[stage]});
      }
      if (stage == (call.runs(kReceive) ? kSums : kToSelf)) return true;
      if (!channel.sync()) return false;
      if (stage == kToPeers && flags && tables().share.length > 0) channel.post_all_sent();
      if (stage == kToSelf) team.no_more_waits();
    }
  }

  static constexpr int kListingWarps = kMovingWarps - 2;
  // Between the warps that push this rank's own rows and those that list the sums, so most often idle.
  static constexpr int kTimingWarp = kMovingWarps - 5;

  __device__ __forceinline__ void sum(int stage, Range run) const {
    using enum CombineTables::Stage;
    const Job* jobs =
        tables().jobs +
        (stage == kToPeers ? 0 : (stage == kToSelf ? CombineTables::kFirstOwnJob : CombineTables::kFirstSum));
    Dealer dealer(team.warp(), kMovingWarps);
    sum_jobs(team, channel, call, tables().share, jobs + run.first, run.count, tables().terms, stage != kSums, dealer);
  }

  /// By the expert of each push's last row, since producers tend to finish experts in order.
  __device__ __forceinline__ bool sort_pushes() const {
    if (!channel.sync()) return false;
    if (team.thread() < 2) tables().runs[team.thread()] = {0, 0};
    sort_jobs(team, tables().jobs, tables().job_counts[CombineTables::kToPeers], [&](const Job& job) {
      int highest = 0;
#pragma unroll 1
      for (int nth = 0; nth < job.count; ++nth) highest = larger(highest, tables().blocks[job.first + nth].expert());
      return highest / divide_up(static_cast<int>(call.fields[kExperts]), call.ranks.value * kJobBuckets);
    });
    return true;
  }

  /// With signals, pushes go in runs whose rows are ready. Only the flag warp polls: a block's worth of pollers would
  /// slow the producer down. The runs are in the tables because the sums leave no registers for them.
  __device__ __forceinline__ void sum_in_runs(int stage, bool moves) const {
    const auto waits = [&] { return call.has_signals() && stage == CombineTables::kToPeers; };
#pragma unroll 1
    for (int turn = 0;; turn = 1 - turn) {
      if (waits()) {
        if (team.warp() == kFlagWarp) await_run(pushes_after(1 - turn), tables().runs[turn]);
        if (!channel.sync()) return;
      }
      if (moves) sum(stage, waits() ? tables().runs[turn] : Range{0, tables().job_counts[stage]});
      if (!waits() || pushes_after(turn).count == 0) return;
    }
  }

  [[nodiscard]] __device__ __forceinline__ Range pushes_after(int turn) const {
    const int end = tables().runs[turn].first + tables().runs[turn].count;
    return {end, tables().job_counts[CombineTables::kToPeers] - end};
  }

  /// By one warp: waits for the first of these pushes, and adds those after it that are ready too.
  __device__ __forceinline__ void await_run(Range pushes, Range& run) const {
    if (pushes.count == 0) return;
    const Job first = tables().jobs[pushes.first];
    each_lane(team, first.count, [&](int nth) { await_signal(channel, call, tables().blocks[first.first + nth]); });
    bool ready = team.lane() + 1 < pushes.count;
    const Job job = tables().jobs[pushes.first + (ready ? team.lane() + 1 : 0)];
#pragma unroll 1
    for (int nth = 0; ready && nth < job.count; ++nth) ready = is_signalled(call, tables().blocks[job.first + nth]);
    __syncwarp();
    const int more = team.least(ready ? kWarpLanes : team.lane());
    if (team.lane() == 0) run = {pushes.first, 1 + more};
  }

  [[nodiscard]] __device__ __forceinline__ Range own_slice() const {
    return call.geometry.slice(call.tokens, tables().share.slice);
  }

  __device__ __forceinline__ void greet() {
    channel.greet_by_lanes(tables().batch);
    if (kTimesWaits && call.mails_weights()) channel.time_arrivals_by_lanes(0);
    // A rank that makes another call would never send the weights that `list_pushes` waits for.
    if (call.mails_weights() && team.channel() == 0) channel.check_headers_by_lanes(tables().batch);
  }

  __device__ __forceinline__ void await_rows() {
    if (own_slice().count > 0) channel.await_all_sent(team.channel());
  }

  [[nodiscard]] __device__ __forceinline__ int mail(int slice, int token, int source) const {
    return call.geometry.mailboxes +
           ((token * call.geometry.channels.value + slice) * call.ranks.value + source) * call.topk.value;
  }

  __device__ __forceinline__ void mail_weights() const {
    const int topk = call.topk.value;
    const Range slice = call.geometry.slice(call.tokens, team.channel());
    if (!call.mails_weights()) return;
#pragma unroll 1
    for (int index = team.thread() - kListingWarps * kWarpLanes; index < slice.count * topk;
         index += (kMovingWarps - kListingWarps) * kWarpLanes) {
      const int owner = call.routing.choices[slice.first * topk + index].owner;
      const float weight = call.weights[slice.first * topk + index];
      const int token = call.topk.divide(index);
      if (owner >= 0)
        channel.post(owner, mail(team.channel(), token, call.rank) + index - token * topk, __float_as_uint(weight));
    }
  }

  /// A warp to each source.
  __device__ __forceinline__ void list_pushes() const {
    const Share& share = tables().share;
    bool prefetches = call.aligned && share.items.value > 4;  // Shorter pieces are in L2 as soon without.
    if constexpr (AnyTeam::kExtras) prefetches = prefetches && !call.has_signals();
    const int topk = call.topk.value;
#pragma unroll 1
    for (int source = team.warp(); source < call.ranks.value; source += kListingWarps) {
      const Range slice = call.geometry.slice(tables().starts[source + 1] - tables().starts[source], share.slice);
      const Route* routes = call.routing.routes + (tables().starts[source] + slice.first) * topk;
      if (call.own_rows_in_place && source == call.rank) continue;
#pragma unroll 1
      for (int index = team.lane(); index < slice.count * topk; index += kWarpLanes) {
        const Route route = routes[index];
        if (route.count == 0) continue;
        const int token = call.topk.divide(index);
        // Memory would otherwise idle until the list is done. More than a token's rows would crowd the slots out of L2.
        if (token == 0 && prefetches && (index == 0 || !call.compact())) {
          prefetch_to_l2(row_of(call, route) + share.bytes.first, share.bytes.count);
        }
        const int term = source * share.length * topk + index;
        if constexpr (AnyTeam::kExtras) {
          if (call.has_signals()) tables().blocks[term] = block_of(call, route);
        }
        if (ends_push(call, route, index - token * topk)) {
          bool own = source == call.rank;
          // With signals, own rows would otherwise all wait for the last expert.
          if constexpr (AnyTeam::kExtras) own = own && !call.has_signals();
          const int place = atomicAdd(&tables().job_counts[own ? CombineTables::kToSelf : CombineTables::kToPeers], 1);
          std::byte* slot = return_slot(channel, call, team.channel(), source, token, call.rank, route.column, true);
          tables().jobs[(own ? CombineTables::kFirstOwnJob : 0) + place] = push_job(call, route, slot, term, source);
        }
        tables().terms[term] = push_term(channel, call, route, mail(share.slice, token, source), source);
      }
      __syncwarp();
    }
  }

  __device__ __forceinline__ void list_sums() const {
    // Channel 0 always checks, so that ranks that disagree find out even if they have no tokens.
    const Range slice = own_slice();
    // The last warps do this: the first ones have this rank's own rows to push.
    if (team.warp() == kMovingWarps - 1) {
      if (team.lane() == 0) tables().job_counts[CombineTables::kSums] = slice.count;
      if (slice.count > 0 || team.channel() == 0) channel.check_headers_by_lanes(tables().batch);
      return;
    }
    const int topk = call.topk.value;
    constexpr int kThreads = (kMovingWarps - 1) * kWarpLanes;
    static_assert(kDecodeChoices <= kThreads);
    if (const int index = kThreads - 1 - team.thread(); index < slice.count * topk) {
      const int token = call.topk.divide(index);
      const int first_term = kDecodeRoutes + token * (call.biases + topk);
      list_choice(NodePlaces(team, channel, call), call,
                  {slice.first + token, token, index - token * topk, tables().starts[call.rank], true}, tables().terms,
                  first_term, [&](Job job) { tables().jobs[CombineTables::kFirstSum + token] = job; });
    }
    if (kTimesWaits && team.warp() == kTimingWarp) channel.time_arrivals_by_lanes(0);
  }
};

const void* decode_combine_kernel(KernelVariant variant) {
  return pick_decode_kernel<CombineCall, DecodeCombine>(variant);
}

// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)

}  // namespace expertway::cuda
