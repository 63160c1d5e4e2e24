// What every call across nodes uses: cross/gateway.hpp and cross/parcels.hpp.

// A word that a rank posts to its whole node is kept once. Seeing it later is the same as being slower.
typedef Lane {
  byte headers[RANKS];  // By home.
  byte meetings[CHANNELS];
  byte mail[CHANNELS * 2];             // This home's routes or weights.
  byte slots[CHANNELS * RING * RANKS]  // By place and the experts' rank.
};
Lane lanes[RANKS * LANES];

#define LANE(owner) lanes[(owner) * LANES + lane]
#define MAIL(home, round) LANE(home).mail[channel * 2 + (round) % 2]
#define SLOT(home, round, expert) LANE(home).slots[(channel * RING + (round) % RING) * RANKS + (expert)]

// `Flow`. A batch of one round stands for a single token, of which only the first channel has a part.
#define FLOW_CHANNELS(rounds) ((rounds) == 1 -> 1 : CHANNELS)
#define INCLUDES(home, round) ((round) < ROUNDS(home) && channel < FLOW_CHANNELS(ROUNDS(home)))
#define SHARE_ROUNDS (channel < FLOW_CHANNELS(MOST) -> MOST : 0)

#ifdef NO_PARTNER_WAIT
#define PARTNER_LEFT(peer) true
#else
#define PARTNER_LEFT(peer) (counters[AT(peer, rank, FINISHED)] + 2 >= call + 1)
#endif
#define HAS_LEFT(peer, _) (NEAR(peer, rank) -> LEFT_LANE(peer) : !PARTNERS(peer, rank) || PARTNER_LEFT(peer))

// `open`, both `greet`s and `send_manifest`.
inline open() {
  STEP {
    !sends || ALL(HAS_LEFT, _) ->
    if
    :: channel == 0 ->
      EACH(peer, RANKS) {
        if
        :: PARTNERS(peer, rank) && host.frees > finished[rank] ->
#ifndef NO_COUNTER_RESET
          for (other : finished[rank] .. host.frees - 1) {
            EACH(part, PER_LANE) {
              at = AT(peer, rank, other % 2 * PER_LANE + part);
              CHECK(counter_is_awaited, under_way[at] == 0);
              counters[at] = 0
            }
          };
#endif
          // This counter goes with no bytes and is never reset, so it can do harm only by being early.
          counters[AT(rank, peer, FINISHED)] = counters[AT(rank, peer, FINISHED)] + host.frees - finished[rank]
        :: else
        fi;
        WHEN(sends && NEAR(peer, rank), LANE(peer).headers[rank] = call + 1);
        if
        :: sends && GUEST(rank, peer) ->
          outboxes[PART(AT(rank, peer, MANIFEST), 0)] = STAMP(call, 0, rank);
          POST(peer, MANIFEST)
        :: else
        fi
      };
      finished[rank] = host.frees;
      signalled = true
    :: else
    fi
  }
}

#define HAS_HEADER(home, _) (LANE(rank).headers[home] == call + 1)
#define NEIGHBOUR_AGREES(peer, _) (!NEAR(peer, rank) || HAS_HEADER(peer, _))
#define HAS_MANIFEST(home, _) (!GUEST(home, rank) || CAN_REACH(home, MANIFEST, 1))
hidden byte inbox_is_fresh;

// `forward_headers` and `check_headers`, once in a launch. Counts travel with the headers.
inline check_everyone() {
  if
  :: !everyone_agrees ->
    if
    :: channel == 0 ->
      STEP {
        ALL(NEIGHBOUR_AGREES, _) && ALL(HAS_MANIFEST, _) ->
        EACH(peer, RANKS) {
          if
          :: GUEST(peer, rank) ->
            AWAIT(peer, MANIFEST, 1);
            CHECK(inbox_is_fresh, inboxes[PART(AT(peer, rank, MANIFEST), 0)] == STAMP(call, 0, peer));
            EACH(other, RANKS) { WHEN(SAME_SITE(other, rank), LANE(other).headers[peer] = call + 1) };
            signalled = signalled || HAS_RELAYS || CHANNELS > 1
          :: else
          fi
        };
        skip
      }
    :: else
    fi;
    STEP { ALL(HAS_HEADER, _) -> everyone_agrees = true }
  :: else
  fi
}

