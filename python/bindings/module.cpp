// expertway._native.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <optional>

#include "closable.hpp"
#include "core/require.hpp"
#include "expertway/exchange.hpp"
#include "gil.hpp"
#include "group.hpp"
#include "logging.hpp"
#include "options.hpp"
#include "queries.hpp"
#include "torch.hpp"
#include "transfers.hpp"

namespace expertway::python {
namespace {

using nb::literals::operator""_a;

struct PyRouting {
  std::shared_ptr<const Routing> routing;
};

nb::object to_python(const Batch& batch) {
  using python::to_python;
  return nb::make_tuple(to_python(batch.x), to_python(batch.scales), to_python(batch.weights), to_python(batch.ids),
                        PyRouting{batch.routing});
}
using python::to_python;

template <class Result>
struct PyPending {
  Pending<Result> pending;
  Device device;
  nb::list late_copies;  // Pairs of tensors: the receive half reads the first, in place of the caller's second.
};

class PyExchange : public Closable<Exchange> {
 public:
  PyExchange(const Group& group, const Config& config) : Closable("exchange", config.device, group, config) {}

  /// `call(exchange, x, ids or routing, weights, options)` is the whole dispatch or its send half.
  template <class Call>
  auto dispatch(nb::handle x, nb::handle route, nb::handle weights, const nb::dict& keywords, Call call) {
    const Tensor rows = from_python(x, "x", Strides::kDenseRows);
    const Tensor floats = floats_from_python(weights, "topk_weights");
    const DispatchOptions options = dispatch_options(keywords, device());
    const auto run = [&](const auto& where) {
      return use([&](Exchange& exchange) { return call(exchange, rows, where, floats, options); });
    };
    if (nb::isinstance<PyRouting>(route)) return run(nb::cast<PyRouting&>(route).routing);
    return run(from_python(route, "topk_ids", Strides::kContiguous));
  }

  template <class Result>
  Result combine(nb::handle y, nb::handle routing, nb::handle weights, const CombineOptions& options,
                 Result (Exchange::*call)(const Tensor&, const Batch&, const CombineOptions&)) {
    if (!nb::isinstance<PyRouting>(routing)) {
      raise(ErrorCode::kInvalidArgument, "batch is a {}; expected what dispatch returned, or its routing",
            nb::type_name(routing.type()).c_str());
    }
    // A copy would read rows before their signals.
    const Tensor rows = from_python(y, "y", options.signals ? Strides::kKeep : Strides::kDenseRows);
    Batch batch;
    batch.weights = floats_from_python(weights, "the batch's weights");
    batch.routing = nb::cast<PyRouting&>(routing).routing;
    return use([&](Exchange& exchange) { return (exchange.*call)(rows, batch, options); });
  }
};

void bind_errors(nb::module_& module) {
  constexpr std::array kNames{"InvalidArgumentError", "Error",         "PeerTimeoutError",    "MismatchError",
                              "BadIdError",           "CapacityError", "CallInterruptedError"};  // By ErrorCode.
  static std::array<PyObject*, kNames.size()> types;
  const auto add = [&](ErrorCode code, nb::handle bases) {
    const auto index = static_cast<size_t>(code);
    types[index] = PyErr_NewException(fmt::format("expertway.{}", kNames[index]).c_str(), bases.ptr(), nullptr);
    module.attr(kNames[index]) = nb::handle(types[index]);
    return nb::handle(types[index]);
  };
  const nb::handle base = add(ErrorCode::kSystem, PyExc_RuntimeError);
  add(ErrorCode::kInvalidArgument, nb::make_tuple(base, nb::handle(PyExc_ValueError)));
  for (const ErrorCode code :
       {ErrorCode::kTimeout, ErrorCode::kMismatch, ErrorCode::kBadId, ErrorCode::kOverflow, ErrorCode::kInterrupted}) {
    add(code, base);
  }
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      PyErr_SetString(types[static_cast<size_t>(error.code())], error.what());
    }
  });
}

