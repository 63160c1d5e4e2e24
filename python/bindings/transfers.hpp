#pragma once

#include <nanobind/nanobind.h>

namespace expertway::python {

/// Pipelines, tables, collectives and replicas.
void bind_transfers(nanobind::module_& module);

}  // namespace expertway::python
