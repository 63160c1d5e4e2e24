// Every call into the library releases the GIL: it may wait for a peer, or for a thread that is inside the library and
// needs the GIL to allocate. While it waits, it takes the GIL back now and then to run signal handlers.
#pragma once

#include <nanobind/nanobind.h>

#include <exception>
#include <utility>

#include "core/require.hpp"

namespace expertway::python {

struct Handlers {
  bool running = false;
  std::exception_ptr raised;

  static Handlers& of_this_thread() {
    thread_local Handlers handlers;
    return handlers;
  }
};

/// Returns whether one of them raised, in which case `without_gil` will raise the same.
inline bool run_signal_handlers() {
  const nanobind::gil_scoped_acquire gil;
  Handlers& handlers = Handlers::of_this_thread();
  handlers.running = true;
  if (PyErr_CheckSignals() != 0) handlers.raised = std::make_exception_ptr(nanobind::python_error());
  handlers.running = false;
  return handlers.raised != nullptr;
}

/// The call that is waiting holds its exchange's lock.
inline void require_outside_handler() {
  require(!Handlers::of_this_thread().running,
          "a signal handler that runs during a call may only close an exchange; raise an exception or set a flag");
}

template <class Work>
auto without_gil(Work work) {
  try {
    const nanobind::gil_scoped_release released;
    return work();
  } catch (const Error&) {
    if (auto raised = std::exchange(Handlers::of_this_thread().raised, nullptr)) std::rethrow_exception(raised);
    throw;
  }
}

}  // namespace expertway::python
