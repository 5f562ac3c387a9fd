// Binds Communicator as a Python class.
#include "comm/methods.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "flat/flat.h"
#include "queue/leaving.h"

namespace hccl4py {

namespace {

void close_method(Communicator& self) { self.close(); }
void abort_method(Communicator& self) { self.abort(); }

// Gives the communicator Gloo's rules for tensors and tags, as far as the back end allows.
void serve_torch(Communicator& self) {
  self.holds_tensors = false;
  self.selects_by_tag = !backend().has_one_order;
  if (self.selects_by_tag) call(the_library.Hccl4pyCommSelectByTag, self.pointer());
}

void leave_all(const std::vector<Communicator*>& communicators, bool is_clean, bool is_exit) {
  std::vector<RequestQueue*> queues;
  queues.reserve(communicators.size());
  for (Communicator* each : communicators) queues.push_back(&each->queue);
  leave(queues, is_clean, is_exit);
}

}  // namespace

void bind_communicator(nb::module_& module) {
  using Object = nb::handle;
  using Self = nb::pointer_and_handle<Communicator>;
  module.def("leave", leave_all, "communicators"_a, "is_clean"_a, "is_exit"_a = false);
  nb::class_<Communicator> type(module, "Communicator", "The data path of hccl4py.Communicator.");
  type.def(
          "__init__",
          [](Self self, Object size, Object root_info, Object table, Object rank, Object device,
             Timeout timeout, Object config, int32_t job_rank, Object parent,
             std::vector<uint32_t> parent_ranks, uint64_t job, std::vector<uint32_t> job_ranks) {
            const InitOptions options{timeout,
                                      job_rank,
                                      to_comm(parent, ""),
                                      std::move(parent_ranks),
                                      job,
                                      std::move(job_ranks)};
            new (self.p)
                Communicator(to_rank(size, "size"), root_info, table, to_rank(rank, "rank"),
                             to_int32(device, "device"), options, config);
            self.p->object = self.h;
          },
          any("size"), any("root_info"), any("table"), any("rank"), any("device"), any("timeout"),
          any("config"), "job_rank"_a, any("parent"), "parent_ranks"_a, "job"_a, "job_ranks"_a)
      .def(
          "__init__",
          [](Self self, Object handle, Timeout timeout, bool owns_handle) {
            new (self.p) Communicator(handle, timeout, owns_handle);
            self.p->object = self.h;
          },
          any("handle"), any("timeout"), "owns_handle"_a)
      .def_ro("rank", &Communicator::rank, "This rank's number, from 0.")
      .def_ro("size", &Communicator::size, "The number of ranks.")
      .def_ro("local_rank", &Communicator::local_rank,
              "This rank's place among the members on its machine; on a chip, its device.")
      .def_prop_ro(
          "name", [](const Communicator& self) { return decode(self.name); },
          "Its name, as errors give it.")
      .def_ro("device", &Communicator::device, "The index of this rank's device.")
      .def_ro("timeout", &Communicator::timeout,
              "The longest that a caller waits with no progress, in seconds, or None.")
      .def_ro("handle", &Communicator::handle_object, "The HcclComm, for the flat API.")
      .def_rw("_job_ranks", &Communicator::job_ranks)
      .def("_serve_torch", serve_torch)
      .def(
          "_await_receives_into",
          [](Communicator& self, Object array) { self.queue.await_receives_into(array); },
          "array"_a)
      .def("_start_monitor", &Communicator::start_monitor, any("root_info"), any("table"),
           "seconds"_a)
      .def("_shrink", &Communicator::shrink)
      .def("_split", &Communicator::split, "ranks"_a, "config"_a, "exchange"_a)
      .def_prop_ro(
          "_is_closed",
          [](const Communicator& self) { return self.is_closed || self.pointer() == nullptr; })
      .def(
          "_to_root",
          [](const Communicator& self, Object root) { return to_member(root, "root", self.size); },
          any("root"))
      .def(
          "_set_timeout", [](Communicator& self, Timeout timeout) { self.timeout = timeout; },
          any("timeout"))
      .def("_get_root_info", [](Communicator& self) {
        self.check_usable();
        const ContextScope context(self.context);
        return flat::get_root_info();
      });
  define<close_method>(
      type, "close", "",
      "Wait for queued work, then free the communicator. It may be repeated.\n\nRaises "
      "HcclError if queued work failed and nothing has reported that yet.");
  define<abort_method>(
      type, "abort", "",
      "Drop queued work and free the communicator, without waiting for peers.\n\nCalls that "
      "are under way, in any thread, raise HcclError.");
  bind_collectives(type);
  bind_uneven_collectives(type);
  bind_point_to_point(type);
}

}  // namespace hccl4py
