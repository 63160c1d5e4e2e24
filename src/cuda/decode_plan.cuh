// The plan of a decode dispatch. A small batch's ids are few, so every home sends all of them to every rank, and each
// block counts them for itself. That takes one hop, with nothing to compute before it.
#pragma once

#include "core/plan_experts.hpp"
#include "cuda/decode.cuh"

namespace expertway::cuda {

// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result): indices are within the tables, and
// 64-bit arithmetic is slow on the GPU.

/// Ids travel four to a tagged word, and each token starts a new word.
struct IdWord {
  static constexpr int kIds = 4;
  static constexpr int kBits = Tag::kPayloadBits / kIds;
  static constexpr uint32_t kNone = (1U << kBits) - 1;
  static_assert(kIds == kDecodeIdsPerWord && kDecodeExperts <= kNone);

  __device__ static int id(uint64_t word, int index) { return static_cast<int>(word >> (index * kBits) & kNone); }
};

struct DecodeJobs {
  int count;
  Job jobs[kDecodeRoutes];

  __device__ __forceinline__ void add(Job job) { jobs[atomicAdd(&count, 1)] = job; }
};

struct DispatchTables {
  // By [source, whether before this block's slice or not, local expert]. Then the first of each two becomes the number
  // of the expert's rows before the slice.
  int32_t tally[2 * (kDecodeExperts + kDecodeWarps)];
  uint32_t arrived[kDecodeTokens / 32];  // Compact: a bit for each [source, token] that comes here.
  int32_t warp_rows[kWarpLanes];         // The aligned rows of each 32 experts.
  DecodeJobs arrivals;
  uint64_t slice_ids[kDecodeRoutes];  // [source, token of the slice, word]
  Target targets[kDecodeRoutes];
  Share share;
  int32_t sizes[kWarpLanes];  // Each rank's tokens.
};

template <class AnyTeam>
struct DecodePlan {
  AnyTeam& team;
  Channel<AnyTeam>& channel;
  const DispatchCall& call;

  __device__ __forceinline__ static DispatchTables& tables() { return decode_tables<DispatchTables>(); }

  __device__ __forceinline__ static void reset() {
    static_assert(offsetof(DispatchTables, arrivals) % sizeof(uint4) == 0);
    constexpr int kVectors = offsetof(DispatchTables, arrivals) / sizeof(uint4) + 1;
    static_assert(kVectors <= kDecodeThreads && offsetof(DecodeJobs, jobs) == sizeof(uint4));
    if (threadIdx.x < kVectors) reinterpret_cast<uint4*>(&tables())[threadIdx.x] = {};
  }

  /// A warp takes as many whole tokens as it has lanes for.
  struct Lane {
    int token;
    int column;
    uint32_t same_token;  // A mask of lanes.
    uint32_t below;
  };

  [[nodiscard]] __device__ __forceinline__ Lane my_lane() const {
    const int token = call.topk.divide(team.lane());
    const int first = token * call.topk.value;
    return {token, team.lane() - first, kAllLanes >> (32 - call.topk.value) << first, (1U << team.lane()) - 1};
  }

  /// By one warp: the home sends its slice's ids.
  __device__ __forceinline__ void send_ids(Range slice) const {
    const int topk = call.topk.value;
    each_lane(team, slice.count * call.id_words.value, [&](int index) {
      const int offset = call.id_words.divide(index);
      const int first = (index - offset * call.id_words.value) * IdWord::kIds;
      const int token = slice.first + offset;
      uint64_t word = 0;
      int bad_column = -1;
#pragma unroll
      for (int i = 0; i < IdWord::kIds; ++i) {
        const int64_t id = first + i < topk ? call.ids[token * topk + first + i] : -1;
        if (!call.ids.allows(id)) bad_column = first + i;
        word |= static_cast<uint64_t>(id & IdWord::kNone) << (i * IdWord::kBits);
      }
      if (bad_column < 0) [[likely]]
        return channel.post_to_all(ids_of(call.rank, slice.first) + index, word);
      channel.fail(Problem::kBadId, bad_column, token, call.ids[token * topk + bad_column], call.ids.placement.experts);
    });
  }

