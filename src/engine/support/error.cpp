#include "support/error.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <system_error>

namespace hccl4py::engine {
namespace {

aclError acl_code_for(HcclResult result) {
  switch (result) {
    case HCCL_E_PARA:
      return ACL_ERROR_RT_PARAM_INVALID;
    case HCCL_E_PTR:
      return ACL_ERROR_INVALID_PARAM;
    case HCCL_E_MEMORY:
      return ACL_ERROR_RT_MEMORY_ALLOCATION;
    case HCCL_E_NOT_SUPPORT:
      return ACL_ERROR_RT_FEATURE_NOT_SUPPORT;
    case HCCL_E_TIMEOUT:
      return ACL_ERROR_RT_TASK_TIMEOUT;
    case HCCL_E_REMOTE:
      return ACL_ERROR_RT_SUSPECT_REMOTE_ERROR;
    case HCCL_E_UNAVAIL:
      return ACL_ERROR_RT_STREAM_ABORT;
    default:
      return ACL_ERROR_RT_INTERNAL_ERROR;
  }
}

std::string limit_of(decltype(RLIMIT_AS) resource) {
  rlimit limit{};
  getrlimit(resource, &limit);
  return limit.rlim_cur == RLIM_INFINITY ? "unlimited" : std::to_string(limit.rlim_cur);
}

}  // namespace

Error::Error(HcclResult result, const std::string& text, std::vector<uint32_t> peers)
    : std::runtime_error(text), result_(result), acl_code_(acl_code_for(result)) {
  std::sort(peers.begin(), peers.end());
  peers.erase(std::unique(peers.begin(), peers.end()), peers.end());
  shared_->peers = std::move(peers);
}

Error::Error(aclError acl_code, const std::string& text)
    : std::runtime_error(text),
      result_(acl_code == ACL_ERROR_RT_INVALID_HANDLE ? HCCL_E_PARA : HCCL_E_RUNTIME),
      acl_code_(acl_code) {}

// The number of peers, each peer, and then the text.
std::string Error::encode() const {
  std::vector<uint32_t> words{static_cast<uint32_t>(peers().size())};
  words.insert(words.end(), peers().begin(), peers().end());
  const std::string numbers(reinterpret_cast<const char*>(words.data()),
                            words.size() * sizeof(uint32_t));
  return (numbers + what()).substr(0, kMostEncodedBytes);
}

Error Error::decode(HcclResult result, std::string_view bytes) {
  const auto take_word = [&] {
    uint32_t word = 0;
    bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(&word), sizeof word));
    return word;
  };
  const size_t count = take_word();
  std::vector<uint32_t> peers(std::min(count, bytes.size() / sizeof(uint32_t)));
  std::ranges::generate(peers, take_word);
  return {result, std::string(bytes), std::move(peers)};
}

Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {HCCL_E_MEMORY, "out of memory; the address space limit is " + limit_of(RLIMIT_AS)};
  } catch (const std::exception& error) {
    return {HCCL_E_INTERNAL, error.what()};
  }
}

Error as_seen_by_peers(const Error& error, uint32_t rank, uint32_t job_rank) {
  const HcclResult result = error.result();
  if (result == HCCL_E_PARA || result == HCCL_E_TIMEOUT || result == HCCL_E_REMOTE) return error;
  return {HCCL_E_REMOTE,
          concat("rank ", job_rank, " gave up, as process ", getpid(), ": ", error.what()),
          {rank}};
}

void fail_system(int error_number, const std::string& action) {
  const std::string text =
      concat("cannot ", action, ": ", std::generic_category().message(error_number));
  switch (error_number) {
    case EMFILE:
    case ETOOMANYREFS:
      fail(HCCL_E_SYSCALL, text, "; the limit is ", limit_of(RLIMIT_NOFILE),
           " descriptors (ulimit -n)");
    case EFBIG:
      fail(HCCL_E_MEMORY, text, "; the file size limit (ulimit -f) is ", limit_of(RLIMIT_FSIZE));
    case ENOMEM:
    case ENOSPC:
      fail(HCCL_E_MEMORY, text, "; the address space limit (ulimit -v) is ", limit_of(RLIMIT_AS));
    case EAGAIN:
      fail(HCCL_E_SYSCALL, text, "; the thread limit (ulimit -u) is ", limit_of(RLIMIT_NPROC),
           " and the address space limit (ulimit -v) is ", limit_of(RLIMIT_AS));
    default:
      fail(HCCL_E_SYSCALL, text);
  }
}

std::string name_ranks(std::span<const uint32_t> ranks) {
  constexpr size_t kShown = 16;
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t i = 0; i < std::min(ranks.size(), kShown); ++i) {
    text += concat(i == 0 ? "" : ", ", ranks[i]);
  }
  if (ranks.size() > kShown) text += concat(" and ", ranks.size() - kShown, " more");
  return text;
}

std::string printable(std::string_view text) {
  constexpr size_t kShown = 300;
  std::string shown(text.substr(0, kShown));
  std::ranges::replace_if(shown, [](unsigned char c) { return c < ' ' || c == 0x7F; }, '?');
  return text.size() > kShown ? shown + "..." : shown;
}

std::string in_quotes(std::string_view text) { return concat('"', printable(text), '"'); }

void warn(const std::string& text) { std::fputs(concat("hccl4py: ", text, "\n").c_str(), stderr); }

}  // namespace hccl4py::engine
