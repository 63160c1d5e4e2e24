#pragma once

#include <nanobind/nanobind.h>

#include <cstring>

#include "core/require.hpp"
#include "expertway/options.hpp"

namespace expertway::python {

/// `all_gather` takes this rank's bytes, and returns a list of all ranks'.
inline Group group_of(int rank, int size, nanobind::handle all_gather) {
  return {rank, size, [all_gather, size](const void* mine, void* everyones, size_t bytes) {
            const nanobind::gil_scoped_acquire gil;
            const nanobind::bytes joined(nanobind::bytes("").attr("join")(all_gather(nanobind::bytes(mine, bytes))));
            require(
                joined.size() == bytes * size,
                "the group gathered {} bytes; expected {} from each of {} ranks, so they are not all making this call",
                joined.size(), bytes, size);
            std::memcpy(everyones, joined.data(), joined.size());
          }};
}

}  // namespace expertway::python
