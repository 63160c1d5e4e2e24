// The channels of the ranks of two nodes: cross/dispatch.hpp, cross/combine.hpp and cross/site_sums.hpp.
#include "calls.pml"
#include "network.pml"
#include "gateway.pml"

#define POST_MAIL(round) WHEN(INCLUDES(rank, round), MAIL(rank, round) = STAMP(call, round, rank))

// What a rank needs of each `peer` for a round: a neighbour's mail, or the parcel in the relay's inbox.
inline read_from_home() {
  if
  :: NEAR(peer, rank) -> CHECK(mail_is_fresh, MAIL(peer, round) == STAMP(call, round, peer))
  :: else -> READ_PARCEL(peer, RELAY(peer, rank), OUTWARD)
  fi
}

// Dispatch

inline send_tokens() {
  if
  :: INCLUDES(rank, round) ->
    STEP { EACH(peer, RANKS) { SLOT(rank, round, peer) = STAMP(call, round, rank) }; skip };
    STEP { await_room(OUTWARD); send_parcels(OUTWARD) }
  :: else
  fi
}

inline receive_tokens() {
  STEP {
    await_parcels(OUTWARD);
#ifdef CREDIT_BEFORE_MEETING
    release(OUTWARD);
#endif
    ARRIVE(round + 1)
  };
  STEP {
    ALL(HAS_REACHED, round + 1) ->
#ifndef CREDIT_BEFORE_MEETING
    WHEN(round > 0, round--; release(OUTWARD); round++)
#endif
  };
  STEP {
    EACH(peer, RANKS) {
      if
      :: INCLUDES(peer, round) ->
        read_from_home();
        CHECK(slot_is_fresh, !NEAR(peer, rank) || SLOT(peer, round, rank) == STAMP(call, round, peer))
      :: else
      fi
    };
    skip
  }
}

#define own_whole WHOLE(ROUNDS(rank))
#define early (own_whole -> (sends -> ROUNDS(rank) : 0) : (receives -> LEAD : 0))

inline dispatch() {
  WHEN(sends, POST_MAIL(0); POST_MAIL(1));
  EACH(step, early) { round = step; send_tokens() };
  if
  :: receives ->
    check_everyone();
    EACH(step, SHARE_ROUNDS) {
      WHEN(!own_whole, round = step + LEAD; send_tokens());
      WHEN(step >= 2, STEP { POST_MAIL(step) });
      round = step;
      receive_tokens()
    };
#ifndef NO_LAST_MEETING
    WHEN(step > 0 && HAS_RELAYS, STEP { ARRIVE(step + 1) }; STEP { ALL(HAS_REACHED, step + 1) })
#endif
  :: else
  fi
}

// Combine

#ifdef ONE_STAND_IN_ROUND
#undef STAND_IN_ROUNDS
#define STAND_IN_ROUNDS 1
#endif
byte stand_ins[LINKS * LANES * CHANNELS * STAND_IN_ROUNDS * RANKS];
#define STAND_IN(home, round, expert) stand_ins[ \
  (((links[PAIR(home, RELAY(home, expert))] * LANES + lane) * CHANNELS + channel) * STAND_IN_ROUNDS + \
   (round) % STAND_IN_ROUNDS) * RANKS + (expert)]
hidden byte stand_in_is_fresh;

#define WEIGHTS_MEETING 1
#define PUSHES_MEETING(round) (2 + (round))
#define mails (KIND == WEIGHTED_COMBINE)
#define pushes (WHOLE(MOST) -> sends : receives)
#ifdef COLLECT_WHILE_PUSHING
#define lag LEAD
#else
#define lag (WHOLE(MOST) -> SHARE_ROUNDS : LEAD)
#endif
#ifdef NO_MEETING_FOR_CREDIT
#define meets (mails || HAS_RELAYS)
#else
#define meets (mails || HAS_RELAYS || !WHOLE(MOST))
#endif

inline send_weights() {
  WHEN(INCLUDES(rank, round), STEP { await_room(OUTWARD); send_parcels(OUTWARD) })
}

// `offer_weights` if they come late, and then `arrive` at the meeting before the round's pushes.
inline offer_weights() {
  WHEN(mails, STEP { POST_MAIL(round) });
#ifndef NO_WEIGHTS_WAIT
  WHEN(mails, STEP { await_parcels(OUTWARD) });
#endif
  STEP { ARRIVE(PUSHES_MEETING(round - 1)) }
}

// SiteSums::run
inline sum_site() {
  STEP {
    await_room(HOMEWARD);
    EACH(peer, RANKS) {
      EACH(other, RANKS) {
        if
        :: SAME_SITE(other, rank) && INCLUDES(peer, round) && GUEST(peer, rank) ->
          CHECK(stand_in_is_fresh, STAND_IN(peer, round, other) == STAMP(call, round, other))
        :: SAME_SITE(other, rank) && INCLUDES(peer, round) && peer == rank ->
          CHECK(slot_is_fresh, SLOT(rank, round, other) == STAMP(call, round, other))
        :: else
        fi
      }
    };
    send_parcels(HOMEWARD)
  }
}

inline push() {
  WHEN(mails, round = step + lag; send_weights());
  round = step;
  STEP {
    EACH(peer, RANKS) {
      if
      :: INCLUDES(peer, round) ->
        WHEN(mails, read_from_home());
        if
        :: NEAR(peer, rank) -> SLOT(peer, round, rank) = STAMP(call, round, rank)
        :: else -> STAND_IN(peer, round, rank) = STAMP(call, round, rank)
        fi
      :: else
      fi
    };
    skip
  };
  round = step + 1;
  offer_weights();
  round = step;
  WHEN(meets, STEP { ALL(NEIGHBOUR_AGREES, _) && ALL(HAS_REACHED, PUSHES_MEETING(round)) });
  WHEN(mails, STEP { release(OUTWARD) });
  sum_site()
}

inline collect() {
  check_everyone();
  if
  :: INCLUDES(rank, round) ->
    STEP { ALL(HAS_REACHED, PUSHES_MEETING(round)) };
    STEP {
      await_parcels(HOMEWARD);
      EACH(peer, RANKS) {
        CHECK(slot_is_fresh, !NEAR(peer, rank) || SLOT(rank, round, peer) == STAMP(call, round, peer));
        WHEN(GUEST(rank, peer), READ_PARCEL(peer, rank, HOMEWARD))
      };
      release(HOMEWARD)
    }
  :: else
  fi
}

inline combine() {
  if
  :: pushes && mails ->
    EACH(step, lag) { round = step; send_weights() };
    check_everyone();
    round = 0;
    offer_weights();
    STEP { ALL(HAS_REACHED, WEIGHTS_MEETING) }
  :: else
  fi;
  EACH(step, SHARE_ROUNDS + lag) {
    WHEN(pushes && step < SHARE_ROUNDS, push());
    WHEN(receives && step >= lag, round = step - lag; collect())
  };
  WHEN(receives, check_everyone())
}

proctype Channel(byte rank, channel) {
  bit signalled = true;
  bit everyone_agrees;
  byte step, round;
  atomic {
    do
    :: LAUNCHED ->
      open();
      if
      :: KIND == DISPATCH -> dispatch()
      :: KIND != DISPATCH && (SHARE_ROUNDS > 0 || channel == 0) -> combine()
      :: else
      fi;
      everyone_agrees = false;
      step = 0;
      round = 0;
      STEP { WHEN(receives && host.running == 1 << channel, check_counters()) };
      end_launch()
    :: CLOSED -> break
    od
  }
}

init { atomic { connect(); start() } }
