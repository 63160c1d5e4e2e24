#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "expertway/options.hpp"
#include "expertway/tensor.hpp"

namespace expertway {

/// Where one dispatch sent its tokens. It holds no rows, and works with any exchange of the same ranks.
/// Its tensors are int32 on the exchange's device, and are for reading.
struct Routing {
  int rank = 0;
  int ranks = 1;
  int experts = 0;
  int local_experts = 0;
  int topk = 0;
  int alignment = 1;
  Layout layout = Layout::kGrouped;
  DType id_dtype = DType::kInt64;
  int64_t tokens = 0;      ///< That this rank sent.
  int64_t max_tokens = 0;  ///< No rank sent more. Zero if that is not known.
  int64_t rows = 0;        ///< Of the output; per expert, for slabs.
  bool exact = false;
  bool weighted = false;             ///< A combine of the batch applies its weights by default.
  bool received = false;             ///< False between the halves of a split dispatch.
  bool may_lack_ranks = false;       ///< Its exchange carries on. It then holds only there, and until that is rejoined.
  uint32_t origin = 0;               ///< Names that exchange, alike on all ranks.
  std::vector<int32_t> host_counts;  ///< `counts`, if sizes are exact.

  Tensor counts;         ///< [local experts]: the choices that each expert received.
  Tensor offsets;        ///< [local experts + 1]: each expert's first row, then the end. Compact: as if grouped.
  Tensor ends;           ///< [local experts]: `offsets + counts`.
  Tensor source_tokens;  ///< [ranks]: each rank's batch size.
  Tensor source_counts;  ///< [ranks, local experts]: `counts`, by the rank that sent them.
  Tensor source_ends;    ///< [ranks], compact only: where each rank's rows end.

  // The kernels' own records.
  Tensor source_starts;
  Tensor choices;
  Tensor routes;
  Tensor id;
};

struct Batch {
  Tensor x;
  Tensor scales;
  Tensor weights;  ///< float32, one per row; [rows, topk] if compact. Absent if none were sent.
  Tensor ids;      ///< Compact only: [rows, topk] local expert ids, and -1 for other ranks' and in unused rows.
  std::shared_ptr<const Routing> routing;
};

/// Where a rank's tokens would go.
struct RouteCounts {
  Tensor tokens_per_rank;     ///< int32 [ranks]
  Tensor choices_per_expert;  ///< int32 [experts]
  Tensor token_in_rank;       ///< bool [tokens, ranks]
};

}  // namespace expertway