  /// By one warp: the home records its slice's choices, once `send_ids` has found them good.
  __device__ __forceinline__ void record_choices(Range slice) const {
    const int per_warp = call.topk.divide(32);
    const Lane lane = my_lane();
#pragma unroll 1
    for (int first = 0; first < slice.count; first += per_warp) {
      const bool exists = lane.token < smaller(per_warp, slice.count - first);
      const int index = (slice.first + first) * call.topk.value + team.lane();
      const Choice choice = choose(lane, exists ? static_cast<int>(call.ids[index]) : -1);
      if (exists) call.routing.choices[index] = choice;
      meter_choice(call, team.channel(), choice);
    }
  }

  /// By one warp.
  __device__ __forceinline__ void receive_sizes() const {
    int tokens = 0;
    if (team.lane() < call.ranks.value) {
      const auto theirs =
          static_cast<uint32_t>(channel.take(team.lane() * kFieldCount + kTokens, team.lane(), Phase::kHeader));
      // A rank that disagrees may send more, and the headers are compared only later.
      tokens = smaller(theirs, call.fields[kTokenLimit]);
    }
    __syncwarp();
    tables().sizes[team.lane()] = tokens;
    const Share share = share_of(call, team.channel(), team.most(tokens));
    if (team.lane() == 0) tables().share = share;
  }

  /// Counts every rank's ids, with a few warps to each source.
  __device__ __forceinline__ void tally(const Share& share) const {
    const int turn = call.ranks.divide(team.warp());
    const int source = team.warp() - turn * call.ranks.value;
    const int turns = call.ranks.divide(kPlanningWarps);
    const int tokens = tables().sizes[source];
    const Range slice = call.geometry.slice(tokens, share.slice);
    const int words = call.id_words.value;
    const int count = turn < turns ? tokens * words : 0;
#pragma unroll 1
    for (int index = turn * 32 + team.lane(); index < count; index += 32 * turns) {
      const uint64_t word = channel.take(ids_of(source, 0) + index, source, Phase::kRoutes);
      const int in_slice = index - slice.first * words;
      if (static_cast<uint32_t>(in_slice) < static_cast<uint32_t>(slice.count * words)) {
        tables().slice_ids[source * share.length * words + in_slice] = word;
      }
      int32_t* counters = &tables().tally[(2 * source + (in_slice < 0 ? 0 : 1)) * call.local_experts];
      bool arrives = false;
#pragma unroll
      for (int i = 0; i < IdWord::kIds; ++i) {
        const int expert = local_expert(word, i);
        if (expert >= 0) atomicAdd(counters + expert, 1);
        arrives |= expert >= 0;
      }
      if (call.compact() && arrives) {
        const int bit = token_number(source, call.id_words.divide(index));
        atomicOr(&tables().arrived[bit / 32], 1U << (bit % 32));
      }
    }
    __syncwarp();
  }

  struct Column {
    int count;
    int offset;  // Within its warp's experts.
  };

  /// Thread e sums expert e's tallies over the sources.
  __device__ __forceinline__ Column sum_sources(bool summarises) const {
    const int expert = team.thread();
    const int experts = call.local_experts;
    if (team.warp() * 32 > experts) return {};
    int count = 0;
    if (expert < experts) {
#pragma unroll 2
      for (int source = 0; source < call.ranks.value; ++source) {
        int32_t* cells = &tables().tally[2 * source * experts + expert];
        const int before = cells[0];
        const int all = before + cells[experts];
        cells[0] = count + before;
        count += all;
        if (summarises) call.routing.source_counts[source * experts + expert] = all;
      }
    }
    if (call.layout == Layout::kSlabs) {
      if (count > call.rows) channel.fail(Problem::kTooManyRows, 0, call.first_expert + expert, count, call.rows);
      return {count, expert * call.rows};
    }
    const int rows = call.alignment == 1 ? count : round_up<uint32_t>(count, call.alignment);
    const int through_mine = team.running_sum(rows);
    if (team.lane() == 31) tables().warp_rows[team.warp()] = through_mine;
    // The second cell of source 0 is free by now.
    if (expert < experts) tables().tally[experts + expert] = through_mine - rows;
    return {count, through_mine - rows};
  }

