#include <algorithm>

#include "core/argument.hpp"
#include "core/formats.hpp"
#include "core/operation.hpp"
#include "core/require.hpp"
#include "core/routing_memory.hpp"
#include "memory/huge_pages.hpp"

namespace expertway {
namespace {

class CombineOperation final : public Operation<Tensor> {
 public:
  CombineOperation(std::shared_ptr<Engine> owner, Tensor y, const Batch& batch, CombineOptions options)
      : Operation(std::move(owner)),
        y_(std::move(y)),
        row_weights_(batch.weights),
        routing_(batch.routing),
        options_(std::move(options)) {
    engine().prepare(call_, CallKind::kCombine, options_.sms);
    engine().admit(routing_, call_);
    call_.layout = routing_->layout;
    // A compact row is already a rank's sum, so there is nothing more to bring home.
    call_.sum = call_.compact() && options_.sum == Sum::kAtHome ? Sum::kByColumn : options_.sum;
    call_.fields[kSum] = static_cast<uint32_t>(call_.sum);
    read_rows();
    read_format();
    read_weights();
    read_biases();
    read_values();
    read_signals();
    divide_work();
    place_output();
  }

  void send(bool both) override {
    const bool single_rows = call_.compact() || call_.at_home();
    // The caller may overwrite `y` between the halves of a split call. FP8 must round alike on every rank.
    // Only pushes wait for signals.
    call_.own_rows_in_place = both && single_rows && !call_.has_tails() && !call_.fp8_slots && !call_.has_signals() &&
                              engine().network() == nullptr;
    engine().begin(call_, both ? kSend | kReceive : kSend, options_.stream);
  }

  void receive(Stream stream) override {
    if (!call_.runs(kReceive)) engine().resume(call_, kReceive, stream);
  }

  [[nodiscard]] bool reads_input() const override { return may_stream(call_.geometry, *routing_); }

 private:
  [[nodiscard]] Argument argument(std::string_view name, const Tensor& tensor) const {
    return {name, tensor, engine().config().device};
  }
  [[nodiscard]] int64_t width() const { return y_.shape[y_.dims - 1]; }

  void read_rows() {
    const int64_t hidden = engine().config().hidden > 0 ? engine().config().hidden : Argument::kAny;
    const Argument y = argument("y", y_);
    if (routing_->layout == Layout::kSlabs) {
      y.shape("the batch's [local experts, rows, hidden]", {routing_->local_experts, routing_->rows, hidden});
    } else {
      y.shape("the batch's [rows, hidden]", {routing_->rows, hidden});
    }
    y.dtype({DType::kBFloat16, DType::kFloat16, DType::kFloat32}).dense_rows();
    require(width() >= 1 && width() <= kMaxRowBytes / size_of(y_.dtype),
            "y has {} columns; a row is from 1 element to {} bytes", width(), kMaxRowBytes);
    call_.y = y_.as<std::byte>();
    call_.y_strides = row_strides(y_, routing_->rows, size_of(y_.dtype));
    call_.dtype = y_.dtype;
    call_.row_bytes = static_cast<int>(width() * size_of(y_.dtype));
    call_.aligned = rows_aligned(y_) && call_.row_bytes % 16 == 0;
  }

  void read_format() {
    require(!is_block_format(options_.quantize), "quantize is {}; a combine takes only fp8",
            name_of(options_.quantize));
    call_.fields[kDType] = dtype_field(y_.dtype, options_.quantize);
    call_.fp8_slots = options_.quantize == Quantize::kFp8;
    call_.extras = call_.fp8_slots || options_.signals;
    // Scales and tails have lines of their own, because a row's are discarded once they have been summed.
    const int groups = divide_up(static_cast<int>(width()), Fp8::kGroup);
    call_.tail_offset =
        call_.fp8_slots ? call_.scales_offset() + round_up(groups, 4) : round_up(call_.row_bytes, kLineBytes);
  }

  void check_per_row(std::string_view name, const Tensor& tensor) const {
    const Argument numbers = argument(name, tensor);
    if (call_.compact()) {
      numbers.shape("[rows, topk]", {routing_->rows, routing_->topk});
    } else if (routing_->layout == Layout::kSlabs) {
      numbers.shape("[local experts, rows]", {routing_->local_experts, routing_->rows});
    } else {
      numbers.shape("[rows]", {routing_->rows});
    }
    numbers.dtype({DType::kFloat32}).contiguous();
  }

  void check_per_choice(std::string_view name, const Tensor& tensor) const {
    argument(name, tensor)
        .dtype({DType::kFloat32})
        .shape("[tokens, topk]", {routing_->tokens, routing_->topk})
        .contiguous();
  }

  void read_weights() {
    const Tensor& late = options_.topk_weights;
    if (!options_.weighted.value_or(late || (row_weights_ && !call_.compact()))) {
      require(!late, "topk_weights was given, but weighted is false");
      return;
    }
    require(!call_.compact(),
            "a compact row stands for several experts, so its combine cannot be weighted; apply the batch's weights "
            "in the experts");
    require(late || row_weights_, "weighted is true, but neither the dispatch nor this call was given topk_weights");
    if (late) {
      check_per_choice("topk_weights", late);
    } else {
      check_per_row("the batch's weights", row_weights_);
    }
    call_.weighting = late ? Weights::kAtCombine : Weights::kWithDispatch;
    call_.weights = (late ? late : row_weights_).as<float>();
    call_.fields[kWeights] = static_cast<uint32_t>(call_.weighting);
  }