#define MEETING(peer) LANE(peer).meetings[channel]
#define HAS_REACHED(peer, meeting) (!NEAR(peer, rank) || MEETING(peer) / 16 == call && MEETING(peer) % 16 >= (meeting))

#define ARRIVE(meeting) MEETING(rank) = call * 16 + meeting; signalled = signalled || NODE_RANKS(rank) > 1

#define HOME(direction, from, to) ((direction) == OUTWARD -> (from) : (to))
#define CARRIES(direction, from, to, round) \
  ((direction) == OUTWARD -> GUEST(from, to) && INCLUDES(from, round) : GUEST(to, from) && INCLUDES(to, round))

#ifdef NO_PARCEL_CREDIT
#define CREDITS_NEEDED 0
#else
#define CREDITS_NEEDED (round - RING + 1)
#endif
#define HAS_ROOM(to, direction) \
  (!CARRIES(direction, rank, to, round) || CAN_REACH(to, CREDITS(direction), CREDITS_NEEDED))
#define HAS_COME(from, direction) \
  (!CARRIES(direction, from, rank, round) || CAN_REACH(from, PARCELS(direction, round), round / RING + 1))

// Begins a step.
inline await_parcels(direction) {
  ALL(HAS_COME, direction) ->
  EACH(peer, RANKS) {
    WHEN(CARRIES(direction, peer, rank, round), AWAIT(peer, PARCELS(direction, round), round / RING + 1))
  };
  skip
}

// Begins a step.
inline await_room(direction) {
  ALL(HAS_ROOM, direction) ->
  EACH(peer, RANKS) { WHEN(CARRIES(direction, rank, peer, round), AWAIT(peer, CREDITS(direction), CREDITS_NEEDED)) };
  skip
}

// `Desk::Tallies`. The lanes share them.
byte packed[LINKS * 2 * RING];
byte emptied[LINKS * 2 * RING];
#define TALLY(from, to, direction, round) ((links[PAIR(from, to)] * 2 + (direction)) * RING + (round) % RING)
hidden byte is_last;
#define COUNT_CHANNEL(tally, home) tally++; is_last = tally == FLOW_CHANNELS(ROUNDS(home)); WHEN(is_last, tally = 0)

inline send_parcels(direction) {
  EACH(peer, RANKS) {
    if
    :: CARRIES(direction, rank, peer, round) ->
      outboxes[PART(AT(rank, peer, PARCELS(direction, round)), channel)] = STAMP(call, round, rank);
      COUNT_CHANNEL(packed[TALLY(rank, peer, direction, round)], HOME(direction, rank, peer));
#ifdef FIRST_CHANNEL_SENDS
      is_last = channel == 0;
#endif
      WHEN(is_last, POST(peer, PARCELS(direction, round)))
    :: else
    fi
  };
  skip
}

#define READ_PARCEL(from, to, direction) \
  CHECK(inbox_is_fresh, inboxes[PART(AT(from, to, PARCELS(direction, round)), channel)] == STAMP(call, round, from))

#ifdef SPARE_CREDITS
#define AWAITED(round) (round)
#else
#define AWAITED(round) ((round) + RING)
#endif

inline release(direction) {
  EACH(peer, RANKS) {
    if
    :: CARRIES(direction, peer, rank, AWAITED(round)) ->
      COUNT_CHANNEL(emptied[TALLY(peer, rank, direction, round)], HOME(direction, peer, rank));
#ifdef FIRST_CHANNEL_CREDITS
      is_last = channel == 0;
#endif
      WHEN(is_last, POST(peer, CREDITS(direction)))
    :: else
    fi
  };
  skip
}

// The next launch may reset the call's counters, so nothing may still be on its way to them.
inline check_counters() {
  EACH(peer, RANKS) {
    EACH(part, PER_LANE) {
      CHECK(counter_is_awaited, !PARTNERS(peer, rank) || !under_way[AT(peer, rank, MANIFEST + part)])
    }
  };
  skip
}
