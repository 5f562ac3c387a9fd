#include "comm/memory_index.h"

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
  for (const MemoryUse& use : request.uses) {
    for (auto span = first_after(spans_, use.begin); span != spans_.end() && span->first < use.end;
         ++span) {
      if (Request* const writer = span->second.writer)
        follow(writer, writer->has_host_work || request.has_host_work);
      // The host reads an input at the launch, and writes an output after the event.
      if (!use.is_written) continue;
      for (Request* const reader : span->second.readers) follow(reader, false);
    }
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
    split_at(use.begin);
    split_at(use.end);
    if (use.is_written) {
      const auto next = spans_.erase(spans_.lower_bound(use.begin), spans_.lower_bound(use.end));
      spans_.emplace_hint(next, use.begin, Span{use.end, &request});
    } else {
      add_reader(use, request);
    }
  }
}

void MemoryIndex::add_reader(const MemoryUse& use, Request& request) {
  auto span = spans_.lower_bound(use.begin);
  for (const std::byte* next = use.begin; next != use.end; next = (span++)->second.end) {
    if (span == spans_.end() || span->first != next)
      span = spans_.emplace_hint(
          span, next, Span{span == spans_.end() ? use.end : std::min(use.end, span->first)});
    std::erase_if(span->second.readers,
                  [&](const Request* reader) { return reader->lane == request.lane; });
    span->second.readers.push_back(&request);
  }
}

void MemoryIndex::remove(const Request& request) {
  for (const MemoryUse& use : request.uses) {
    for (auto next = first_after(spans_, use.begin);
         next != spans_.end() && next->first < use.end;) {
      Span& span = next->second;
      if (span.writer == &request) span.writer = nullptr;
      std::erase(span.readers, &request);
      next = span.writer == nullptr && span.readers.empty() ? spans_.erase(next) : std::next(next);
    }
  }
}

}  // namespace hccl4py
