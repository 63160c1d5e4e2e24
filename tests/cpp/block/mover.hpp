// A simulated warp's work on a piece of a row. Each lane moves a part, and checks what cuda/mover.cuh assumes.
#pragma once

#include <cstring>

#include "core/calls.hpp"
#include "core/formats.hpp"
#include "core/team.hpp"
#include "cpu/pieces.hpp"
#include "cuda/kernels.hpp"
#include "scheduler.hpp"

namespace expertway::test::block {

inline constexpr uint8_t kGarbage = 0xA5;

template <int kLanes>
class Mover {
 public:
  static constexpr PieceSizes kPieces = cuda::kStreamingPieces;
  static constexpr bool kTailWithRow = kPieces.tail_with_row;
  static constexpr bool kExtras = true;

  Mover(int lane, bool aligned) : lane_(lane), aligned_(aligned) {}

  [[nodiscard]] int lane() const { return lane_; }

  template <class Target, class Meanwhile>
  void copy(Copy /*kind*/, const std::byte* from, Range bytes, int targets, Target target, Meanwhile meanwhile) const {
    const Range mine = begin(bytes, kPieces.copy_bytes, kVectorBytes);
    meanwhile();
    if (mine.count == 0) return;
    for (int nth = 0; nth < targets; ++nth) std::memcpy(vectors(target(nth), mine), vectors(from, mine), mine.count);
  }

  void cast(const DispatchCall& call, std::byte* slot, std::byte* scales, const std::byte* row, Range bytes) const {
    const Range mine = begin(bytes, kPieces.cast_elements / values_per_byte(call.quantize), Fp8::kGroup);
    share_among_lanes(0);  // The GPU's lanes find the largest magnitudes together.
    if (mine.count == 0) return;
    vectors(slot, mine);
    cpu::cast_piece(call, slot, scales, row, mine);
  }

  void sum(const CombineCall& call, Copy kind, std::byte* to, Range bytes, const Term* terms, int count) const {
    const Range mine =
        begin(bytes, kPieces.sum_bytes, call.fp8_slots ? Fp8::kGroup * size_of(call.dtype) : kVectorBytes);
    if (call.fp8_slots) check_fp8_sum(call, kind, bytes, std::span(terms, count));
    if (has_part(to, mine, std::span(terms, count))) cpu::PieceSum().run(call, kind, to, mine, std::span(terms, count));
  }

  void sum_plain(DType dtype, Copy kind, std::byte* to, Range bytes, const Term* terms, int count) const {
    const Range mine = begin(bytes, kPieces.sum_bytes, kVectorBytes);
    const std::span all(terms, count);
    if (has_part(to, mine, all)) cpu::PieceSum().run_plain(dtype, kind, to, mine, all);
  }

  static void finish_stores() {}

  void fill(std::byte* to, Range bytes, uint8_t value) const {
    const Range mine = begin(bytes, kMaxRowBytes, kVectorBytes);
    if (mine.count > 0) std::memset(vectors(to, mine), value, mine.count);
  }

  /// The GPU drops whole lines from its cache, which leaves anything in them.
  void forget(const Term* terms, int count, Range bytes) const {
    sync_lanes();
    const Range mine = begin(bytes, kPieces.sum_bytes, kLineBytes);
    for (int nth = 0; nth < count && mine.count > 0; ++nth) {
      if (terms[nth].in_window == 0) continue;
      auto* lines = const_cast<std::byte*>(terms[nth].row) + mine.first;
      if (reinterpret_cast<uintptr_t>(lines) % kLineBytes != 0) fail("a slot does not begin on a cache line");
      std::memset(lines, kGarbage, round_up(mine.count, kLineBytes));
    }
  }

 private:
  static constexpr int kVectorBytes = 16;

  static void check_fp8_sum(const CombineCall& call, Copy kind, Range bytes, std::span<const Term> terms) {
    share_among_lanes(0);  // The GPU's lanes pass scales to each other.
    if (call.channels_in(bytes).first % Fp8::kGroup != 0) fail("a piece begins inside a group");
    if (kind == Copy::kToSlot && terms.empty()) fail("a push has no terms");
    for (int nth = 0; nth < std::ssize(terms); ++nth) {
      const bool slot = kind == Copy::kToSlot ? terms[0].in_window != 0 : nth >= call.biases;
      if (slot != (terms[nth].in_window != 0)) fail("the GPU would take a slot for a row, or a row for a slot");
    }
  }

  /// Of a sum, whose vectors it checks.
  bool has_part(std::byte* to, Range mine, std::span<const Term> terms) const {
    if (mine.count == 0) return false;
    for (const Term& term : terms) vectors(term.row, mine);
    vectors(to, mine);
    return true;
  }

  /// Returns this lane's part of a piece.
  [[nodiscard]] Range begin(Range piece, int most, int unit) const {
    if (piece.count > most) fail("a piece is longer than a warp can move");
    if (has_strayed()) fail("a lane moves a row after a wait, without having rejoined its warp");
    const int length = round_up(divide_up(piece.count, kLanes), unit);
    const Range mine = piece.part(lane_ * length, length);
    if (mine.count > 0) stumble();
    return mine;
  }

  template <class Byte>
  Byte* vectors(Byte* row, Range part) const {
    if (aligned_ && (reinterpret_cast<uintptr_t>(row + part.first) | part.count) % kVectorBytes != 0) {
      fail("an aligned kernel would move a vector that is misaligned, or that passes the end of its row");
    }
    return row + part.first;
  }

  int lane_;
  bool aligned_;
};

}  // namespace expertway::test::block