void bind_routing(nb::module_& module) {
  nb::class_<PyRouting> type(module, "Routing");
  const auto number = [&](const char* name, auto Routing::* field) {
    type.def_prop_ro(name, [field](const PyRouting& self) { return *self.routing.*field; });
  };
  number("ranks", &Routing::ranks);
  number("experts", &Routing::experts);
  number("local_experts", &Routing::local_experts);
  number("topk", &Routing::topk);
  number("alignment", &Routing::alignment);
  number("tokens", &Routing::tokens);
  number("weighted", &Routing::weighted);
  number("rows", &Routing::rows);
  const auto tensor = [&](const char* name, Tensor Routing::* field) {
    type.def_prop_ro(name, [field](const PyRouting& self) { return to_python(*self.routing.*field); });
  };
  tensor("counts", &Routing::counts);
  tensor("offsets", &Routing::offsets);
  tensor("ends", &Routing::ends);
  tensor("source_tokens", &Routing::source_tokens);
  tensor("source_counts", &Routing::source_counts);
  tensor("choices", &Routing::choices);
  tensor("routes", &Routing::routes);
  type.def_prop_ro("layout",
                   [](const PyRouting& self) { return kLayoutNames[static_cast<size_t>(self.routing->layout)]; })
      .def_prop_ro("source_ends",
                   [](const PyRouting& self) {
                     return self.routing->layout == Layout::kCompact ? to_python(self.routing->source_ends)
                                                                     : nb::none();
                   })
      .def_prop_ro("host_counts",
                   [](const PyRouting& self) {
                     return self.routing->exact ? std::optional(self.routing->host_counts) : std::nullopt;
                   })
      .def("record_stream", [](const PyRouting& self, nb::handle stream) {
        owner_of(self.routing->id).attr("record_stream")(stream);
        if (self.routing->exact) owner_of(self.routing->routes).attr("record_stream")(stream);
      });
}

template <class Result>
void bind_pending(nb::module_& module, const char* name) {
  nb::class_<PyPending<Result>>(module, name)
      .def("receive",
           [](PyPending<Result>& self) {
             require_outside_handler();
             // Through `data`, which may be written in any of autograd's modes.
             for (const nb::handle pair : self.late_copies) pair[0].attr("data").attr("copy_")(pair[1].attr("data"));
             self.late_copies.clear();
             without_gil([&self, stream = current_stream(self.device)] { self.pending.receive(stream); });
           })
      .def("result", [](const PyPending<Result>& self) { return to_python(self.pending.result()); })
      .def("reads_input", [](const PyPending<Result>& self) { return self.pending.reads_input(); });
}

std::vector<int> nodes(int rank, int size, nb::handle all_gather, Device device) {
  return without_gil([&] { return nodes_of(group_of(rank, size, all_gather), device); });
}

void construct(PyExchange* self, int group_rank, int group_size, nb::handle all_gather, int experts, int topk,
               int64_t hidden, int64_t max_tokens, Device device, int sms, double timeout, int64_t window_bytes,
               bool count_traffic, uint64_t first_call, nb::handle mode, int64_t network_bytes, bool carry_on, int size,
               std::optional<int> rank, std::optional<bool> statistics) {
  const Group group = group_of(group_rank, group_size, all_gather);
  new (self) PyExchange(group, {.experts = experts,
                                .topk = topk,
                                .hidden = hidden,
                                .max_tokens = max_tokens,
                                .device = device,
                                .sms = sms,
                                .timeout_seconds = timeout,
                                .window_bytes = window_bytes,
                                .count_traffic = count_traffic,
                                .allocator = torch_allocator(device),
                                .first_call = first_call,
                                .mode = mode_from_python(mode),
                                .network_bytes = network_bytes,
                                .interrupted = run_signal_handlers,
                                .carry_on = carry_on,
                                .size = size,
                                .rank = rank,
                                .statistics = statistics});
}

