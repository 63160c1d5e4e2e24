// What the command asks the library without making an exchange.
#pragma once

#include <nanobind/nanobind.h>

namespace expertway::python {

void bind_queries(nanobind::module_& module);

}  // namespace expertway::python
