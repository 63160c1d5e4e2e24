// Two nodes, of which the first has FIRST_NODE ranks, and the network between them as net/port.hpp promises it.
// With DIRECT each rank is a site by itself.
//
// Commands may be carried out in any order, so each is as harmful as it can be at both ends. From its post it spoils
// its destination and can end a wait. Yet it reads its source, and raises its counter, only when a wait needs that.

#define NEAR(a, b) (((a) < FIRST_NODE) == ((b) < FIRST_NODE))
#define SEAT(rank) ((rank) < FIRST_NODE -> (rank) : (rank) - FIRST_NODE)
#define NODE_RANKS(rank) ((rank) < FIRST_NODE -> FIRST_NODE : RANKS - FIRST_NODE)
#define PAIR(a, b) ((a) * RANKS + (b))

hidden byte relays[RANKS * RANKS];  // Constant once planned.
#define RELAY(home, rank) relays[PAIR(home, rank)]  // The one in `rank`'s site, or RANKS if `home` is on its node.
#define GUEST(home, rank) (RELAY(home, rank) == (rank))
#define PARTNERS(a, b) (GUEST(a, b) || GUEST(b, a))
#ifdef DIRECT
#define SAME_SITE(a, b) ((a) == (b))
#define HAS_RELAYS false
#else
#define SAME_SITE(a, b) NEAR(a, b)
#define HAS_RELAYS (NODE_RANKS(rank) > 1)
#endif

// cross/topology.cpp
inline plan_topology() {
  EACH(peer, RANKS) {
    EACH(other, RANKS) {
#ifdef DIRECT
      RELAY(peer, other) = (NEAR(peer, other) -> RANKS : other)
#else
      RELAY(peer, other) = (NEAR(peer, other) -> RANKS : other - SEAT(other) + SEAT(peer) % NODE_RANKS(other))
#endif
    }
  }
}

#define OUTWARD 0
#define HOMEWARD 1

// `Counters`. The manifest's and each parcel's also name the outbox and the inbox that go with them.
#define PER_LANE (3 + 2 * RING)
#define MANIFEST (lane * PER_LANE)
#define CREDITS(direction) (MANIFEST + 1 + (direction))
#define PARCELS(direction, round) (MANIFEST + 3 + (direction) * RING + (round) % RING)
#define FINISHED (LANES * PER_LANE)
#define COUNTERS (FINISHED + 1)

// Only ranks on different nodes have a link.
#define LINKS (2 * FIRST_NODE * (RANKS - FIRST_NODE))
hidden byte links[RANKS * RANKS];  // Constant once planned.
#define AT(from, to, counter) (links[PAIR(from, to)] * COUNTERS + (counter))
#define PART(at, channel) ((at) * CHANNELS + (channel))

inline plan_links() {
  byte count;
  EACH(peer, RANKS) {
    EACH(other, RANKS) { WHEN(PARTNERS(peer, other), links[PAIR(peer, other)] = count; count++) }
  }
}

byte counters[LINKS * COUNTERS];
byte under_way[LINKS * COUNTERS];  // Commands that have been posted, and have not raised the counter yet.
byte outboxes[LINKS * COUNTERS * CHANNELS];
byte inboxes[LINKS * COUNTERS * CHANNELS];
hidden byte at, part, counter_is_awaited;

#define GARBAGE 255

// The bytes may land at any moment from now on. Bare signals have an outbox and an inbox too, which nobody uses.
#define POST(to, counter) \
  CHECK(counter_is_awaited, !(hosts[to].ended >> call & 1)); at = AT(rank, to, counter); post()
inline post() {
  under_way[at]++;
  EACH(part, CHANNELS) { inboxes[PART(at, part)] = GARBAGE };
  signalled = true
}

inline deliver() {
  EACH(part, CHANNELS) { inboxes[PART(at, part)] = outboxes[PART(at, part)] };
  under_way[at]--;
  counters[at]++
}

// A wait is a step's guard, CAN_REACH, and then AWAIT, which delivers only the commands that the wait needs.
#define CAN_REACH(from, counter, goal) \
  (counters[AT(from, rank, counter)] + under_way[AT(from, rank, counter)] >= (goal))
#define AWAIT(from, counter, goal) \
  at = AT(from, rank, counter); do :: counters[at] < (goal) -> deliver() :: else -> break od; skip

// With ANY_TIME, commands are also delivered when nobody waits, in every order. That takes far more states.
proctype Carrier(byte index) {
end:
  do :: d_step { under_way[index] > 0 -> at = index; deliver() } od
}

inline connect() {
  plan_topology();
  plan_links();
#ifdef ANY_TIME
  EACH(at, LINKS * COUNTERS) { run Carrier(at) }
#endif
}