  /// By one warp: gives a source's choices their rows, and lists a job for each token that has one.
  __device__ __forceinline__ void list_jobs(int source, const Share& share, bool summarises) const {
    const int topk = call.topk.value;
    const int tokens = tables().sizes[source];
    const int start = __reduce_add_sync(kAllLanes, team.lane() < source ? tables().sizes[team.lane()] : 0);
    const Range slice = call.geometry.slice(tokens, share.slice);
    int warp_offset = 0;  // Lane w: the first row of expert 32 w.
    int next_token_row = 0;
    int needed = 0;
    if (call.layout == Layout::kGrouped) {
      const int rows = tables().warp_rows[team.lane()];
      warp_offset = team.running_sum(rows) - rows;
      needed = team.last(warp_offset + rows);
    } else if (call.compact()) {
      next_token_row = arrived_before(token_number(source, smaller(slice.first, tokens)));
      needed = arrived_before(token_number(call.ranks.value, 0));
    }
    if (needed > call.rows) channel.fail(Problem::kTooManyRows, 0, -1, needed, call.rows);
    if (summarises) summarise_source(source, tokens, start);

    const Lane lane = my_lane();
    const int per_warp = call.topk.divide(32);
#pragma unroll 1
    for (int first = 0; first < slice.count; first += per_warp) {
      const bool exists = lane.token < smaller(per_warp, slice.count - first);
      const int pair = source * share.length + first + lane.token;
      const int token_index = pair * topk;
      const int word = pair * call.id_words.value + lane.column / IdWord::kIds;
      const int expert = exists ? local_expert(tables().slice_ids[word], lane.column % IdWord::kIds) : -1;
      const uint32_t token_lanes = team.ballot(expert >= 0) & lane.same_token;
      const int count = __popc(token_lanes);
      const int nth = __popc(token_lanes & lane.below);
      int row = 0;
      if (call.compact()) {
        const uint32_t arrivals = team.ballot(lane.column == 0 && count > 0);
        row = next_token_row + __popc(arrivals & lane.below & ~lane.same_token);
        next_token_row += __popc(arrivals);
      } else {
        row = next_row(source, expert, lane.below, warp_offset);
      }
      const Route route = expert < 0 ? Route{}
                                     : Route{row, static_cast<uint16_t>(expert), static_cast<uint8_t>(lane.column),
                                             static_cast<uint8_t>(count)};
      const int place = expert >= 0 ? nth : count + lane.column - nth;
      if (exists && share.has_tail)
        call.routing.routes[(start + slice.first + first + lane.token) * topk + place] = route;
      if (expert < 0) continue;
      tables().targets[token_index + nth] = {call.out + call.out_strides.offset(row, expert), route};
      if (nth > 0) continue;
      tables().arrivals.add({channel.slots(source) + call.geometry.slots_offset(share.slice, first + lane.token, true),
                             token_index, static_cast<int16_t>(call.compact() ? 1 : count),
                             static_cast<int16_t>(source)});
    }
  }

  __device__ __forceinline__ void summarise_expert(Column column) const {
    const int expert = team.thread();
    if (team.warp() * 32 > call.local_experts) return;
    const int earlier = team.lane() < team.warp() ? tables().warp_rows[team.lane()] : 0;
    const int offset = column.offset + __reduce_add_sync(kAllLanes, earlier);
    if (expert <= call.local_experts) call.routing.offsets[expert] = offset;
    if (expert >= call.local_experts) return;
    call.routing.counts[expert] = column.count;
    call.routing.ends[expert] = offset + column.count;
    if (call.expert_load != nullptr) atomicAdd(call.expert_load + expert, column.count);
    meter_expert(call, expert, column.count);
  }

