// The arrays of one call, from before it is queued until its results are in place.
#pragma once

#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "abi/resources.h"
#include "arrays/array.h"

namespace hccl4py {

struct ByteRange {
  size_t offset;
  size_t bytes;
};

struct Operand {
  Operand() = default;
  Operand(nb::handle source, const char* name, Role role)
      : array(source, name, role),
        is_read(role == Role::kInput),
        is_written(role == Role::kOutput),
        address(array.data) {}

  bool overlaps(const Operand& other) const {
    return array && other.array && array.bytes() != 0 && other.array.bytes() != 0 &&
           std::less()(array.data, other.array.data + other.array.bytes()) &&
           std::less()(other.array.data, array.data + array.bytes());
  }

  Array array;
  bool is_read = false;
  bool is_written = false;
  std::optional<std::vector<ByteRange>> written_parts;  // If not all of it.
  uint32_t divisor = 1;                                 // For an average.

  std::byte* address = nullptr;  // What the operator is given.
  std::shared_ptr<StagingBuffer> staging;
};

// A queued call that is tracked by an event. Guarded by the GIL.
struct Job {
  std::vector<Operand> operands;
  std::vector<std::shared_ptr<StagingBuffer>> buffers;
  aclrtStream stream = nullptr;
  bool is_stream_given = false;  // By the caller, who may destroy it once the work is over.
  SharedEvent event;
  bool is_finished = false;
  bool has_failed = false;  // The communicator has the cause.
};

using Jobs = std::deque<std::shared_ptr<Job>>;

// Takes host arrays to a device and back, for a library that accepts device memory only.
class Staging {
 public:
  // Needs the GIL. Inputs are copied now, except where an unfinished job will write them: those
  // parts are taken from its device buffer, in stream order.
  void prepare(std::span<Operand> operands, StagingPool& pool, const Jobs& unfinished);

  // Before and after the operator.
  void queue_uploads(aclrtStream stream) const { queue(uploads_, stream); }
  void queue_downloads(aclrtStream stream) const { queue(downloads_, stream); }

  // The buffers that must outlive the queued copies.
  std::vector<std::shared_ptr<StagingBuffer>> buffers;

 private:
  struct Copy {
    void* to;
    const void* from;
    size_t bytes;
    aclrtMemcpyKind kind;
  };
  static void queue(const std::vector<Copy>& copies, aclrtStream stream);
  void forward(const Operand& earlier, const Operand& later);

  std::vector<Copy> uploads_;
  std::vector<Copy> downloads_;
};

// Once the queued work is over: copies staged results back, and divides averages.
void deliver(const Operand& operand);

}  // namespace hccl4py
