#include "core/geometry.hpp"

#include <algorithm>
#include <bit>

#include "core/require.hpp"
#include "expertway/exchange.hpp"

namespace expertway {
namespace {

constexpr int kSegmentTokens = 64;
constexpr int kLineWords = kLineBytes / 8;

/// Zero for zero.
int floor_log2(int64_t value) { return static_cast<int>(std::bit_width(static_cast<uint64_t>(value) >> 1U)); }

int64_t window_bytes_with(int64_t tagged_bytes, int64_t slot_bytes) {
  return round_up<int64_t>(static_cast<int64_t>(sizeof(Control)) + 2 * (tagged_bytes + slot_bytes), 2 << 20);
}

}  // namespace

Cut plan_cut(int row_bytes, int parts_log2, int most_piece_bytes, bool has_tail) {
  constexpr int kUnit = 512;  // What a warp moves with one instruction, and a whole number of scale groups.
  const int part_bytes = round_up(divide_up(row_bytes, 1 << parts_log2), kUnit);
  const int piece_bytes = round_up(divide_up(part_bytes, divide_up(part_bytes, most_piece_bytes)), kUnit);
  const int pieces = divide_up(part_bytes, piece_bytes);
  return {part_bytes, piece_bytes, Divisor::of(pieces + (has_tail ? 1 : 0))};
}

Geometry plan_geometry(const WindowLayout& window, const Demand& demand) {
  Geometry geometry;
  geometry.slot_bytes = demand.padded_slot_bytes();
  geometry.token_bytes = geometry.slot_bytes * demand.slots_per_token;
  geometry.counts = round_up(demand.ranks * kFieldCount, kLineWords);
  geometry.progress = geometry.counts + round_up(demand.count_words, kLineWords);
  geometry.progress_stride = round_up(demand.ranks, kLineWords);

  // A channel needs its progress words, two mailboxes of at least one token, and slots for its lead.
  const int words_per_token = demand.ranks * (demand.topk + 1);
  const int least_words = geometry.progress_stride + 2 * words_per_token;
  const bool crosses = demand.network_tokens > 0;
  const int least_rounds = crosses ? kRingRounds : kLead;
  const int64_t tokens = std::min((window.lane_bytes - window.tagged_bytes()) / geometry.token_bytes,
                                  crosses ? demand.network_tokens : INT64_MAX);
  const auto channels = static_cast<int>(std::min<int64_t>(
      {demand.budget, tokens / least_rounds, (window.tagged_words - geometry.progress) / least_words}));
  if (channels < 1) {
    const int64_t tagged = int64_t{geometry.progress + least_words + kLineWords} * 8;
    raise(ErrorCode::kInvalidArgument,
          "the window is too small for rows of {} bytes with topk {} on {} ranks; set window_bytes to {} or more",
          demand.slot_bytes, demand.topk, demand.ranks,
          window_bytes_with(WindowLayout::tagged_bytes_for(demand.ranks),
                            std::max(int64_t{least_rounds} * geometry.token_bytes, 3 * tagged)));
  }
  geometry.channels = Divisor::of(channels);
  geometry.whole_tokens = static_cast<int>(std::min<int64_t>(tokens, kMaxTokens) / channels);
  geometry.mailboxes = geometry.progress + channels * geometry.progress_stride;

  const int mailbox_tokens = (window.tagged_words - geometry.mailboxes) / (2 * channels * words_per_token);
  const int table_tokens = std::max(1, demand.segment_routes / (demand.ranks * demand.topk));
  geometry.segment_log2 = floor_log2(std::min({kSegmentTokens, mailbox_tokens, table_tokens}));
  geometry.chunk_log2 = floor_log2(
      std::min({demand.round_bytes / geometry.slot_bytes, geometry.segment(), geometry.whole_tokens / kRingRounds}));
  geometry.depth = 1 << floor_log2(std::min(kRingRounds, geometry.whole_tokens >> geometry.chunk_log2));
  if (crosses) {
    // A remote token's routes arrive with its row, so each round is planned by itself.
    geometry.segment_log2 = geometry.chunk_log2;
    geometry.whole_tokens = std::min(geometry.whole_tokens >> geometry.chunk_log2, kWholeRounds) << geometry.chunk_log2;
  }
  geometry.mailbox_words = geometry.segment() * words_per_token;
  return geometry;
}

int64_t window_bytes_for(int ranks, int64_t tokens, int64_t row_bytes, int topk) {
  require(ranks >= 1 && ranks <= kMaxRanks, "ranks is {}; expected 1 to {}", ranks, kMaxRanks);
  require(tokens >= 0 && tokens <= kMaxTokens, "tokens is {}; expected 0 to {}", tokens, kMaxTokens);
  require(row_bytes >= 0 && row_bytes <= kMaxRowBytes, "row_bytes is {}; expected 0 to {}", row_bytes, kMaxRowBytes);
  require(topk >= 1 && topk <= kMaxTopk, "topk is {}; expected 1 to {}", topk, kMaxTopk);
  // Combine with a slot per choice needs the most. Slices are equally long, which wastes under a token per channel.
  const int64_t slot_bytes = round_up<int64_t>(row_bytes, kLineBytes) + round_up(4 * (topk + 1), kLineBytes);
  const int64_t padded_tokens = std::max<int64_t>(kLead, tokens + std::min<int64_t>(tokens, kMaxChannels));
  const int64_t tagged = WindowLayout::tagged_bytes_for(ranks);
  return window_bytes_with(tagged, std::max(padded_tokens * topk * slot_bytes, 3 * tagged));
}

std::pair<int, int> expert_range(int experts, int ranks, int rank) {
  require(experts >= 1 && experts <= kMaxExperts, "experts is {}; expected 1 to {}", experts, kMaxExperts);
  require(rank >= 0 && rank < ranks, "rank is {}; expected 0 to {}", rank, ranks - 1);
  const Placement placement = Placement::of(experts, ranks);
  return {placement.first(rank), placement.first(rank + 1)};
}

}  // namespace expertway
