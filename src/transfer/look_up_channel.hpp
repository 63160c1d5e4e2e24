// A channel that looks up rows of a sharded table.
//
// It reads its node's shards directly. The network cannot read, so for another node it sends its indices to its relay
// there, which answers with that node's entries, in their order. Meanwhile it answers its own guests.
#pragma once

#include <cstring>

#include "transfer/carrier.hpp"

namespace expertway {

template <class Team>
class LookUpChannel : Carrier<Team> {
  using Base = Carrier<Team>;
  using Base::call;
  using Base::channel;
  using Base::pipes;
  using Base::team;

 public:
  using Base::Base;

  EXPERTWAY_SHARED void run() {
    const Range slice = call.geometry.slice(table().count, team.channel());
    bool more = true;
    // The first round is sent even if it is empty, since it tells a relay how many will follow.
    EXPERTWAY_NO_UNROLL
    for (int done = 0; more; done += table().round) {
      const Range own = slice.part(done, table().round);
      const int sites = done == 0 || own.count > 0 ? pipes.links(kOutward) : 0;
      more = done + table().round < slice.count;
      if (!find_on_node(own) || !ask(sites, own, slice.count) || !answer_guests(done, more) || !collect(sites, own)) {
        return;
      }
      write_rows(own);
      write_scales(own);
      EXPERTWAY_NO_UNROLL
      for (int site = 0; site < sites; ++site) pipes.release(pipes.linked(kOutward, site));
      if (!channel.sync()) return;
    }
  }

 private:
  template <int kBytes>
  struct alignas(kBytes) Unit {
    uint32_t words[kBytes / 4];  // NOLINT(*-avoid-c-arrays): std::array's members are host functions.
  };

  [[nodiscard]] EXPERTWAY_SHARED const LookUp& table() const { return call.look_up; }
  [[nodiscard]] EXPERTWAY_SHARED const std::byte** found() const { return team.scratch(table().found); }

  /// Or -1 if the index is out of range.
  [[nodiscard]] EXPERTWAY_SHARED int owner(int64_t index) const {
    return index >= 0 && index < table().entries * call.ranks.value ? static_cast<int>(index / table().entries) : -1;
  }

  /// Null unless it is on this node.
  [[nodiscard]] EXPERTWAY_SHARED const std::byte* entry(int64_t index) const {
    const int rank = owner(index);
    if (rank < 0 || pipes.remote(rank)) return nullptr;
    return table().shards + pipes.seat(rank) * table().stride + (index - rank * table().entries) * table().entry_bytes;
  }

  EXPERTWAY_SHARED bool find_on_node(Range own) {
    each(team, own.count, [&](int nth) {
      const int place = own.first + nth;
      const int64_t index = table().indices[place];
      found()[nth] = entry(index);
      if (found()[nth] != nullptr || owner(index) >= 0) return;
      channel.fail(Problem::kBadIndex, place % table().columns, place / table().columns, index,
                   table().entries * call.ranks.value);
    });
    return channel.sync();
  }

  EXPERTWAY_SHARED bool ask(int sites, Range own, int total) {
    EXPERTWAY_NO_UNROLL
    for (int site = 0; site < sites; ++site) {
      const int relay = pipes.linked(kOutward, site);
      auto* indices = reinterpret_cast<int64_t*>(pipes.reserve(relay));
      if (indices == nullptr) return false;
      each(team, own.count, [&](int nth) { indices[nth] = table().indices[own.first + nth]; });
      if (!pipes.send(relay, own.count * static_cast<int64_t>(sizeof(int64_t)), total)) return false;
    }
    return true;
  }

  EXPERTWAY_SHARED bool answer_guests(int done, bool& more) {
    int32_t* totals = team.scratch(table().totals);
    EXPERTWAY_NO_UNROLL
    for (int link = 0; link < pipes.links(kHomeward); ++link) {
      if (done > 0 && done >= totals[link]) continue;
      const int guest = pipes.linked(kHomeward, link);
      const std::byte* request = pipes.await(guest);
      if (request == nullptr) return false;
      const auto total = static_cast<int>(smaller<int64_t>(larger<int64_t>(pipes.count_of(request), 0), kMaxTokens));
      if (done == 0 && team.thread() == 0) totals[link] = total;
      more = more || done + table().round < total;
      const int count = Range{0, total}.part(done, table().round).count;
      if (!answer(guest, reinterpret_cast<const int64_t*>(request), count)) return false;
    }
    return true;
  }

