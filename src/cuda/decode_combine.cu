// A combine in one round: push, flag, list the home's sums during the flag's fence, collect.
#include "core/combine_terms.hpp"
#include "cuda/decode.cuh"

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
};

template <class AnyTeam>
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
    // The stages run one copy of the code, which the first leaves in the instruction cache. This rank's own rows need
    // no flag, so they wait until the others' is under way.
#pragma unroll 1
    for (int stage = call.runs(kSend) ? kToPeers : kToSelf;; ++stage) {
      if (stage == kToSelf && call.runs(kReceive)) flags ? await_rows() : list_sums();
      __syncwarp();
      if (listed && !flags) {
        const Job* jobs =
            tables().jobs +
            (stage == kToPeers ? 0 : (stage == kToSelf ? CombineTables::kFirstOwnJob : CombineTables::kFirstSum));
        Dealer dealer(team.warp(), kMovingWarps);
        sum_jobs(team, channel, call, tables().share, jobs, tables().job_counts[stage], tables().terms, stage != kSums,
                 dealer);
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

  [[nodiscard]] __device__ __forceinline__ Range own_slice() const {
    return call.geometry.slice(call.tokens, tables().share.slice);
  }

  __device__ __forceinline__ void greet() {
    channel.greet_by_lanes(tables().batch);
    if (call.mails_weights()) channel.time_arrivals_by_lanes(0);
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
    const bool prefetches = call.aligned && share.items.value > 4;  // Shorter pieces are in L2 as soon without.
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
        if (ends_push(call, route, index - token * topk)) {
          const bool own = source == call.rank;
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
    if (team.warp() == kTimingWarp) channel.time_arrivals_by_lanes(0);
  }
};

const void* decode_combine_kernel(KernelVariant variant) {
  return pick_kernel(variant, []<class Element, bool kAligned>(Variant<Element, kAligned>) {
    return run_decode<CombineCall, DecodeCombine, Element, kAligned>;
  });
}

// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)

}  // namespace expertway::cuda
