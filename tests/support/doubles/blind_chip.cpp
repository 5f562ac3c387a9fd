// A library that behaves as a chip does, and shares no code with the engine. It says nothing of its
// peers, waits for ever for one that is absent, and on a mismatch hangs or returns garbage. Its
// links are files in BLIND_CHIP_FOLDER, so the network between test hosts does not matter to it.
//   BLIND_CHIP_GARBAGE  a mismatch gives garbage, and not a hang
//   BLIND_CHIP_LINKS    a communicator's first call blocks for up to so many seconds
//   BLIND_CHIP_INSTANT  operators do nothing, for timing what is around them
//   HCCL_EXEC_TIMEOUT   a call fails after so many seconds
#include <hccl/hccl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <mutex>
#include <random>
#include <thread>
#include <utility>
#include <vector>

extern "C" {
std::atomic<uint32_t> blind_chip_launches{0};
std::atomic<uint32_t> blind_chip_is_busy{0};  // While it is set, streams run nothing.
}

namespace {

using Clock = std::chrono::steady_clock;
using std::to_string;

thread_local const char* last_error = nullptr;
thread_local int32_t current_device = -1;

double setting(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? std::strtod(value, nullptr) : 0;
}

struct Stream {
  struct Dropped {};

  Stream() : thread([this] { serve(); }) {}

  void add(std::function<void()> task) {
    const std::lock_guard lock(mutex);
    tasks.push_back(std::move(task));
    ++queued;
    changed.notify_all();
  }

  void await(const std::function<bool()>& condition) {
    const double limit = setting("HCCL_EXEC_TIMEOUT");
    for (const auto start = Clock::now(); !condition(); usleep(200)) {
      if (limit > 0 && Clock::now() - start > std::chrono::duration<double>(limit))
        has_failed = true;
      if (has_failed || finished < dropped) throw Dropped();
    }
  }

  void serve() {
    for (;; ++finished) {
      std::unique_lock lock(mutex);
      changed.wait(lock, [&] { return !tasks.empty() || is_closing; });
      if (tasks.empty()) return;
      const std::function<void()> task = std::move(tasks.front());
      tasks.pop_front();
      lock.unlock();
      try {
        await([] { return blind_chip_is_busy == 0; });
        if (finished >= dropped && !has_failed) task();
      } catch (const Dropped&) {  // NOLINT(bugprone-empty-catch): the task just ends.
      }
    }
  }

  aclError synchronize(uint64_t position) const {
    while (finished < position) usleep(50);
    if (has_failed) last_error = "Communication_Error_Timeout(EI0002): a wait has timed out";
    return has_failed ? 507048 : 0;
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> tasks;
  bool is_closing = false;
  std::atomic<uint64_t> queued{0};
  std::atomic<uint64_t> finished{0};
  std::atomic<uint64_t> dropped{0};
  std::atomic<bool> has_failed{false};
  std::thread thread;
};

struct Event {
  Stream* stream = nullptr;
  uint64_t position = 0;

  bool has_passed() const { return stream == nullptr || stream->finished >= position; }
};

struct Comm {
  std::string path(const std::string& message) const {
    return std::string(std::getenv("BLIND_CHIP_FOLDER")) + "/" + id + "-" + message;
  }
  void post(const std::string& message, const std::string& bytes) const {
    std::ofstream(path(message) + ".part", std::ios::binary) << bytes;
    std::filesystem::rename(path(message) + ".part", path(message));
  }
  bool has(const std::string& message) const { return std::filesystem::exists(path(message)); }
  std::string take(Stream& stream, const std::string& message) const {
    stream.await([&] { return has(message); });
    std::string bytes(std::filesystem::file_size(path(message)), '\0');
    std::ifstream(path(message), std::ios::binary)
        .read(bytes.data(), static_cast<std::streamsize>(bytes.size()));
    return bytes;
  }
  bool meet(const std::string& purpose, double seconds) const {
    post(purpose + to_string(rank), "");
    const auto end = Clock::now() + std::chrono::duration<double>(seconds);
    for (uint32_t peer = 0; peer < size && Clock::now() < end; usleep(200))
      peer += has(purpose + to_string(peer)) ? 1 : 0;
    return Clock::now() < end;
  }
  std::string next(const std::string& line) { return "." + to_string(++counts[line]) + "."; }

