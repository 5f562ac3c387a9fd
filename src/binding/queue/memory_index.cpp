#include "queue/memory_index.h"

#include <algorithm>

namespace hccl4py {
namespace {

// The first span that ends after `address`.
auto first_after(auto& spans, const std::byte* address) {
  const auto next = spans.upper_bound(address);
  return next != spans.begin() && std::prev(next)->second.end > address ? std::prev(next) : next;
}

}  // namespace

std::vector<Prerequisite> MemoryIndex::prerequisites_of(const Request& request) const {
  std::vector<Prerequisite> found;
  const auto follow = [&](Request* earlier, bool must_finish) {
    if (!must_finish && earlier->lane == request.lane) return;
    if (!found.empty() && found.back().request.get() == earlier &&
        found.back().must_finish >= must_finish)
      return;
    found.push_back({earlier->shared_from_this(), must_finish});
  };
  // The host reads an input at the launch, and writes an output after the event.
  const auto follow_writer = [&](Request* writer) {
    follow(writer, writer->has_host_work || request.has_host_work);
  };
  for (const auto& [region, is_written] : request.uses) {
    for (auto span = first_after(spans_, region.begin);
         span != spans_.end() && span->first < region.end; ++span) {
      if (region.layout && !region.overlaps({span->first, span->second.end})) continue;
      if (span->second.writer != nullptr) follow_writer(span->second.writer);
      if (!is_written) continue;
      for (Request* const reader : span->second.readers) follow(reader, false);
    }
    with_gaps_.for_each_overlapping(region, [&, writes = is_written](Use earlier) {
      if (earlier.is_written) return follow_writer(earlier.request);
      if (writes) follow(earlier.request, false);
    });
  }
  return found;
}

void MemoryIndex::split_at(const std::byte* address) {
  const auto span = first_after(spans_, address);
  if (span == spans_.end() || span->first >= address) return;
  spans_.emplace_hint(std::next(span), address, span->second);
  span->second.end = address;
}

void MemoryIndex::add(Request& request) {
  for (const MemoryUse& use : request.uses) {
    const Region& region = use.region;
    if (region.layout) {
      with_gaps_.erase_if(region, [&](Use earlier) {
        return earlier.request->lane == request.lane && earlier.is_written == use.is_written;
      });
      with_gaps_.insert(region, {&request, use.is_written});
      continue;
    }
    split_at(region.begin);
    split_at(region.end);
    if (use.is_written) {
      const auto next =
          spans_.erase(spans_.lower_bound(region.begin), spans_.lower_bound(region.end));
      spans_.emplace_hint(next, region.begin, Span{region.end, &request});
    } else {
      add_reader(region, request);
    }
  }
}

void MemoryIndex::add_reader(const Region& region, Request& request) {
  auto span = spans_.lower_bound(region.begin);
  for (const std::byte* next = region.begin; next != region.end; next = (span++)->second.end) {
    if (span == spans_.end() || span->first != next)
      span = spans_.emplace_hint(
          span, next, Span{span == spans_.end() ? region.end : std::min(region.end, span->first)});
    std::erase_if(span->second.readers,
                  [&](const Request* reader) { return reader->lane == request.lane; });
    span->second.readers.push_back(&request);
  }
}

void MemoryIndex::remove(const Request& request) {
  for (const auto& [region, is_written] : request.uses) {
    if (region.layout) {
      with_gaps_.erase_if(region, [&](Use use) { return use.request == &request; });
      continue;
    }
    for (auto next = first_after(spans_, region.begin);
         next != spans_.end() && next->first < region.end;) {
      Span& span = next->second;
      if (span.writer == &request) span.writer = nullptr;
      std::erase(span.readers, &request);
      next = span.writer == nullptr && span.readers.empty() ? spans_.erase(next) : std::next(next);
    }
  }
}

}  // namespace hccl4py
