#include "queue/work.h"

#include <nanobind/stl/optional.h>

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

bool is_completed(Work& self) { return self.queue.poll(self.requests, self.clock); }

// As is_completed, but the poll does not count towards the time-out.
bool is_over(Work& self) {
  StallClock unused;
  return self.queue.poll(self.requests, unused);
}

bool has_failed(const Work& work) {
  return std::ranges::any_of(work.requests, &Request::has_failed);
}

// The next two return whether the call has finished with a result that needs no conversion. Only
// then may a future be resolved in the caller's thread, where any other exception could be a signal
// handler's.
bool succeeds_soon(Work& self) {
  return self.queue.ends_soon(self.requests) && !has_failed(self) && !self.conversion;
}

bool drive(Work& self, Timeout limit) {
  return self.queue.wait(self.requests, self.clock, limit,
                         RequestQueue::Interruption::kLeavesQueued) &&
         !has_failed(self) && !self.conversion;
}

nb::object future(Work& self) {
  const auto existing = [&] { return self.future ? self.future() : nb::none(); };
  nb::object found = existing();
  if (found.is_none()) {
    const nb::object made = hooks.make_future(nb::find(self));
    nb::weakref reference(made);
    // Making the future may have let another thread make its own.
    if (existing().is_none()) self.future = std::move(reference);
    found = existing();
  }
  if (std::ranges::all_of(self.requests, &Request::is_finished))
    CompletionThread::instance().await_notices();
  return found;
}

uint64_t watch(Work& self, nb::object notice) {
  self.is_watched = true;
  return self.queue.watch(self.requests, std::move(notice), self.clock.own_limit);
}

void add_callback(Work& self, nb::object function, bool may_run_here) {
  if (self.queue.comm().is_inherited()) self.queue.comm().refuse_use();
  self.queue.callbacks().add(std::move(function), self.id, self.requests, may_run_here);
}

nb::object converted_result(Work& work) {
  if (const nb::object convert = work.conversion) {
    nb::object result = call_or_park(convert, work.result);
    // Another thread may have converted the result meanwhile.
    if (std::exchange(work.conversion, {})) work.result = std::move(result);
  }
  return work.result;
}

// As wait, for a call that has finished, but the program does not count as having seen a failure.
nb::object peek(Work& self) {
  if (has_failed(self)) throw Failure(*self.queue.comm().failure);
  return converted_result(self);
}

// A Work like `self` that ends only once `other`, of the same communicator, has too.
Work joined(const Work& self, const Work& other) {
  Work both{self.queue, self.communicator, self.result, self.id, other.requests};
  both.requests.insert(both.requests.end(), self.requests.begin(), self.requests.end());
  return both;
}

// A program may keep a Work on its own array or communicator.
int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (!nb::inst_ready(self)) return 0;
  const Work& work = *nb::inst_ptr<Work>(self);
  for (const nb::object* each : {&work.communicator, &work.result}) Py_VISIT(each->ptr());
  return 0;
}

// The communicator is not cleared: a cycle through it must pass through its dictionary, which
// Python clears.
int clear(PyObject* self) {
  if (!nb::inst_ready(self)) return 0;
  Work& work = *nb::inst_ptr<Work>(self);
  const nb::object result = std::exchange(work.result, nb::none());
  return 0;
}

}  // namespace

nb::object Work::wait(Timeout limit) {
  if (!queue.wait(requests, clock, limit)) {
    raise(PyExc_TimeoutError, "the call did not finish within ", limit.value_or(0),
          " s, and is still queued");
  }
  if (is_watched) CompletionThread::instance().await_notices();
  if (has_failed(*this)) queue.comm().refuse_use();
  return converted_result(*this);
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
          .def("_watch", watch, "notice"_a)
          .def(
              "_unwatch", [](Work& self, uint64_t id) { self.queue.unwatch(id); }, "id"_a)
          .def("_add_callback", add_callback, "callback"_a, "may_run_here"_a = true)
          .def(
              "_set_timeout", [](Work& self, double seconds) { self.clock.own_limit = seconds; },
              "seconds"_a)
          .def(
              "_convert_with",
              [](Work& self, nb::object function) { self.conversion = std::move(function); },
              "function"_a)
          .def("_is_over", is_over)
          .def("_succeeds_soon", succeeds_soon)
          .def("_drive", drive, any("timeout"))
          .def("_peek", peek)
          .def("_acknowledge_failure",
               [](const Work& self) { self.queue.comm().is_failure_known = true; })
          .def("_joined", joined, "other"_a);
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
