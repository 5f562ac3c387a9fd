#include "runtime/copies.h"

#include <algorithm>
#include <cstring>

#include "kernels/kernels.h"
#include "runtime/heap.h"
#include "runtime/operands.h"

namespace hccl4py::engine {
namespace {

// A copy, or with no source a fill.
struct Write {
  std::byte* to;
  const std::byte* from;
  int value;
  size_t bytes;

  size_t done_bytes = 0;

  void perform(size_t part_bytes) {
    if (from == nullptr) {
      std::memset(to + done_bytes, value, part_bytes);
    } else {
      move_part(to, from, bytes, done_bytes, part_bytes);
    }
    done_bytes += part_bytes;
  }
};

class WriteTask : public Task {
 public:
  explicit WriteTask(Write write) : write_(write) {}

  Progress advance(size_t& budget_bytes) override {
    const size_t part_bytes = std::min(write_.bytes - write_.done_bytes, budget_bytes);
    write_.perform(part_bytes);
    budget_bytes -= part_bytes;
    return write_.done_bytes == write_.bytes ? Progress::kDone : Progress::kMoved;
  }

 private:
  Write write_;
};

void submit(Write write, const Operands& operands, Stream* stream) {
  if (write.bytes == 0) return;
  if (!operands.uses().empty())
    RaceChecker::instance().check(operands.uses(),
                                  stream != nullptr ? stream->identity() : RaceChecker::kHost);
  if (stream != nullptr)
    return stream->enqueue(std::make_unique<WriteTask>(write), operands.uses());
  write.perform(write.bytes);
}

}  // namespace

void copy_memory(const char* call, void* to, const void* from, size_t bytes, Stream* stream) {
  Operands operands(call, Operands::Rule::kAnyMemory);
  const Write write{operands.resolve("dst", to, bytes, Access::kWrite),
                    operands.resolve("src", from, bytes, Access::kRead), 0, bytes};
  submit(write, operands, stream);
  // As on a chip, a copy that involves ordinary memory is over when the call returns.
  const auto is_ordinary = [](const void* address) { return !Heap::instance().find(address); };
  if (stream != nullptr && (is_ordinary(to) || is_ordinary(from))) stream->drain();
}

void fill_memory(const char* call, void* to, int value, size_t bytes, Stream* stream) {
  Operands operands(call, Operands::Rule::kAnyMemory);
  submit({operands.resolve("devPtr", to, bytes, Access::kWrite), nullptr, value, bytes}, operands,
         stream);
}

}  // namespace hccl4py::engine
