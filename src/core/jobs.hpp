// What the row movers are told. Planning threads work out every address once, side by side, so that the warps that
// move rows run only a short loop: on the GPU a thousand instructions in a row cost more than three microseconds.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/indexing.hpp"
#include "core/records.hpp"

namespace expertway {

/// An array in a channel's scratch memory, which on the GPU is shared memory.
template <class T>
struct Scratch {
  int offset = 0;
};

/// A row that is copied to several targets, or that receives the sum of several terms.
struct alignas(16) Job {
  std::byte* row;
  int32_t first;  // Of its targets or terms.
  int16_t count;
  int16_t peer;  // Whose window the row is in.
};

struct alignas(16) Target {
  std::byte* row;
  Route route;
};

struct alignas(16) Term {
  const std::byte* row;
  float weight;
  int32_t in_window;  // The row is a slot. Those come after a job's other terms.
};

/// The jobs of each round of a segment, in no particular order.
struct JobList {
  Scratch<Job> jobs;
  Scratch<int32_t> counts;
  int room = 0;  // Per round.
};

/// The most that a warp moves at once.
struct PieceSizes {
  int copy_bytes;
  int cast_elements;
  int sum_bytes;
  bool tail_with_row;  // A copied row's tail goes with its last piece, rather than being an item of its own.
};

/// How a row is cut: into parts for the channels that share it, and those into the pieces that a warp moves.
struct alignas(16) Cut {
  int part_bytes = 0;
  int piece_bytes = 0;
  Divisor items{};  // Of work per job: the pieces, and the slot's tail if it has one.
};

/// What one channel does in a call. With fewer tokens than channels, several channels share a slice and split its
/// rows, because one SM alone would take microseconds over them.
struct alignas(16) Share {
  static constexpr int kMostPartsLog2 = 3;

  Range bytes;
  int piece_bytes;
  Divisor items;
  int slice;
  int length;  // The longest that any rank's slice can be.
  int most_tokens;
  bool has_tail;  // The last part has the fewest bytes, so it also moves what travels beside the row.
  bool whole;     // No rank's batch needs the ring.
};

/// One rank's tokens in a channel's slice.
struct alignas(16) Source {
  int first_record;  // Of the first, among all ranks' tokens.
  int count;
  int whole;
};

}  // namespace expertway