  /// By a whole warp, if compact.
  [[nodiscard]] __device__ __forceinline__ int arrived_before(int bit) const {
    int count = 0;
#pragma unroll 1
    for (int first = 32 * team.lane(); first < bit; first += 32 * 32) {
      count += __popc(tables().arrived[first / 32] << larger(first + 32 - bit, 0));
    }
    return __reduce_add_sync(kAllLanes, count);
  }

  [[nodiscard]] __device__ __forceinline__ int token_number(int source, int token) const {
    return source * static_cast<int>(call.fields[kTokenLimit]) + token;
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int ids_of(int source, int token) const {
    return call.geometry.mailboxes + token_number(source, token) * call.id_words.value;
  }

  /// Or -1.
  [[nodiscard]] __device__ __forceinline__ int local_expert(uint64_t word, int index) const {
    const int expert = IdWord::id(word, index) - call.first_expert;
    return static_cast<uint32_t>(expert) < static_cast<uint32_t>(call.local_experts) ? expert : -1;
  }

  /// The same `Order` as `HomePlan::order_choice`. The position is not needed, since no route is posted.
  [[nodiscard]] __device__ __forceinline__ Choice choose(const Lane& lane, int id) const {
    const int owner = id < 0 ? -1 : call.ids.placement.owner(id);
    const uint32_t chosen = team.ballot(id >= 0) & lane.same_token;
    const uint32_t same_owner = __match_any_sync(kAllLanes, owner) & lane.same_token;
    const int last = 31 - __clz(same_owner);
    const uint32_t lasts = team.ballot(last == team.lane()) & chosen;
    uint32_t lower_ranks = 0;
#pragma unroll 1
    for (int rank = 0; rank < call.ranks.value; ++rank) {
      const uint32_t theirs = team.ballot(owner == rank);
      lower_ranks |= rank < owner ? theirs : 0;
    }
    const auto bits = [](uint32_t mask) { return static_cast<uint8_t>(__popc(mask)); };
    return {0, static_cast<int16_t>(id - call.ids.placement.first(owner)), static_cast<int16_t>(owner),
            Order{bits(same_owner & lane.below), static_cast<uint8_t>(last - team.lane() + lane.column),
                  bits(lasts & lower_ranks), bits(lasts & lane.below), bits(chosen & lane.below), bits(lasts),
                  bits(chosen)}};
  }

  /// By a whole warp. Lanes with the same expert take its next rows in order.
  __device__ __forceinline__ int next_row(int source, int expert, uint32_t below, int warp_offset) const {
    const uint32_t same = __match_any_sync(kAllLanes, expert);
    const int safe = larger(expert, 0);
    int32_t& next = tables().tally[2 * source * call.local_experts + safe];
    const int row = next + __popc(same & below);
    const int offset = call.layout == Layout::kSlabs
                           ? safe * call.rows
                           : __shfl_sync(kAllLanes, warp_offset, safe / 32) + tables().tally[call.local_experts + safe];
    __syncwarp();
    if (expert >= 0 && same >> team.lane() == 1) next = row + 1;
    __syncwarp();
    return offset + row;
  }

  __device__ __forceinline__ void summarise_source(int source, int tokens, int start) const {
    const int end = call.compact() ? arrived_before(token_number(source + 1, 0)) : 0;
    if (team.lane() != 0) return;
    call.routing.source_tokens[source] = tokens;
    call.routing.source_ends[source] = end;
    call.routing.source_starts[source + 1] = start + tokens;
    if (source == 0) call.routing.source_starts[0] = 0;
  }
};

// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)

}  // namespace expertway::cuda