void bind_exchange(nb::module_& module) {
  nb::class_<PyExchange> type(module, "Exchange");
  type.def("__init__", construct, "group_rank"_a, "group_size"_a, "all_gather"_a, "experts"_a, "topk"_a, "hidden"_a,
           "max_tokens"_a, "device"_a, "sms"_a, "timeout"_a, "window_bytes"_a, "count_traffic"_a, "first_call"_a,
           "mode"_a.none(), "network_bytes"_a, "carry_on"_a, "size"_a, "rank"_a.none(), "statistics"_a.none());
  const auto call = [&](const char* name, auto function) {
    type.def(name, function, "rows"_a.none(), "route"_a.none(), "weights"_a.none(), "options"_a);
  };
  call("dispatch", [](PyExchange& self, nb::handle x, nb::handle route, nb::handle weights, const nb::dict& options) {
    return to_python(self.dispatch(x, route, weights, options, [](Exchange& exchange, const auto&... arguments) {
      return exchange.dispatch(arguments...);
    }));
  });
  call("send_dispatch", [](PyExchange& self, nb::handle x, nb::handle route, nb::handle weights,
                           const nb::dict& options) {
    const auto send = [](Exchange& exchange, const auto&... arguments) { return exchange.send_dispatch(arguments...); };
    return PyPending<Batch>{self.dispatch(x, route, weights, options, send), self.device(), {}};
  });
  call("combine", [](PyExchange& self, nb::handle y, nb::handle routing, nb::handle weights, const nb::dict& options) {
    return to_python(self.combine(y, routing, weights, combine_options(options, self.device()), &Exchange::combine));
  });
  call("send_combine",
       [](PyExchange& self, nb::handle y, nb::handle routing, nb::handle weights, const nb::dict& keywords) {
         const CombineOptions options = combine_options(keywords, self.device());
         return PyPending<Tensor>{self.combine(y, routing, weights, options, &Exchange::send_combine), self.device(),
                                  copied_biases(keywords, options)};
       });
  type.def("count_routes",
           [](PyExchange& self, nb::handle topk_ids, int experts) {
             const Tensor ids = from_python(topk_ids, "topk_ids", Strides::kContiguous);
             const RouteCounts counts = self.use([&, stream = current_stream(self.device())](Exchange& exchange) {
               return exchange.count_routes(ids, experts, stream);
             });
             return nb::make_tuple(to_python(counts.tokens_per_rank), to_python(counts.choices_per_expert),
                                   to_python(counts.token_in_rank));
           })
      .def("barrier", [](PyExchange& self) { self.on_stream(&Exchange::barrier); })
      .def("synchronize", [](PyExchange& self) { self.on_stream(&Exchange::synchronize); })
      .def("check", [](PyExchange& self) { self.use([](Exchange& exchange) { exchange.check(); }); })
      .def(
          "masked",
          [](PyExchange& self, nb::handle out) {
            const Tensor given = from_python(out, "out", Strides::kKeep);
            return to_python(self.use([&, stream = current_stream(self.device())](Exchange& exchange) {
              return exchange.masked(given, stream);
            }));
          },
          "out"_a.none())
      .def("mask", [](PyExchange& self, int rank) { self.on_stream(&Exchange::mask, rank); })
      .def("rejoin",
           [](PyExchange& self, int rank, int size, nb::handle all_gather) {
             self.use([group = group_of(rank, size, all_gather),
                       stream = current_stream(self.device())](Exchange& exchange) { exchange.rejoin(group, stream); });
           })
      .def("resources",
           [](PyExchange& self) {
             const Exchange exchange = self.use([](Exchange& open) { return open; });
             return nb::make_tuple(exchange.rank(), exchange.size(), exchange.sms(), exchange.max_sms(),
                                   exchange.window_bytes(), exchange.network_bytes(), exchange.nodes(),
                                   kModeNames[static_cast<size_t>(exchange.mode())]);
           })
      .def("transport",
           [](PyExchange& self) {
             const Transport transport = self.use([](Exchange& exchange) { return exchange.transport(); });
             return nb::make_tuple(transport.provider, transport.nics, transport.reason, transport.staged);
           })
      .def(
          "network_traffic",
          [](PyExchange& self) {
            nb::list entries;
            for (const NetworkTraffic& peer : self.use([](Exchange& exchange) { return exchange.network_traffic(); })) {
              entries.append(nb::make_tuple(peer.bytes, peer.writes, peer.signals));
            }
            return entries;
          })
      .def("traffic",
           [](PyExchange& self) {
             nb::list entries;
             for (const Traffic& peer : self.use([](Exchange& exchange) { return exchange.traffic(); })) {
               entries.append(nb::make_tuple(peer.dispatch_bytes, peer.combine_bytes, peer.routing_bytes));
             }
             return entries;
           })
      .def("statistics",
           [](PyExchange& self) {
             const Statistics totals = self.use(
                 [stream = current_stream(self.device())](Exchange& exchange) { return exchange.statistics(stream); });
             nb::list peers;
             for (const PeerStatistics& peer : totals.peers) {
               peers.append(nb::make_tuple(peer.dispatch_bytes, peer.combine_bytes, peer.dispatch_wait_ns,
                                           peer.combine_wait_ns, peer.link_wait_ns));
             }
             return nb::make_tuple(totals.seconds, totals.calls, totals.expert_tokens, peers);
           })
      .def("close", [](PyExchange& self) { self.close(); });
}

}  // namespace
}  // namespace expertway::python

NB_MODULE(_native, module) {
  namespace py = expertway::python;
  using nanobind::literals::operator""_a;
  // A program may well end with its exchange still open.
  nanobind::set_leak_warnings(false);
  py::import_torch();
  py::forward_log();
  py::bind_errors(module);
  py::bind_routing(module);
  py::bind_pending<expertway::Batch>(module, "PendingBatch");
  py::bind_pending<expertway::Tensor>(module, "PendingTensor");
  py::bind_exchange(module);
  py::bind_transfers(module);
  py::bind_queries(module);
  module.attr("DEFAULT_WINDOW_BYTES") = expertway::kDefaultWindowBytes;
  module.attr("SIGNAL_STEP") = expertway::kSignalStep;
  module.def("built_with_cuda", expertway::built_with_cuda);
  module.def("built_with_network", expertway::built_with_network);
  module.def("expert_range", expertway::expert_range, "experts"_a, "ranks"_a, "rank"_a);
  module.def("nodes_of", py::nodes, "rank"_a, "size"_a, "all_gather"_a, "device"_a);
  module.def("window_bytes_for", expertway::window_bytes_for, "ranks"_a, "tokens"_a, "row_bytes"_a, "topk"_a);
}
