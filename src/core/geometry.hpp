// How one call divides its lane and its work. Every rank derives the same from the values in the call's header.
#pragma once

#include <cstdint>

#include "core/indexing.hpp"
#include "core/jobs.hpp"
#include "core/window.hpp"

namespace expertway {

/// Rounds that a channel sends before it first receives, so that a flag's latency hides behind work.
inline constexpr int kLead = 2;
/// Of a ring. Deep enough that a credit can ride on the next send's flag.
inline constexpr int kRingRounds = 2 * kLead;
/// Across nodes, the most rounds of a batch that needs no ring. Each takes one of the network's counters.
inline constexpr int kWholeRounds = 8;

struct Geometry {
  Divisor channels{1, 0};
  int chunk_log2 = 0;    // Tokens per round, of each rank.
  int segment_log2 = 0;  // Tokens whose routes a channel holds at a time.
  int depth = 0;         // Rounds in the ring through which a large batch streams.
  int whole_tokens = 0;  // A slice up to this long has a slot per token and needs no ring.
  int slot_bytes = 0;
  int token_bytes = 0;  // All of a token's slots.

  // Word offsets in the lane. The headers are at zero.
  int progress = 0;
  int progress_stride = 0;
  int counts = 0;
  int mailboxes = 0;
  int mailbox_words = 0;

  [[nodiscard]] EXPERTWAY_SHARED int chunk() const { return 1 << chunk_log2; }
  [[nodiscard]] EXPERTWAY_SHARED int segment() const { return 1 << segment_log2; }
  [[nodiscard]] EXPERTWAY_SHARED int rounds(int tokens) const { return (tokens + chunk() - 1) >> chunk_log2; }
  [[nodiscard]] EXPERTWAY_SHARED int segments(int tokens) const { return (tokens + segment() - 1) >> segment_log2; }
  [[nodiscard]] EXPERTWAY_SHARED int first_round(int segment) const { return segment << (segment_log2 - chunk_log2); }
  [[nodiscard]] EXPERTWAY_SHARED int segment_of(int round) const { return round >> (segment_log2 - chunk_log2); }
  [[nodiscard]] EXPERTWAY_SHARED int within_segment(int round) const { return round & (first_round(1) - 1); }

  /// The longest slice of a batch.
  [[nodiscard]] EXPERTWAY_SHARED int slice_length(int batch) const {
    return channels.divide(batch + channels.value - 1);
  }
  [[nodiscard]] EXPERTWAY_SHARED Range slice(int batch, int index) const {
    const int length = slice_length(batch);
    return Range{0, batch}.part(index * length, length);
  }
  [[nodiscard]] EXPERTWAY_SHARED bool holds(int batch) const { return batch <= whole_tokens * channels.value; }

  /// The slots of a slice's token `index`. A ring touches little memory, so that it stays in cache.
  [[nodiscard]] EXPERTWAY_SHARED int64_t slots_offset(int channel, int index, bool whole) const {
    const int position = whole ? index : index & ((depth << chunk_log2) - 1);
    return int64_t{position * channels.value + channel} * token_bytes;
  }
};

struct Demand {
  int ranks;
  int budget;  // Channels, at most.
  int topk;
  int count_words;
  int64_t slot_bytes;
  int slots_per_token;
  int round_bytes;             // The slot bytes per round that suit the device.
  int64_t network_tokens = 0;  // That the network's buffers hold for each link. Zero within a node.
  int segment_routes = 2048;   // What an SM's shared memory holds.

  [[nodiscard]] int padded_slot_bytes() const {
    return static_cast<int>(round_up<int64_t>(larger<int64_t>(slot_bytes, 1), kLineBytes));
  }
};

/// A piece is at most `most_piece_bytes`.
Cut plan_cut(int row_bytes, int parts_log2, int most_piece_bytes, bool has_tail);

/// Throws if the window cannot hold even one channel.
Geometry plan_geometry(const WindowLayout& window, const Demand& demand);

}  // namespace expertway
