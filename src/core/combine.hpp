// One channel of a combine. It is a push: the experts' ranks write sums into the homes' windows.
#pragma once

#include "core/combine_collect.hpp"
#include "core/combine_push.hpp"
#include "core/rounds.hpp"

namespace expertway {

template <class Team>
EXPERTWAY_SHARED void combine_rounds(Team& team, Channel<Team>& channel, const CombineCall& call, const Share& share,
                                     bool whole, uint32_t batch) {
  const Geometry& geometry = call.geometry;
  // Channel 0 always stays, so that ranks that disagree find out even if they have no tokens.
  if (share.length == 0 && team.channel() != 0) return;
  Dealer dealer(team.warp(), Team::kWarps);
  Push push(team, channel, call, share, whole);
  Collect collect(team, channel, call, share, whole);
  Rounds rounds(team, channel, call, geometry.rounds(share.length), whole);
  const auto send = [&](int round) { return push.send(round, dealer); };
  if (call.runs(kReceive) || call.mails_weights()) channel.watch(team.channel(), false);

  if (call.runs(kSend)) {
    if (call.mails_weights()) {
      EXPERTWAY_NO_UNROLL
      for (int number = 0; number < smaller(2, geometry.segments(share.length)); ++number) push.mail_weights(number);
    }
    channel.post_header(batch);
    // A rank that makes another call would never send the weights that the first round waits for.
    if (call.mails_weights()) channel.check_headers(batch, nullptr);
    if (!rounds.start(send)) return;
    team.mark(3);
  }
  if (!call.runs(kReceive)) return;
  if (!call.mails_weights()) channel.check_headers(batch, nullptr);
  if (!collect.load_segment(0)) return;
  team.mark(7);
  rounds.finish(geometry.rounds(collect.slice().count), !whole, send,
                [&](int round) { return collect.receive(round, dealer); });
}

/// After a failure, so that kernels queued behind this one cannot take the output for a result. All ones is NaN.
template <class Team>
EXPERTWAY_SHARED void spoil_output(Team& team, const CombineCall& call, Range tokens, Range bytes) {
  Dealer(team.warp(), Team::kWarps).deal(tokens.count, [&](int index) {
    team.fill(call.out + (tokens.first + index) * call.out_stride, bytes, 0xFF);
  });
}

template <class Team>
EXPERTWAY_SHARED void run(Team& team, const CombineCall& call) {
  team.mark(0);
  Channel channel(team, call);
  const Segment segment(team, call);
  const auto batch = static_cast<uint32_t>(*call.routing.id);
  segment.recall_sources();
  if (batch == 0) channel.fail(Problem::kFailedBatch, 0, 0, 0, 0);
  const bool opened = channel.open();
  team.mark(1);
  const int most_tokens = batch == 0 ? call.tokens : segment.most_tokens();
  const Share share = Share::of(call.geometry, team.channel(), most_tokens, call.knobs.v[kParts]);
  if (opened) combine_rounds(team, channel, call, share, call.geometry.holds(most_tokens), batch);
  team.mark(9);
  if (channel.close()) return;
  spoil_output(team, call, call.geometry.slice(call.tokens, share.slice), share.bytes(call.row_bytes));
}

}  // namespace expertway
