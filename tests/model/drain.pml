// Two proxies around their ranks' last call: net/worker.cpp, net/sender.cpp and `~FabricProxy`. Each rank posts WRITES
// commands, waits for its peer's, and closes. Here a write and its signal travel apart, and only a signal's own write
// comes before it: on an ORDERED connection by being posted first, and otherwise by having completed.

#define RINGS 2
#define peer (1 - rank)
#define ring (index % RINGS)

mtype = { IN_RING, TAKEN, WRITING, WRITTEN, BOTH_POSTED, SIGNALLING, SENT, RAISED };

typedef Proxy {
  mtype commands[WRITES];
  bit inbox[WRITES];
  bit heard_goodbye, said_goodbye, stopped
};
Proxy proxies[2];
#define own proxies[rank]
#define state own.commands[index]
#define first_in_ring (index < RINGS || own.commands[index - RINGS] != IN_RING)

hidden byte inbox_is_fresh, peer_is_open;
#define CHECK(property, condition) property = (condition); assert(property)

// Nothing that a stopped proxy still holds goes any further. A signal that has been sent no longer needs it.
proctype Command(byte rank, index) {
end:
  do
  :: d_step { state == IN_RING && !own.stopped && first_in_ring -> state = TAKEN }
  :: d_step { state == TAKEN && !own.stopped -> CHECK(peer_is_open, !own.heard_goodbye); state = WRITING }
  :: d_step { state == WRITING && !own.stopped -> proxies[peer].inbox[index] = true; state = WRITTEN }
  :: d_step { state == WRITTEN && !own.stopped -> state = SIGNALLING }
#if defined(ORDERED) || defined(EARLY_SIGNAL)
  :: d_step { state == WRITING && !own.stopped -> state = BOTH_POSTED }
  :: d_step { state == BOTH_POSTED && !own.stopped -> proxies[peer].inbox[index] = true; state = SIGNALLING }
#endif
#if defined(EARLY_SIGNAL) && !defined(ORDERED)
  :: d_step { state == BOTH_POSTED && !own.stopped -> state = SENT }
#endif
  :: d_step { state == SIGNALLING && !own.stopped -> state = SENT }
  :: d_step { state == SENT && !proxies[peer].stopped -> state = RAISED }
  od
}

// A goodbye may overtake signals, which can take another NIC or thread.
proctype Goodbye(byte rank) {
end:
  atomic { own.said_goodbye -> proxies[peer].heard_goodbye = true }
}

#ifdef DRAIN_FIRST_RING
#define DRAINED_RINGS 1
#else
#define DRAINED_RINGS RINGS
#endif

inline drain() {
  // The mark is set once the rings have been read up to their tickets, and covers the transfers begun by then.
  for (index : 0 .. WRITES - 1) { ring >= DRAINED_RINGS || state != IN_RING };
  atomic { for (index : 0 .. WRITES - 1) { marked = marked | (state != IN_RING) << index } };
#ifndef DRAIN_ONLY_RINGS
  for (index : 0 .. WRITES - 1) { !(marked >> index & 1) || state == SENT || state == RAISED };
#endif
  marked = 0
}

proctype Rank(byte rank) {
  byte index, marked;
  for (index : 0 .. WRITES - 1) { state = IN_RING };
  for (index : 0 .. WRITES - 1) {
    d_step { proxies[peer].commands[index] == RAISED -> CHECK(inbox_is_fresh, own.inbox[index]) }
  };
#ifndef NO_DRAIN
  drain();
#endif
  own.said_goodbye = true;
  own.stopped = true
}

init {
  byte rank, index;
  atomic {
    for (rank : 0 .. 1) {
      for (index : 0 .. WRITES - 1) { run Command(rank, index) };
      run Goodbye(rank);
      run Rank(rank)
    }
  }
}
