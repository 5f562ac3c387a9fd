// Inside the engine a failure is an exception. The API layer turns it into a code and a text.
#pragma once

#include <acl/acl_base.h>
#include <hccl/hccl_types.h>

#include <atomic>
#include <cerrno>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "concat.h"

namespace hccl4py::engine {

using hccl4py::concat;

// Either ABI may end up reporting a failure, so it carries a code for each.
class Error : public std::runtime_error {
 public:
  Error(HcclResult result, const std::string& text, std::vector<uint32_t> peers = {});
  Error(aclError acl_code, const std::string& text);

  HcclResult result() const { return result_; }
  aclError acl_code() const { return acl_code_; }
  // The ranks at fault, as their communicator numbers them, in order.
  const std::vector<uint32_t>& peers() const { return shared_->peers; }

  // The peers and the text, for another rank. Only the text is ever cut short.
  static constexpr size_t kMostEncodedBytes = 8000;
  std::string encode() const;
  // Any bytes are safe to decode.
  static Error decode(HcclResult result, std::string_view bytes);

  // Whether this error, or a copy of it, has reached the caller yet.
  bool reported() const { return shared_->is_reported.load(std::memory_order_relaxed); }
  void mark_reported() const { shared_->is_reported.store(true, std::memory_order_relaxed); }

 private:
  struct Shared {
    std::vector<uint32_t> peers;
    std::atomic<bool> is_reported{false};  // Any thread; relaxed.
  };

  HcclResult result_;
  aclError acl_code_;
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

inline void throw_if(const std::optional<Error>& failure) {
  if (failure) [[unlikely]]
    throw Error(*failure);
}

// The exception being handled, as an Error.
Error current_error();

// A disagreement, a time-out and a lost peer are the same for every rank. Any other failure is the
// rank's own, and is REMOTE to its peers.
Error as_seen_by_peers(const Error& error, uint32_t rank, uint32_t job_rank);

template <class Code, class... Peers>
[[noreturn, gnu::cold, gnu::noinline]] void throw_error(Code code,
                                                        std::initializer_list<Printable> parts,
                                                        Peers... peers) {
  throw Error(code, Printable::join(parts), std::move(peers)...);
}

template <class Code, class... Parts>
[[noreturn, gnu::always_inline]] inline void fail(Code code, const Parts&... parts) {
  throw_error(code, {parts...});
}

// The same, naming the ranks at fault.
template <class... Parts>
[[noreturn]] void blame(std::vector<uint32_t> peers, HcclResult code, const Parts&... parts) {
  throw_error(code, {parts...}, std::move(peers));
}

// Fails for a system call, naming the limit behind an exhausted resource.
[[noreturn]] void fail_system(int error_number, const std::string& action);

// "rank 3", or "ranks 1, 2, 5"; a long list is cut short.
std::string name_ranks(std::span<const uint32_t> ranks);

// Text from a user or a peer, made safe for one line of a message.
std::string printable(std::string_view text);
std::string in_quotes(std::string_view text);

// Writes one line to stderr.
void warn(const std::string& text);

}  // namespace hccl4py::engine
