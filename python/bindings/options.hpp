// Keyword arguments, as the option structures of the library.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <string_view>

#include "expertway/options.hpp"

namespace expertway::python {

inline constexpr std::array<std::string_view, 3> kLayoutNames{"grouped", "slabs", "compact"};
inline constexpr std::array<std::string_view, 3> kModeNames{"auto", "relay", "direct"};

Mode mode_from_python(nanobind::handle mode);
DispatchOptions dispatch_options(const nanobind::dict& keywords, Device device);
CombineOptions combine_options(const nanobind::dict& keywords, Device device);
/// Pairs of the copy in `options` and the caller's tensor, for each bias whose strides needed one.
nanobind::list copied_biases(const nanobind::dict& keywords, const CombineOptions& options);

}  // namespace expertway::python