  Argument check_per_token(std::string_view name, const Tensor& tensor) {
    const Argument rows = argument(name, tensor);
    rows.dtype({y_.dtype}).shape("[tokens, hidden]", {routing_->tokens, width()}).dense_rows();
    call_.aligned = call_.aligned && rows_aligned(tensor);
    return rows;
  }

  void read_biases() {
    for (const Tensor& bias : options_.bias) {
      if (!bias) continue;
      check_per_token("bias", bias);
      call_.bias[call_.biases] = bias.as<std::byte>();
      call_.bias_stride[call_.biases++] = bias.strides[0] * size_of(bias.dtype);
    }
  }

  void read_values() {
    if (!options_.values && !options_.out_values) return;
    check_per_row("values", options_.values);
    check_per_choice("out_values", options_.out_values);
    call_.has_values = true;
    call_.add_values = options_.add_values && call_.compact();
    call_.values = options_.values.as<float>();
    call_.out_values = options_.out_values.as<float>();
    // A relay adds for its guests, so across nodes the ranks must agree about that.
    call_.fields[kValues] = call_.add_values && engine().network() != nullptr ? 2 : 1;
  }

  void read_signals() {
    const Tensor& given = options_.signals;
    const int rows = options_.signal_rows;
    if (!given) {
      require(rows == 0, "signal_rows is {}, but signals was not given", rows);
      require(options_.signal_value == 1, "signal_value is {}, but signals was not given", options_.signal_value);
      return;
    }
    require(!call_.compact(), "signals was given, but a compact row stands for several experts; use another layout");
    require(rows >= 0, "signal_rows is {}; expected a positive number", rows);
    const Argument signals = argument("signals", given);
    signals.dtype({DType::kInt32, DType::kUInt32}).contiguous();
    call_.signals = given.as<int32_t>();
    call_.signal_value = options_.signal_value;
    if (rows == 0) {
      signals.shape("[local experts]", {routing_->local_experts});
      return;
    }
    signals.shape("[local experts, blocks]", {routing_->local_experts, Argument::kAny});
    const auto needed = divide_up<int64_t>(routing_->rows, rows);
    require(given.shape[1] >= needed, "signals has {} blocks per expert, but {} rows in blocks of {} need {}",
            given.shape[1], routing_->rows, rows, needed);
    require(given.shape[1] <= RowBlock::kMostPerExpert, "signals has {} blocks per expert; the limit is {}",
            given.shape[1], RowBlock::kMostPerExpert);
    call_.signal_blocks = static_cast<int>(given.shape[1]);
    call_.signal_rows = rows;
  }

  void divide_work() {
    const int ranks = engine().ranks();
    const int topk = routing_->topk;
    const int tail_words = call_.has_tails() ? topk + 1 : 0;
    engine().plan(call_, {.ranks = ranks,
                          .budget = call_.budget(),
                          .topk = topk,
                          .count_words = 0,
                          .slot_bytes = call_.tail_offset + 4 * tail_words,
                          .slots_per_token = call_.at_home() ? topk : std::min(engine().node_ranks(), topk),
                          .round_bytes = engine().capabilities().channel_round_bytes(call_.budget())});
    follow_routing(call_, *routing_);
    call_.slot_per_rank = !call_.at_home() && engine().node_ranks() <= topk;
    call_.decode = !call_.has_tails() && engine().decodes(call_, routing_->experts, routing_->max_tokens);
    const int segment = call_.geometry.segment();
    call_.reserve_jobs(call_.arrivals, ranks * (call_.at_home() ? topk : 1));
    call_.reserve_jobs(call_.sums, 1);
    call_.first_sum_term = segment * ranks * topk;
    call_.reserve(call_.terms, call_.first_sum_term + segment * (call_.biases + topk));
    for (int parts_log2 = 0; parts_log2 <= Share::kMostPartsLog2; ++parts_log2) {
      call_.cuts[parts_log2] =
          plan_cut(call_.row_bytes, parts_log2, engine().capabilities().pieces(call_).sum_bytes, false);
    }
    engine().require_scratch(call_, routing_->experts);
  }

  void place_output() {
    if (options_.out) check_per_token("out", options_.out).writable();
    result() = options_.out ? options_.out : engine().allocate(y_.dtype, {routing_->tokens, width()}, options_.stream);
    call_.out = result().as<std::byte>();
    call_.out_stride = result().strides[0] * size_of(y_.dtype);
    call_.large = result().extent_bytes() > kLargeOutputBytes;
    if (call_.large && !options_.out) prefer_huge_pages(result());
  }

  Tensor y_;
  Tensor row_weights_;
  std::shared_ptr<const Routing> routing_;
  CombineOptions options_;
  Crossed<CombineCall> call_;
};

}  // namespace

std::unique_ptr<Operation<Tensor>> make_combine(std::shared_ptr<Engine> engine, const Tensor& y, const Batch& batch,
                                                const CombineOptions& options) {
  return std::make_unique<CombineOperation>(std::move(engine), y, batch, options);
}

}  // namespace expertway
