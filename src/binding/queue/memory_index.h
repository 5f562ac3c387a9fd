// Which outstanding requests use which memory. A lookup costs the logarithm of their number.
#pragma once

#include <map>

#include "queue/request.h"
#include "region_set.h"

namespace hccl4py {

class MemoryIndex {
 public:
  // The requests that `request` must follow directly. It follows the other users of its memory
  // through those requests, or through its lane.
  std::vector<Prerequisite> prerequisites_of(const Request& request) const;
  void add(Request& request);
  void remove(const Request& request);

 private:
  // Memory with the same users throughout. No two spans overlap.
  struct Span {
    const std::byte* end;
    Request* writer = nullptr;        // The last writer.
    std::vector<Request*> readers{};  // Since that write: the last reader of each lane.
  };
  using Spans = std::map<const std::byte*, Span>;

  void split_at(const std::byte* address);
  void add_reader(const Region& region, Request& request);

  Spans spans_;  // By their start.
  struct Use {
    Request* request;
    bool is_written;
  };
  RegionSet<Use> with_gaps_;  // Strided regions, such as columns, which may interleave.
};

}  // namespace hccl4py
