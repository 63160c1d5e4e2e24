// One channel of each rank of a node: core/channel.hpp, rounds.hpp, segment.hpp, dispatch.hpp and combine.hpp.
// A segment has SEGMENT rounds. RING stands for `Geometry::depth`, which a small window lowers to LEAD.
#include "calls.pml"

#define EVERYTHING 15  // Progress::kAll

// A word that a rank posts to all is kept once. Seeing it later is the same as being slower.
typedef Lane {
  byte header;
  byte tag, rounds_sent, rounds_received;  // The progress word.
  byte mail[2 * RANKS];                    // By mailbox and home.
  byte slots[RING * RANKS]                 // By place and the experts' rank.
};
Lane lanes[RANKS * LANES];

#define LANE(owner) lanes[(owner) * LANES + lane]
#define SLOT(home, round, expert) LANE(home).slots[(round) % RING * RANKS + (expert)]
#define MAIL(reader, segment, home) LANE(reader).mail[(segment) % 2 * RANKS + (home)]
#define SEGMENTS(rounds) (((rounds) + SEGMENT - 1) / SEGMENT)

#define HAS_LEFT(peer, _) LEFT_LANE(peer)
#define HAS_GREETED(peer, _) (LANE(peer).header == call + 1)
#define HAS_SENT(peer, goal) (LANE(peer).tag == call + 1 && LANE(peer).rounds_sent >= (goal))
#define HAS_RECEIVED(peer, goal) ((goal) <= 0 || LANE(peer).tag == call + 1 && LANE(peer).rounds_received >= (goal))
#define HAS_MAILED(home, segment) \
  ((segment) >= SEGMENTS(ROUNDS(home)) || MAIL(rank, segment, home) && CALL_OF(MAIL(rank, segment, home)) == call)

#define dispatches (KIND == DISPATCH)
#define to_send (dispatches -> ROUNDS(rank) : MOST)
#define to_receive (dispatches -> MOST : ROUNDS(rank))
#define segment ((dispatches -> received : sent) / SEGMENT)
#define whole WHOLE(to_send)
#define due (receives -> SMALLER(received + LEAD, to_send) : (whole -> to_send : 0))
#ifdef NO_CREDIT_FOR_MAIL
#define credits (!WHOLE(MOST))
#else
#define credits (!WHOLE(MOST) || dispatches && SEGMENTS(MOST) > 2)
#endif
#ifdef CREDIT_ALWAYS_RIDES
#define rides (sent < to_send)
#else
#define rides (sent < to_send && RING >= 2 * LEAD)
#endif

inline announce() {
  LANE(rank).tag = call + 1;
#ifdef NO_LAST_ROUND_MARK
  LANE(rank).rounds_sent = sent;
#else
  LANE(rank).rounds_sent = (sent == to_send -> EVERYTHING : sent);
#endif
  LANE(rank).rounds_received = received;
  signalled = true
}

// Routes in a dispatch, and weights in a combine.
#define POST_MAIL(number) \
  WHEN(number < SEGMENTS(ROUNDS(rank)), \
       signalled = true; EACH(peer, RANKS) { MAIL(peer, number, rank) = STAMP(call, number, rank) }; skip)

inline take_mail() {
  STEP {
    ALL(HAS_MAILED, segment) ->
    EACH(peer, RANKS) {
      CHECK(mail_is_fresh,
            segment >= SEGMENTS(ROUNDS(peer)) || MAIL(rank, segment, peer) == STAMP(call, segment, peer));
#ifndef NO_MAIL_RECYCLING
      WHEN(segment + 2 < SEGMENTS(MOST), MAIL(rank, segment, peer) = 0)
#endif
    };
    skip
  }
}

// Both calls' `next_segment`, at a segment's first round.
inline next_segment() {
  if
  :: segment + 1 < SEGMENTS((dispatches -> ROUNDS(rank) : MOST)) ->
    STEP {
#ifndef NO_MAILBOX_WAIT
      (dispatches -> ALL(HAS_RECEIVED, (segment - 1) * SEGMENT + 1) : ALL(HAS_SENT, (segment - 1) * SEGMENT + 1));
#endif
      POST_MAIL(segment + 1)
    }
  :: else
  fi;
  take_mail()
}

inline send_round() {
#ifndef NO_SLOT_CREDIT
  STEP { whole || ALL(HAS_RECEIVED, sent - RING + 1) };
#endif
  WHEN(KIND == WEIGHTED_COMBINE && sent > 0 && sent % SEGMENT == 0, next_segment());
  STEP {
    EACH(peer, RANKS) {
      if
      :: dispatches -> SLOT(rank, sent, peer) = STAMP(call, sent, rank)
      :: !dispatches && sent < ROUNDS(peer) -> SLOT(peer, sent, rank) = STAMP(call, sent, rank)
      :: else
      fi
    };
    sent++;
    announce()
  }
}

inline receive_round() {
  if
  :: received < to_receive ->
    STEP { ALL(HAS_SENT, received + 1) };
    WHEN(dispatches && received > 0 && received % SEGMENT == 0, next_segment());
    STEP {
      EACH(peer, RANKS) {
        CHECK(slot_is_fresh, dispatches && received >= ROUNDS(peer) ||
                             (dispatches -> SLOT(peer, received, rank) : SLOT(rank, received, peer)) ==
                                 STAMP(call, received, peer))
      };
      skip
    }
  :: else
  fi;
  received++;
  WHEN(credits && received < MOST && !rides, announce())
}

// Rounds::run.
inline run_rounds() {
  do
  :: sent < due -> send_round()
  :: else ->
    WHEN(receives && received == 0, STEP { ALL(HAS_GREETED, _) });
    if
    :: receives && received < MOST -> receive_round()
    :: else -> break
    fi
  od
}

proctype Channel(byte rank, channel) {
  bit signalled = true;
  byte sent, received;
  atomic {
    do
    :: LAUNCHED ->
      STEP {
        !sends || ALL(HAS_LEFT, _) ->
        finished[rank] = host.frees;
        signalled = true;
        WHEN(sends, LANE(rank).header = call + 1);
        WHEN(sends && KIND != COMBINE, POST_MAIL(0); POST_MAIL(1));
        WHEN(sends && dispatches && to_send == 0, announce());
        WHEN(!sends && whole, sent = to_send)
      };
      if
      :: dispatches ->
        do
        :: sends && sent < due -> send_round()
        :: else -> break
        od;
        WHEN(receives, STEP { ALL(HAS_GREETED, _) }; take_mail())
      :: KIND == WEIGHTED_COMBINE ->
        WHEN(sends, STEP { ALL(HAS_GREETED, _) });
        WHEN((whole -> sends : receives), take_mail())
      :: else
      fi;
      WHEN(sends || receives, run_rounds());
      sent = 0;
      received = 0;
      end_launch()
    :: CLOSED -> break
    od
  }
}

init { atomic { start() } }