  std::string id;
  std::string name;
  uint32_t size;
  uint32_t rank;
  bool has_links = false;
  std::map<std::string, uint64_t> counts{};
};

size_t width(HcclDataType type) {
  constexpr std::array<size_t, 12> kWidths{1, 2, 4, 2, 4, 8, 8, 1, 2, 4, 8, 2};
  return kWidths.at(type);
}

void deliver(Stream& stream, void* to, size_t bytes, const std::string& from) {
  if (from.size() == bytes) {
    from.copy(static_cast<char*>(to), bytes);
  } else {
    stream.await([] { return setting("BLIND_CHIP_GARBAGE") != 0; });
    std::memset(to, 0x5A, bytes);
  }
}

HcclResult launch(HcclComm handle, aclrtStream on,
                  const std::function<std::function<void(Stream&)>(Comm&)>& prepare) {
  static const bool is_instant = setting("BLIND_CHIP_INSTANT") != 0;
  if (is_instant) return HCCL_SUCCESS;
  Comm& comm = *static_cast<Comm*>(handle);
  if (const double seconds = setting("BLIND_CHIP_LINKS");
      seconds > 0 && !std::exchange(comm.has_links, true) && !comm.meet("links", seconds)) {
    last_error = "Communication_Error_Get_Socket(EI0006): no socket in time";
    return HCCL_E_TIMEOUT;
  }
  ++blind_chip_launches;
  auto* const stream = static_cast<Stream*>(on);
  stream->add([stream, task = prepare(comm)] { task(*stream); });
  return HCCL_SUCCESS;
}

using Blocks = std::vector<std::string>;

// Every rank posts its input, and makes its output from everyone's.
HcclResult collective(HcclComm handle, aclrtStream on, const void* input, size_t input_bytes,
                      void* output, size_t output_bytes,
                      const std::function<std::string(const Blocks&)>& combine) {
  if (output_bytes == 0) return HCCL_SUCCESS;
  return launch(handle, on, [=](Comm& comm) {
    return [=, &comm, name = "all" + comm.next("all")](Stream& stream) {
      comm.post(name + to_string(comm.rank), {static_cast<const char*>(input), input_bytes});
      Blocks blocks;
      bool agree = true;
      for (uint32_t peer = 0; peer < comm.size; ++peer)
        agree &=
            blocks.emplace_back(comm.take(stream, name + to_string(peer))).size() == input_bytes;
      deliver(stream, output, output_bytes, agree ? combine(blocks) : "");
    };
  });
}

template <class T>
std::string reduced(const Blocks& blocks, HcclReduceOp op) {
  std::string result = blocks[0];
  for (size_t rank = 1; rank < blocks.size(); ++rank) {
    for (size_t at = 0; at < result.size(); at += sizeof(T)) {
      std::array<T, 2> values;
      std::memcpy(values.data(), &result[at], sizeof(T));
      std::memcpy(&values[1], &blocks[rank][at], sizeof(T));
      const T value =
          op == HCCL_REDUCE_SUM ? values[0] + values[1] : std::max(values[0], values[1]);
      std::memcpy(&result[at], &value, sizeof(T));
    }
  }
  return result;
}

HcclResult transfer(HcclComm handle, aclrtStream on, std::vector<HcclSendRecvItem> items) {
  std::erase_if(items, [](const HcclSendRecvItem& item) { return item.count == 0; });
  return launch(handle, on, [=](Comm& comm) {
    std::vector<std::string> names;
    names.reserve(items.size());
    for (const HcclSendRecvItem& item : items) {
      const bool sends = item.sendRecvType == HCCL_SEND;
      const std::string line = to_string(sends ? comm.rank : item.remoteRank) + "to" +
                               to_string(sends ? item.remoteRank : comm.rank);
      names.push_back(line + comm.next(sends ? "send" + line : "recv" + line));
    }
    return [=, &comm](Stream& stream) {
      for (const int phase : {0, 1, 2}) {
        for (size_t i = 0; i < items.size(); ++i) {
          const size_t bytes = items[i].count * width(items[i].dataType);
          const bool sends = items[i].sendRecvType == HCCL_SEND;
          if (sends && phase == 0) comm.post(names[i], {static_cast<char*>(items[i].buf), bytes});
          if (sends && phase == 2) comm.take(stream, names[i] + "taken");
          if (sends || phase != 1) continue;
          deliver(stream, items[i].buf, bytes, comm.take(stream, names[i]));
          comm.post(names[i] + "taken", "");
        }
      }
    };
  });
}

HcclResult make(const std::string& id, uint32_t size, uint32_t rank, const HcclCommConfig* config,
                HcclComm* made) {
  const bool is_named = config != nullptr && config->hcclCommName[0] != '\0';
  auto* const comm = new Comm{id, is_named ? config->hcclCommName : id, size, rank};
  *made = comm;
  return comm->meet("init", 100) ? HCCL_SUCCESS : HCCL_E_TIMEOUT;
}

}  // namespace

// NOLINTBEGIN(readability-named-parameter, readability-inconsistent-declaration-parameter-name)

aclError aclInit(const char*) { return 0; }
const char* aclGetRecentErrMsg() { return std::exchange(last_error, nullptr); }
const char* aclrtGetSocName() { return "Ascend910B3"; }
aclError aclrtGetDeviceCount(uint32_t* count) { return *count = 8, 0; }
aclError aclrtSetDevice(int32_t device) { return current_device = device, 0; }
aclError aclrtGetDevice(int32_t* device) { return (*device = current_device) < 0 ? 107002 : 0; }
aclError aclrtGetCurrentContext(aclrtContext* context) {
  *context = reinterpret_cast<aclrtContext>(static_cast<intptr_t>(current_device) + 1);
  return current_device < 0 ? 107002 : 0;
}
aclError aclrtSetCurrentContext(aclrtContext context) {
  return current_device = static_cast<int32_t>(reinterpret_cast<intptr_t>(context)) - 1, 0;
}

aclError aclrtMallocHost(void** address, size_t bytes) { return *address = operator new(bytes), 0; }
aclError aclrtFreeHost(void* address) { return operator delete(address), 0; }
aclError aclrtMalloc(void** address, size_t bytes, aclrtMemMallocPolicy) {
  return aclrtMallocHost(address, bytes);
}
aclError aclrtFree(void* address) { return aclrtFreeHost(address); }
aclError aclrtMemcpy(void* to, size_t, const void* from, size_t bytes, aclrtMemcpyKind) {
  return std::memcpy(to, from, bytes), 0;
}
aclError aclrtMemcpyAsync(void* to, size_t, const void* from, size_t bytes, aclrtMemcpyKind,
                          aclrtStream stream) {
  return static_cast<Stream*>(stream)->add([=] { std::memcpy(to, from, bytes); }), 0;
}

aclError aclrtCreateStream(aclrtStream* stream) { return *stream = new Stream, 0; }
// The stream's counts stay, for the events that were recorded on it.
aclError aclrtDestroyStream(aclrtStream handle) {
  Stream& stream = *static_cast<Stream*>(handle);
  {
    const std::lock_guard lock(stream.mutex);
    stream.is_closing = true;
    stream.changed.notify_all();
  }
  return stream.thread.join(), 0;
}
aclError aclrtStreamAbort(aclrtStream handle) {
  Stream& stream = *static_cast<Stream*>(handle);
  return stream.synchronize(stream.dropped = stream.queued.load()), 0;
}
aclError aclrtStreamQuery(aclrtStream handle, aclrtStreamStatus* status) {
  const Stream& stream = *static_cast<Stream*>(handle);
  *status =
      stream.finished == stream.queued ? ACL_STREAM_STATUS_COMPLETE : ACL_STREAM_STATUS_NOT_READY;
  return 0;
}
aclError aclrtSynchronizeStreamWithTimeout(aclrtStream handle, int32_t) {
  const Stream& stream = *static_cast<Stream*>(handle);
  return stream.synchronize(stream.queued);
}

aclError aclrtCreateEvent(aclrtEvent* event) { return *event = new Event, 0; }
aclError aclrtDestroyEvent(aclrtEvent event) { return delete static_cast<Event*>(event), 0; }
aclError aclrtRecordEvent(aclrtEvent event, aclrtStream handle) {
  auto* const stream = static_cast<Stream*>(handle);
  return *static_cast<Event*>(event) = {stream, stream->queued}, 0;
}
aclError aclrtStreamWaitEvent(aclrtStream handle, aclrtEvent event) {
  auto* const stream = static_cast<Stream*>(handle);
  const Event awaited = *static_cast<Event*>(event);
  if (!awaited.has_passed())
    stream->add([=] { stream->await([&] { return awaited.has_passed(); }); });
  return 0;
}
aclError aclrtQueryEventStatus(aclrtEvent event, aclrtEventRecordedStatus* status) {
  *status = static_cast<Event*>(event)->has_passed() ? ACL_EVENT_RECORDED_STATUS_COMPLETE
                                                     : ACL_EVENT_RECORDED_STATUS_NOT_READY;
  return 0;
}
aclError aclrtSynchronizeEventWithTimeout(aclrtEvent event, int32_t) {
  while (!static_cast<Event*>(event)->has_passed()) usleep(50);
  return 0;
}

uint32_t HcclGetCommConfigCapability() { return 12; }
HcclResult HcclGetRootInfo(HcclRootInfo* info) {
  *info = {};
  ("root" + to_string(std::random_device()())).copy(info->internal, 64);
  return HCCL_SUCCESS;
}
HcclResult HcclCommInitRootInfoConfig(uint32_t size, const HcclRootInfo* info, uint32_t rank,
                                      const HcclCommConfig* config, HcclComm* comm) {
  return make(info->internal, size, rank, config, comm);
}
HcclResult HcclCommInitClusterInfoConfig(const char* path, uint32_t rank, HcclCommConfig* config,
                                         HcclComm* comm) {
  uint32_t size = 0;
  std::ifstream table(path);
  for (std::string word; table >> word;) size += word.find("rank_id") != std::string::npos ? 1 : 0;
  return make("hccl_world_group", size, rank, config, comm);
}
HcclResult HcclCommDestroy(HcclComm comm) { return delete static_cast<Comm*>(comm), HCCL_SUCCESS; }
HcclResult HcclGetRankSize(HcclComm comm, uint32_t* size) {
  return *size = static_cast<Comm*>(comm)->size, HCCL_SUCCESS;
}
HcclResult HcclGetRankId(HcclComm comm, uint32_t* rank) {
  return *rank = static_cast<Comm*>(comm)->rank, HCCL_SUCCESS;
}
HcclResult HcclGetCommName(HcclComm comm, char* name) {
  return name[static_cast<Comm*>(comm)->name.copy(name, 127)] = '\0', HCCL_SUCCESS;
}
HcclResult HcclGetCommAsyncError(HcclComm, HcclResult*) { return HCCL_SUCCESS; }

HcclResult HcclAllReduce(void* input, void* output, uint64_t count, HcclDataType type,
                         HcclReduceOp op, HcclComm comm, aclrtStream stream) {
  if (type != HCCL_DATA_TYPE_FP32 && type != HCCL_DATA_TYPE_INT32) return HCCL_E_NOT_SUPPORT;
  return collective(comm, stream, input, count * 4, output, count * 4, [=](const Blocks& blocks) {
    return type == HCCL_DATA_TYPE_FP32 ? reduced<float>(blocks, op) : reduced<int32_t>(blocks, op);
  });
}
HcclResult HcclBroadcast(void* buffer, uint64_t count, HcclDataType type, uint32_t root,
                         HcclComm comm, aclrtStream stream) {
  if (root >= static_cast<Comm*>(comm)->size) return HCCL_E_PARA;
  const size_t bytes = count * width(type);
  return collective(comm, stream, buffer, bytes, buffer, bytes,
                    [=](const Blocks& blocks) { return blocks[root]; });
}
HcclResult HcclAllGather(void* input, void* output, uint64_t count, HcclDataType type,
                         HcclComm comm, aclrtStream stream) {
  const size_t bytes = count * width(type);
  return collective(comm, stream, input, bytes, output, bytes * static_cast<Comm*>(comm)->size,
                    [](const Blocks& blocks) {
                      std::string joined;
                      for (const std::string& block : blocks) joined += block;
                      return joined;
                    });
}
HcclResult HcclAlltoAllV(const void* input, const void* send_counts, const void* send_places,
                         HcclDataType type, const void* output, const void* recv_counts,
                         const void* recv_places, HcclDataType, HcclComm comm, aclrtStream stream) {
  std::vector<HcclSendRecvItem> items;
  for (uint32_t peer = 0; peer < static_cast<Comm*>(comm)->size; ++peer) {
    const auto add = [&](HcclSendRecvType way, const void* base, const void* counts,
                         const void* places) {
      char* const block = static_cast<char*>(const_cast<void*>(base)) +
                          static_cast<const uint64_t*>(places)[peer] * width(type);
      items.push_back({way, block, static_cast<const uint64_t*>(counts)[peer], type, peer});
    };
    add(HCCL_SEND, input, send_counts, send_places);
    add(HCCL_RECV, output, recv_counts, recv_places);
  }
  return transfer(comm, stream, items);
}
HcclResult HcclAllGatherV(void* input, uint64_t count, void* output, const void* counts,
                          const void* places, HcclDataType type, HcclComm comm,
                          aclrtStream stream) {
  const std::vector<uint64_t> sent(static_cast<Comm*>(comm)->size, count);
  const std::vector<uint64_t> zeros(sent.size());
  return HcclAlltoAllV(input, sent.data(), zeros.data(), type, output, counts, places, type, comm,
                       stream);
}
HcclResult HcclSend(void* buffer, uint64_t count, HcclDataType type, uint32_t peer, HcclComm comm,
                    aclrtStream stream) {
  return transfer(comm, stream, {{HCCL_SEND, buffer, count, type, peer}});
}
HcclResult HcclRecv(void* buffer, uint64_t count, HcclDataType type, uint32_t peer, HcclComm comm,
                    aclrtStream stream) {
  return transfer(comm, stream, {{HCCL_RECV, buffer, count, type, peer}});
}
HcclResult HcclBatchSendRecv(HcclSendRecvItem* items, uint32_t count, HcclComm comm,
                             aclrtStream stream) {
  return transfer(comm, stream, {items, items + count});
}

// NOLINTEND(readability-named-parameter, readability-inconsistent-declaration-parameter-name)