  EXPERTWAY_SHARED bool answer(int guest, const int64_t* indices, int count) {
    const std::byte** served = team.scratch(table().served);
    int32_t& entries = team.scratch(table().totals)[call.ranks.value];
    if (team.warp() == 0) {
      const std::byte* mine = nullptr;
      const int all = exclusive_sums(
          team, count, [&](int nth) { return (mine = entry(indices[nth])) != nullptr ? 1 : 0; },
          [&](int /*nth*/, int position) {
            if (mine != nullptr) served[position] = mine;
          });
      if (team.lane() == 0) entries = all;
    }
    std::byte* reply = pipes.release(guest) ? pipes.reserve(guest) : nullptr;
    if (reply == nullptr) return false;
    gather<Unit<16>>(reply, served, entries, table().entry_bytes);
    return pipes.send(guest, int64_t{entries} * table().entry_bytes);
  }

  EXPERTWAY_SHARED bool collect([[maybe_unused]] int sites, [[maybe_unused]] Range own) {
    if constexpr (Team::kCrosses) {
      EXPERTWAY_NO_UNROLL
      for (int site = 0; site < sites; ++site) {
        const std::byte* reply = pipes.await(pipes.linked(kOutward, site));
        if (reply == nullptr) return false;
        if (team.warp() != 0) continue;
        bool there = false;
        const auto is_there = [&](int nth) {
          const Topology::Peer& peer = team.topology().peers[larger(owner(table().indices[own.first + nth]), 0)];
          there = peer.remote && peer.site == site;
          return there ? 1 : 0;
        };
        exclusive_sums(team, own.count, is_there, [&](int nth, int64_t position) {
          if (there) found()[nth] = reply + position * table().entry_bytes;
        });
      }
      return channel.sync();
    }
    return true;
  }

  EXPERTWAY_SHARED void write_rows(Range own) {
    const int bytes = table().row_bytes;
    std::byte* to = table().out + int64_t{own.first} * bytes;
    if (table().unit_bytes == 16) return gather<Unit<16>>(to, found(), own.count, bytes);
    if (table().unit_bytes == 4) return gather<Unit<4>>(to, found(), own.count, bytes);
    gather<std::byte>(to, found(), own.count, bytes);
  }

  EXPERTWAY_SHARED void write_scales(Range own) {
    const int words = table().scale_words;
    each(team, own.count * words, [&](int index) {
      const int nth = index / words;
      const int word = index - nth * words;
      const int row = (own.first + nth) / table().columns;
      const int64_t column = int64_t{own.first + nth - row * table().columns} * words + word;
      table().out_scales[row * table().scale_strides[0] + column * table().scale_strides[1]] =
          reinterpret_cast<const uint32_t*>(found()[nth] + table().scales_offset())[word];
    });
  }

  /// Rows are short and far apart, so speed is how many are on their way: a warp for each would leave lanes idle.
  template <class Piece>
  EXPERTWAY_SHARED void gather(std::byte* to, const std::byte* const* rows, int count, int bytes) const {
    if constexpr (Team::kLanes == 1) {
      constexpr int kAhead = 8;
      constexpr int kPrefetched = 512;
      for (int nth = 0; nth < count; ++nth) {
        const std::byte* later = rows[smaller(nth + kAhead, count - 1)];
        for (int offset = 0; offset < smaller(bytes, kPrefetched); offset += 64) __builtin_prefetch(later + offset);
        std::memcpy(to + int64_t{nth} * bytes, rows[nth], bytes);
      }
    } else {
      constexpr int kInFlight = 4;
      const int per_row = bytes / static_cast<int>(sizeof(Piece));
      const int last = count * per_row - 1;
      EXPERTWAY_NO_UNROLL
      for (int first = team.thread(); first <= last; first += kInFlight * team.threads()) {
        Piece pieces[kInFlight];  // NOLINT(*-avoid-c-arrays, *-member-init): the loop below fills it.
        EXPERTWAY_UNROLL(4)
        for (int nth = 0; nth < kInFlight; ++nth) {
          const int index = smaller(first + nth * team.threads(), last);
          pieces[nth] = reinterpret_cast<const Piece*>(rows[index / per_row])[index % per_row];
        }
        EXPERTWAY_UNROLL(4)
        for (int nth = 0; nth < kInFlight; ++nth) {
          const int index = first + nth * team.threads();
          if (index <= last) reinterpret_cast<Piece*>(to)[index] = pieces[nth];
        }
      }
      team.sync_lanes();
    }
  }
};

}  // namespace expertway
