// Sends the library's log to Python's `logging`.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include <memory>

#include "expertway/log.hpp"

namespace expertway::python {

inline void log_to_python(LogLevel level, std::string_view message) {
  const nanobind::gil_scoped_acquire gil;
  const nanobind::error_scope raised;  // An exchange may be freed while an exception unwinds.
  try {
    const nanobind::object logger = nanobind::module_::import_("logging").attr("getLogger")("expertway");
    logger.attr(level == LogLevel::kWarning ? "warning" : "info")(message);
  } catch (nanobind::python_error& error) {
    // Most likely from a signal's handler, as for Ctrl-C. It cannot pass through here, so Python raises it next.
    const auto raise_again = [](void* kept) {
      std::unique_ptr<nanobind::python_error>(static_cast<nanobind::python_error*>(kept))->restore();
      return -1;
    };
    Py_AddPendingCall(raise_again, std::make_unique<nanobind::python_error>(std::move(error)).release());
  }
}

inline void forward_log() {
  set_logger(log_to_python);
  // An exchange can outlast the interpreter's modules.
  nanobind::module_::import_("atexit").attr("register")(nanobind::cpp_function([] { set_logger({}); }));
}

}  // namespace expertway::python
