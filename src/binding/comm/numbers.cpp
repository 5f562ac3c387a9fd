// A reduction gathers the numbers and lets Python combine them, since Atlas chips cannot reduce
// doubles, and integers should not wrap.
#include "comm/numbers.h"

#include <bit>
#include <cmath>

namespace hccl4py {
namespace {

const Method kAllReduceNumber("all_reduce", "a number", 0);
const Method kAllGatherNumber("all_gather", "a number", 0);
const Method kBroadcastNumber("broadcast", "a number", HCCL4PY_SHOW_ROOT);
const Method kReduceNumber("reduce", "a number", HCCL4PY_SHOW_ROOT);
const Method kGatherNumber("gather", "a number", HCCL4PY_SHOW_ROOT);

struct Number {
  enum Kind : uint32_t { kBool, kInteger, kFloat, kComplex };

  Kind kind = kBool;
  Operation operation = Operation::kSum;
  // An integer's low and high half, or the bits of the real and the imaginary part.
  std::array<uint64_t, 2> words{};
};

std::array<uint64_t, 2> halves_of(nb::handle integer) {
  const uint64_t low = PyLong_AsUnsignedLongLongMask(integer.ptr());
  int overflow = 0;
  int64_t high = PyLong_AsLongLongAndOverflow(integer.ptr(), &overflow) < 0 ? -1 : 0;
  if (overflow != 0)
    high = PyLong_AsLongLongAndOverflow((integer >> nb::int_(64)).ptr(), &overflow);
  if (overflow != 0) raise(PyExc_OverflowError, "x does not fit in 128 bits; send it as an object");
  return {low, static_cast<uint64_t>(high)};
}

Number to_number(nb::handle given) {
  nb::object value = nb::borrow(given);
  // NumPy counts a duration as an integer, and its item() may drop the unit.
  if (is_numpy_scalar(given))
    value = text_of(given.attr("dtype").attr("kind")) == "m" ? nb::none() : given.attr("item")();
  const auto bits = [](double part) { return std::bit_cast<uint64_t>(part); };
  PyObject* const object = value.ptr();
  if (PyLong_Check(object))
    return {.kind = PyBool_Check(object) ? Number::kBool : Number::kInteger,
            .words = halves_of(value)};
  if (PyFloat_Check(object))
    return {.kind = Number::kFloat, .words = {bits(PyFloat_AS_DOUBLE(object))}};
  if (!PyComplex_Check(object)) {
    raise(PyExc_TypeError, "x is a ", type_name_of(given),
          ", which no Python number holds exactly; convert it, or send it in an array");
  }
  return {.kind = Number::kComplex,
          .words = {bits(PyComplex_RealAsDouble(object)), bits(PyComplex_ImagAsDouble(object))}};
}

nb::object value_of(const Number& number) {
  const auto [first, second] = number.words;
  if (number.kind == Number::kBool) return nb::bool_(first != 0);
  if (number.kind == Number::kFloat) return nb::float_(std::bit_cast<double>(first));
  if (number.kind == Number::kComplex)
    return steal_or_raise(
        PyComplex_FromDoubles(std::bit_cast<double>(first), std::bit_cast<double>(second)));
  const auto low = static_cast<int64_t>(first);
  const auto high = static_cast<int64_t>(second);
  if (high == low >> 63) return nb::int_(low);
  return (nb::int_(high) << nb::int_(64)) | nb::int_(first);
}

nb::list values_of(std::span<const Number> numbers) {
  nb::list values;
  for (const Number& number : numbers) values.append(value_of(number));
  return values;
}

// NaN wins, and -0.0 is less than 0.0.
nb::object extreme_of(std::span<const Number> numbers, Operation operation) {
  if (std::ranges::count(numbers, Number::kComplex, &Number::kind) != 0) {
    raise(PyExc_TypeError, "x is complex on some rank, which op='", name_of(operation),
          "' cannot reduce");
  }
  const auto is_less = [](const Number& a, const Number& b) {
    const auto has_sign = [](const Number& number) {
      return number.kind == Number::kFloat && number.words[0] >> 63 != 0;
    };
    const nb::object left = value_of(a);
    const nb::object right = value_of(b);
    return left < right || (left.equal(right) && has_sign(a) && !has_sign(b));
  };
  for (const Number& number : numbers) {
    if (number.kind == Number::kFloat && std::isnan(std::bit_cast<double>(number.words[0])))
      return nb::float_(NAN);
  }
  return value_of(operation == Operation::kMax ? std::ranges::max(numbers, is_less)
                                               : std::ranges::min(numbers, is_less));
}

nb::object combine(std::span<const Number> numbers, Operation operation) {
  if (operation == Operation::kMax || operation == Operation::kMin)
    return extreme_of(numbers, operation);
  nb::object total = value_of(numbers[0]);
  for (const Number& number : numbers.subspan(1))
    total = operation == Operation::kProduct ? total * value_of(number) : total + value_of(number);
  if (operation != Operation::kAverage) return total;
  const nb::int_ count(numbers.size());
  if (PyLong_Check(total.ptr()) || (std::isfinite(PyComplex_RealAsDouble(total.ptr())) &&
                                    std::isfinite(PyComplex_ImagAsDouble(total.ptr()))))
    return total / count;
  // The sum may have overflowed where the average does not.
  total = nb::int_(0);
  for (const Number& number : numbers) total = total + value_of(number) / count;
  return total;
}

nb::object reduce_as(const Method& method, Communicator& self, const Mode& mode, nb::handle x,
                     nb::handle op) {
  const Operation operation = to_operation(op, Operation::kAverage);
  Number own = to_number(x);
  own.operation = operation;
  const std::vector<Number> numbers = all_gather_values(self, mode, method, own);
  for (uint32_t rank = 1; rank < self.size; ++rank) {
    if (numbers[rank].operation == numbers[0].operation) continue;
    Failure failure =
        self.own_failure(HCCL_E_PARA, concat("the ranks disagree: rank 0 reduced a number with op=",
                                             name_of(numbers[0].operation), ", but rank ", rank,
                                             " with op=", name_of(numbers[rank].operation)));
    failure.peers = {0, rank};
    throw Failure(failure);
  }
  return combine(numbers, operation);
}

}  // namespace

nb::object all_reduce_number(Communicator& self, const Mode& mode, nb::handle x, nb::handle op) {
  return reduce_as(kAllReduceNumber, self, mode, x, op);
}

// Every rank computes the result, so that all ranks raise the same errors.
nb::object reduce_number(Communicator& self, const Mode& mode, nb::handle x, nb::handle op,
                         uint32_t root) {
  const nb::object result = reduce_as(kReduceNumber.with_root(root), self, mode, x, op);
  return self.rank == root ? result : nb::none();
}

nb::object broadcast_number(Communicator& self, const Mode& mode, nb::handle x, uint32_t root) {
  Number number = self.rank == root ? to_number(x) : Number();
  const nb::bytearray bytes(&number, sizeof number);
  broadcast_array(self, mode.as(kBroadcastNumber), bytes, root);
  std::memcpy(&number, bytes.data(), sizeof number);
  return value_of(number);
}

nb::object all_gather_number(Communicator& self, const Mode& mode, nb::handle x) {
  return values_of(all_gather_values(self, mode, kAllGatherNumber, to_number(x)));
}

nb::object gather_number(Communicator& self, const Mode& mode, nb::handle x, uint32_t root) {
  const std::vector<Number> numbers =
      all_gather_values(self, mode, kGatherNumber.with_root(root), to_number(x));
  return self.rank == root ? nb::object(values_of(numbers)) : nb::none();
}

}  // namespace hccl4py
