#include "options.hpp"

#include <fmt/ranges.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <cctype>
#include <span>

#include "core/formats.hpp"
#include "core/require.hpp"
#include "torch.hpp"

namespace expertway::python {
namespace {

nb::tuple as_tuple(nb::handle value) {
  const bool several = nb::isinstance<nb::tuple>(value) || nb::isinstance<nb::list>(value);
  return several ? nb::tuple(value) : nb::make_tuple(value);
}

using Names = std::span<const std::string_view>;

constexpr std::array<std::string_view, 3> kScaleFormatNames{"float", "pow2", "ue8m0"};
constexpr std::array<std::string_view, 3> kZeroNames{"none", "gaps", "unused"};
constexpr std::array<std::string_view, 3> kSumNames{"by_rank", "by_column", "at_home"};

/// One keyword argument. Each method returns whether the keyword is `name`, and if so stores its value.
class Keyword {
 public:
  Keyword(nb::handle key, nb::handle value) : key_(nb::cast<std::string_view>(key)), value_(value) {}

  bool tensor(std::string_view name, Tensor& field, Strides strides) const {
    return take(name, field, [&] { return from_python(value_, name, strides); });
  }

  bool floats(std::string_view name, Tensor& field) const {
    return take(name, field, [&] { return floats_from_python(value_, name); });
  }

  /// A tensor of one number, which may have no dimensions.
  bool scalar(std::string_view name, Tensor& field) const {
    return take(name, field, [&] {
      const bool flat = nb::getattr(value_, "ndim", nb::int_(1)).equal(nb::int_(1));
      return from_python(flat ? nb::borrow(value_) : value_.attr("reshape")(-1), name, Strides::kKeep);
    });
  }

  template <class Flag>
  bool flag(std::string_view name, Flag& field) const {
    return take(name, field, [&] { return static_cast<bool>(nb::bool_(value_)); });
  }

  template <class Integer>
  bool integer(std::string_view name, Integer& field) const {
    return take(name, field, [&] {
      Integer number = 0;
      if (!nb::try_cast(value_, number)) refuse("an integer in range");
      return number;
    });
  }

  template <class Enum>
  bool choice(std::string_view name, Enum& field, Names names) const {
    return take(name, field, [&] {
      auto found = find(names, value_);
      if (found == names.end())
        found = find(names, nb::str(value_).attr("strip")().attr("lower")().attr("replace")("-", "_"));
      if (found == names.end()) refuse(fmt::format("one of '{}'", fmt::join(names, "', '")));
      return static_cast<Enum>(found - names.begin());
    });
  }

  bool biases(std::string_view name, std::array<Tensor, 2>& field) const {
    return take(name, field, [&] {
      const nb::tuple given = as_tuple(value_);
      std::array<Tensor, 2> biases;
      require(given.size() <= biases.size(), "bias has {} tensors; expected 1 or 2", given.size());
      for (size_t nth = 0; nth < given.size(); ++nth) biases[nth] = from_python(given[nth], name, Strides::kDenseRows);
      return biases;
    });
  }

  [[noreturn]] void unknown(std::string_view function) const {
    throw nb::type_error(fmt::format("{}() got an unexpected keyword argument '{}'", function, key_).c_str());
  }

 private:
  template <class Field, class Read>
  bool take(std::string_view name, Field& field, Read read) const {
    if (key_ != name) return false;
    if (!value_.is_none()) field = read();
    return true;
  }

  static Names::iterator find(Names names, nb::handle value) {
    std::string_view text;
    return nb::try_cast(value, text) ? std::ranges::find(names, text) : names.end();
  }

  [[noreturn]] void refuse(std::string_view expected) const {
    raise(ErrorCode::kInvalidArgument, "{} is {}; expected {}", key_, nb::repr(value_).c_str(), expected);
  }

  std::string_view key_;
  nb::handle value_;
};

}  // namespace

Mode mode_from_python(nb::handle mode) {
  const nb::str key("mode");
  Mode chosen = Mode::kAuto;
  Keyword(key, mode).choice("mode", chosen, kModeNames);
  return chosen;
}

DispatchOptions dispatch_options(const nb::dict& keywords, Device device) {
  DispatchOptions options;
  for (const auto [key, value] : keywords) {
    const Keyword is(key, value);
    const bool known =
        is.tensor("scales", options.scales, Strides::kKeep) ||
        is.choice("quantize", options.quantize, kQuantizeNames) ||
        is.choice("scale_format", options.scale_format, kScaleFormatNames) ||
        is.flag("column_major_scales", options.column_major_scales) || is.choice("zero", options.zero, kZeroNames) ||
        is.flag("foreign_weights", options.foreign_weights) || is.tensor("out", options.out, Strides::kKeep) ||
        is.tensor("out_scales", options.out_scales, Strides::kKeep) || is.integer("sms", options.sms) ||
        is.choice("layout", options.layout, kLayoutNames) || is.integer("alignment", options.alignment) ||
        is.flag("exact", options.exact) || is.integer("experts", options.experts) ||
        is.integer("max_tokens", options.max_tokens) || is.integer("capacity", options.capacity) ||
        is.tensor("expert_load", options.expert_load, Strides::kKeep) ||
        is.tensor("expert_map", options.expert_map, Strides::kContiguous) ||
        is.scalar("global_scale", options.global_scale) || is.flag("tiled_scales", options.tiled_scales) ||
        is.tensor("signals", options.signals, Strides::kKeep);
    if (!known) is.unknown("dispatch");
  }
  options.stream = current_stream(device);
  return options;
}

CombineOptions combine_options(const nb::dict& keywords, Device device) {
  CombineOptions options;
  for (const auto [key, value] : keywords) {
    const Keyword is(key, value);
    const bool known =
        is.flag("weighted", options.weighted) || is.floats("topk_weights", options.topk_weights) ||
        is.choice("sum", options.sum, kSumNames) || is.biases("bias", options.bias) ||
        is.tensor("out", options.out, Strides::kKeep) || is.floats("values", options.values) ||
        is.tensor("out_values", options.out_values, Strides::kKeep) || is.flag("add_values", options.add_values) ||
        is.integer("sms", options.sms) || is.choice("quantize", options.quantize, kQuantizeNames) ||
        is.tensor("signals", options.signals, Strides::kKeep) || is.integer("signal_value", options.signal_value) ||
        is.integer("signal_rows", options.signal_rows);
    if (!known) is.unknown("combine");
  }
  options.stream = current_stream(device);
  return options;
}

nb::list copied_biases(const nb::dict& keywords, const CombineOptions& options) {
  nb::list pairs;
  for (size_t nth = 0; nth < options.bias.size(); ++nth) {
    if (!options.bias[nth]) continue;
    const nb::object given = as_tuple(keywords["bias"])[nth];
    if (!given.is(owner_of(options.bias[nth]))) pairs.append(nb::make_tuple(owner_of(options.bias[nth]), given));
  }
  return pairs;
}

}  // namespace expertway::python
