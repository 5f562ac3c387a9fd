#include "queue/work.h"

#include <algorithm>

#include "define.h"
#include "hooks.h"
#include "queue/completion_thread.h"

namespace hccl4py {
namespace {

Timeout to_wait_limit(nb::handle timeout) {
  if (timeout.is_none()) return std::nullopt;
  if (PyNumber_Check(timeout.ptr()) == 0)
    raise(PyExc_TypeError, "timeout must be a number of seconds or None, not ",
          type_name_of(timeout));
  const auto seconds = nb::cast<double>(steal_or_raise(PyNumber_Float(timeout.ptr())));
  if (!(seconds >= 0))
    raise(PyExc_ValueError, "timeout is ", seconds, ", but must be 0 or more, or None");
  return seconds;
}

nb::object wait_for(Work& self, nb::handle timeout) { return self.wait(to_wait_limit(timeout)); }

bool is_completed(Work& self) { return self.owner().poll(self.requests, self.clock); }

nb::object future(Work& self) {
  if (!self.future) {
    nb::object made = hooks.make_future(nb::find(self), self.communicator);
    if (!self.future) self.future = std::move(made);
  }
  if (std::ranges::all_of(self.requests, &Request::is_finished))
    CompletionThread::instance().await_callbacks();
  return self.future;
}

// A program may keep a Work on its own array or communicator.
int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (!nb::inst_ready(self)) return 0;
  const Work& work = *nb::inst_ptr<Work>(self);
  for (const nb::object* each : {&work.communicator, &work.result, &work.future})
    Py_VISIT(each->ptr());
  return 0;
}

// The communicator stays: its own dictionary is the only way back from it.
int clear(PyObject* self) {
  if (!nb::inst_ready(self)) return 0;
  Work& work = *nb::inst_ptr<Work>(self);
  const nb::object result = std::exchange(work.result, nb::none());
  const nb::object future = std::move(work.future);
  return 0;
}

}  // namespace

nb::object Work::wait(Timeout limit) {
  if (!owner().wait(requests, clock, limit)) {
    raise(PyExc_TimeoutError, "the call did not finish within ", limit.value_or(0),
          " s, and is still queued");
  }
  if (future) CompletionThread::instance().await_callbacks();
  owner().check_succeeded(requests);
  return result;
}

void bind_work(nb::module_& module) {
  static const std::array<PyType_Slot, 3> slots{
      {{Py_tp_traverse, reinterpret_cast<void*>(traverse)},
       {Py_tp_clear, reinterpret_cast<void*>(clear)},
       {0, nullptr}}};
  const nb::handle type =
      nb::class_<Work>(
          module, "Work", nb::is_final(), nb::is_weak_referenceable(), nb::type_slots(slots.data()),
          "A call that has been queued. Its arrays stay alive until it is over, with or "
          "without this object.")
          .def(
              "__await__",
              [](nb::handle self) { return hooks.make_awaitable(self).attr("__await__")(); },
              "Like wait, but the event loop keeps running. Cancelling it leaves the call queued.")
          .def_static("__class_getitem__",
                      [](nb::handle item) {
                        return steal_or_raise(Py_GenericAlias(nb::type<Work>().ptr(), item.ptr()));
                      })
          .def_prop_ro("_lane", [](const Work& self) { return static_cast<uint32_t>(self.lane); })
          .def(
              "_watch",
              [](Work& self, nb::object callback) {
                return self.owner().watch(self.requests, std::move(callback));
              },
              "callback"_a)
          .def("_peek",
               [](const Work& self) {
                 self.owner().peek_at_outcome(self.requests);
                 return self.result;
               })
          .def("_unwatch", [](Work& self, uint64_t id) { self.owner().unwatch(id); }, "id"_a);
  define<wait_for>(type, "wait", "timeout=None",
                   "Wait for the call, and return what its blocking form returns.\n\n"
                   "Raises HcclError if it failed. After `timeout` seconds it raises TimeoutError, "
                   "and the call\n"
                   "stays queued. Ctrl-C aborts the communicator.");
  define<is_completed>(
      type, "is_completed", "",
      "Return whether the call is over, its results in place. If it failed, wait raises the "
      "error.\n\n"
      "Asking again and again is waiting, so the communicator's time-out applies.");
  define<future>(type, "future", "",
                 "Return a concurrent.futures.Future of what wait returns or raises. It cannot be "
                 "cancelled.\n\n"
                 "Its callbacks run one at a time, in the order of the calls, and may make calls "
                 "and wait for them.");
}

}  // namespace hccl4py
