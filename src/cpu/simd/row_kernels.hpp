// The builds of row_kernels.cpp, one for each instruction set.
#pragma once

#include <string_view>
#include <vector>

#include "cpu/rows.hpp"

namespace expertway::cpu {

struct RowKernels {
  std::string_view instruction_set;
  decltype(&sum_rows) sum;
  decltype(&sum_fp8_rows) sum_fp8;
  decltype(&cast_row) cast;
};

extern const RowKernels kBaselineRowKernels;
extern const RowKernels kAvx2RowKernels;
extern const RowKernels kAvx512RowKernels;

/// Those that this processor can run, fastest first.
std::vector<RowKernels> supported_row_kernels();

}  // namespace expertway::cpu
