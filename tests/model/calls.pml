// What the models of calls share: steps, stamps, the ranks' programs, and the host's launches (core/engine.hpp).
//
// The driver sets LEAD, RING and STAND_IN_ROUNDS from the source, and the sizes: RANKS (2 to 4), CHANNELS, CALLS (up to
// 4), and SIZES, whose bit n says that a batch may have n rounds (up to 7). A batch of up to RING rounds is whole.

#if CALLS > 1
#define LANES 2
#else
#define LANES 1
#endif

#if RANKS == 2
#define ALL(test, ...) (test(0, __VA_ARGS__) && test(1, __VA_ARGS__))
#elif RANKS == 3
#define ALL(test, ...) (test(0, __VA_ARGS__) && test(1, __VA_ARGS__) && test(2, __VA_ARGS__))
#else
#define ALL(test, ...) (test(0, __VA_ARGS__) && test(1, __VA_ARGS__) && test(2, __VA_ARGS__) && test(3, __VA_ARGS__))
#endif
#define EACH(index, count) for (index : 0 .. count - 1)
#define WHEN(condition, action) if :: condition -> action :: else fi
#define SMALLER(a, b) ((a) < (b) -> (a) : (b))

// Spin garbles an expression that is passed from one inline to another, so inlines use their channel's variables.
hidden byte peer, other;  // Loop indices within a step.

// A channel runs as one atomic sequence of steps, each a wait followed by accesses and signals. It gives way where it
// has to wait, and after every step that has `signalled`. No race is lost: others can be ordered only by its signals.
chan turn = [0] of { bit };
active proctype scheduler() {
end:
  do :: turn?_ od
}
#define STEP if :: signalled -> signalled = false; turn!0 :: else fi; d_step

// Every buffer holds a stamp, and every read says which it expects. A failure is reported by the property's name.
#define STAMP(call, round, writer) (1 + ((call) * 8 + (round)) * 4 + (writer))
#define CALL_OF(stamp) (((stamp) - 1) / 32)
#define CHECK(property, condition) property = (condition); assert(property)
hidden byte slot_is_fresh, mail_is_fresh;

mtype = { DISPATCH, COMBINE, WEIGHTED_COMBINE, SEND, RECEIVE_OLDER, RECEIVE_NEWER };

typedef Call {
  mtype kind;
  byte rounds[RANKS];
  byte most
};
Call calls[CALLS];
// All ranks send and receive in this order. Each may still run two adjacent halves of a call as one launch.
mtype order[2 * CALLS + 1];

typedef Host {
  byte position;  // In `order`.
  byte begun;
  byte ended;        // A bit per call.
  bit older, newer;  // Which of the last two calls are in flight.
  bit must_announce;
  // The launch.
  byte number, frees;  // Its call, and how many calls it announces as finished.
  bit has_send, has_receive;
  byte running  // A bit per channel.
};
Host hosts[RANKS];
byte finished[RANKS];  // As announced within the node.

// These are for a channel, which has a `rank` and a `channel`.
#define host hosts[rank]
#define call host.number
#define sends host.has_send
#define receives host.has_receive
#define lane (call % 2)
#define KIND calls[call].kind
#define ROUNDS(home) calls[call].rounds[home]
#define MOST calls[call].most
#define WHOLE(rounds) ((rounds) <= RING)

#ifdef NO_FINISHED_WAIT
#define LEFT_LANE(rank) true
#else
#define LEFT_LANE(rank) (finished[rank] + 2 >= call + 1)
#endif

// Of three calls or more, those in the second lane are dispatches without tokens.
inline choose_calls() {
  byte number, home, size;
  EACH(number, CALLS) {
    if
    :: number % 2 == 1 && CALLS > 2 -> calls[number].kind = DISPATCH
    :: else ->
      if
      :: calls[number].kind = DISPATCH
#ifndef ONLY_DISPATCH
      :: calls[number].kind = COMBINE
      :: calls[number].kind = WEIGHTED_COMBINE
#endif
      fi;
      EACH(home, RANKS) {
        size = 0;
        do
        :: SIZES >> size > 1 -> size++
        :: SIZES >> size & 1 -> break
        od;
        calls[number].rounds[home] = size;
        WHEN(size > calls[number].most, calls[number].most = size)
      }
    fi
  }
}

inline choose_order() {
  byte position, begun;
  bit older, newer;
  EACH(position, 2 * CALLS) {
    if
    :: begun < CALLS && !older -> order[position] = SEND; begun++; older = newer; newer = true
    :: older -> order[position] = RECEIVE_OLDER; older = false
    :: newer -> order[position] = RECEIVE_NEWER; newer = false
    fi
  }
}

// Engine::begin, Engine::resume and Engine::announce_finished.
inline launch_next() {
  sends = false;
  receives = false;
  host.running = (1 << CHANNELS) - 1;
  if
  :: host.must_announce ->
    host.must_announce = false;
    host.frees = host.begun - host.newer
  :: !host.must_announce && order[host.position] == SEND ->
    sends = true;
    call = host.begun;
    host.frees = host.begun - host.newer;
    host.begun++;
    host.position++;
    if
    :: order[host.position] == RECEIVE_NEWER -> receives = true; host.position++
    :: true
    fi;
    host.older = host.newer;
    host.newer = !receives
  :: !host.must_announce && (order[host.position] == RECEIVE_OLDER || order[host.position] == RECEIVE_NEWER) ->
    receives = true;
    host.frees = host.begun - 1 - host.older;
    if
    :: order[host.position] == RECEIVE_NEWER -> call = host.begun - 1; host.newer = false
    :: else ->
      call = host.begun - 2;
      host.older = false;
#ifndef NO_ANNOUNCING_LAUNCH
      host.must_announce = true
#endif
    fi;
    host.position++
  :: else -> host.running = 0
  fi
}

// A rank's launches are on one stream, so the next starts when the last channel has ended.
inline end_launch() {
  host.running = host.running & ~(1 << channel);
  WHEN(host.running == 0, host.ended = host.ended | receives << call; launch_next());
  signalled = signalled || CHANNELS > 1
}
#define LAUNCHED (host.running >> channel & 1)
#define CLOSED (host.running == 0)

inline start() {
  choose_calls();
  choose_order();
  byte rank, channel;
  EACH(rank, RANKS) {
    launch_next();
    EACH(channel, CHANNELS) { run Channel(rank, channel) }
  }
}
