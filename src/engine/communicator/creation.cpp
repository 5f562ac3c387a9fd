#include "communicator/creation.h"

#include <condition_variable>
#include <set>
#include <thread>

#include "communicator/chip_rules.h"
#include "rank_table/rank_table.h"
#include "rehearsal/launches.h"
#include "rehearsal/rules.h"
#include "runtime/device_failures.h"
#include "runtime/devices.h"

namespace hccl4py::engine {
namespace {

Ref<Communicator> join(Endpoint endpoint, Identity identity, const InitOptions& options,
                       const InitDeadline& deadline) {
  process_trace();  // A failure is better found before the peers count on this rank.
  identity.is_twin = options.is_twin;
  rehearsal::check_settings();
  rehearsal::check_device_has_room(identity);
  rehearsal::renew_cached_device();
  const rehearsal::InitTurn turn(identity.device, endpoint.place);
  if (rehearsed_chip() != Chip::kA2) rehearsal::stop_on_failure(identity.device);
  Member self = Member::describe_self(identity.device, identity.config.buffer_ceiling_bytes,
                                      options.job_rank.value_or(identity.rank));
  self.job = options.job;
  if (options.job_ranks.size() == identity.size) endpoint.labels = options.job_ranks;
  Connection connection = connect(endpoint, identity.size, identity.rank, self, deadline);
  return HandleTable<Communicator>::instance().insert(
      std::make_unique<Communicator>(std::move(identity), std::move(connection)));
}

RankTable await_table(const std::string& path, const InitDeadline& deadline) {
  for (bool was_initialising = false;; was_initialising = true) {
    try {
      if (auto table = read_rank_table(path, rehearsed_chip())) return *table;
    } catch (const Error& error) {
      // The table may be half-written; a lasting fault shows at the second reading.
      if (!was_initialising || error.result() != HCCL_E_INTERNAL) throw;
      for (int i = 0; i < 10; ++i) deadline.pause();
      if (auto table = read_rank_table(path, rehearsed_chip())) return *table;
    }
    try {
      deadline.pause();
    } catch (const Error& reason) {
      if (reason.result() != HCCL_E_TIMEOUT) throw;
      fail(HCCL_E_TIMEOUT, "rank table ", in_quotes(path),
           ": $.status still says that it is initialising (", reason.what(),
           "); whatever writes the table must set it to \"completed\"");
    }
  }
}

void check_members(const Communicator& parent, std::span<const Rank> ranks) {
  std::set<Rank> seen;
  for (const Rank member : ranks) {
    if (member >= parent.size())
      fail(HCCL_E_PARA, "rank_ids has ", member, ", but the parent has ranks 0 to ",
           parent.size() - 1);
    if (!seen.insert(member).second) fail(HCCL_E_PARA, "rank_ids has ", member, " twice");
  }
}

std::string default_name(const Endpoint& endpoint) {
  return "hccl4py_" + endpoint.place.hex().substr(0, 12);
}

}  // namespace

void check_rank_count(Rank size, Rank rank) {
  if (size == 0) fail(HCCL_E_PARA, "nranks is 0; a communicator has at least one rank");
  if (rank >= size)
    fail(HCCL_E_PARA, "rank is ", rank, ", but there are ", size, " ranks, numbered from 0");
  if (size > kMaxRanks)
    fail(HCCL_E_NOT_SUPPORT, "nranks is ", size, "; the host engine takes at most ", kMaxRanks);
}

Ref<Communicator> create_from_root_info(const HcclRootInfo& info, Rank size, Rank rank,
                                        Config config, const InitOptions& options) {
  const int32_t device = current_device();
  const Endpoint endpoint = read_root_info(info);
  if (config.name.empty()) config.name = default_name(endpoint);
  return join(endpoint, {rank, size, device, Origin::kRootInfo, std::move(config)}, options,
              {.watch = options.watch});
}

Ref<Communicator> create_from_table(const std::string& path, Rank rank, Config config,
                                    const InitOptions& options) {
  const int32_t device = current_device();
  const InitDeadline deadline{.watch = options.watch};
  const RankTable table = await_table(path, deadline);
  const auto size = static_cast<Rank>(table.ranks.size());
  check_rank_count(size, rank);
  rehearsal::check_table_device(path, rank, table.ranks[rank].device);
  if (config.name.empty()) config.name = "hccl_world_group";
  const Endpoint endpoint = table.endpoint(config.name, job_identity(config.job), options.is_twin);
  return join(endpoint, {rank, size, device, Origin::kRankTable, std::move(config)}, options,
              deadline);
}

Ref<Communicator> create_sub(Communicator& parent, std::span<const Rank> ranks, uint64_t id,
                             Rank rank, Config config) {
  rehearsal::check_divisible(parent.identity());
  const int32_t device = rehearsing() ? require_device() : parent.identity().device;
  if (rank >= ranks.size())
    fail(HCCL_E_PARA, "sub_comm_rank_id is ", rank, ", but rank_ids has ", ranks.size(),
         " entries");
  check_members(parent, ranks);
  if (ranks[rank] != parent.rank()) {
    fail(HCCL_E_PARA, "sub_comm_rank_id is ", rank, ", but rank_ids[", rank, "] is ", ranks[rank],
         " and the caller is rank ", parent.rank());
  }
  if (config.name.empty()) config.name = concat(parent.identity().config.name, "_sub_", id);
  Identity identity{rank, static_cast<Rank>(ranks.size()), device, Origin::kParent,
                    std::move(config)};
  rehearsal::check_device_has_room(identity);
  return HandleTable<Communicator>::instance().insert(
      parent.make_sub(std::move(identity), ranks, id));
}

Ref<Communicator> create_split(Communicator& parent, std::span<const Rank> ranks, Config config,
                               const WordExchange& exchange) {
  check_members(parent, ranks);
  const auto rank = static_cast<Rank>(std::ranges::find(ranks, parent.rank()) - ranks.begin());
  if (rank == ranks.size()) fail(HCCL_E_PARA, "ranks lacks the caller, rank ", parent.rank());
  const std::optional<Inheritance> inheritance = rehearsing() ? std::nullopt : parent.inheritance();
  if (!inheritance) exchange(0);
  std::optional<Connection> connection =
      inheritance ? connect_split(*inheritance, ranks, exchange) : std::nullopt;
  if (!connection) return {};
  if (config.name.empty()) config.name = default_name(connection->membership.endpoint);
  Identity identity{rank, static_cast<Rank>(ranks.size()), parent.identity().device,
                    Origin::kRootInfo, std::move(config)};
  return HandleTable<Communicator>::instance().insert(
      std::make_unique<Communicator>(std::move(identity), std::move(*connection)));
}

std::vector<Ref<Communicator>> create_all(std::span<const int32_t> devices) {
  const auto size = static_cast<Rank>(devices.size());
  check_rank_count(size, 0);
  std::set<int32_t> seen;
  for (const int32_t device : devices) {
    if (device < 0 || device >= device_count())
      fail(HCCL_E_PARA, "devices has ", device, ", but there are ", device_count(), " devices");
    if (!seen.insert(device).second) fail(HCCL_E_PARA, "devices has ", device, " twice");
  }
  const Config config = Config::read(nullptr);
  const HcclRootInfo info = make_root_info();
  std::vector<Init> inits;
  inits.reserve(size);
  for (Rank rank = 0; rank < size; ++rank) {
    inits.push_back({devices[rank], [&, rank](const InitOptions& options) {
                       return create_from_root_info(info, size, rank, config, options);
                     }});
  }
  return create_together(inits, nullptr);
}

std::vector<Ref<Communicator>> create_together(std::span<const Init> inits,
                                               const std::function<void()>& watch) {
  std::vector<Ref<Communicator>> communicators(inits.size());
  std::mutex mutex;  // Guards the next two.
  std::optional<Error> failure;
  size_t ended = 0;
  std::condition_variable has_ended;
  const auto keeping_failure = [&](const auto& action) {
    try {
      action();
    } catch (const std::exception&) {
      const std::lock_guard lock(mutex);
      if (!failure) failure = current_error();
    }
  };
  const auto throw_failure = [&] {
    const std::lock_guard lock(mutex);
    throw_if(failure);
  };
  const auto run = [&](size_t index) {
    keeping_failure([&] {
      bind_device(inits[index].device);
      communicators[index] = inits[index].create({throw_failure});
    });
    const std::lock_guard lock(mutex);
    ++ended;
    has_ended.notify_one();
  };
  std::vector<std::thread> threads;
  keeping_failure([&] {
    threads.reserve(inits.size());
    for (size_t index = 0; index < inits.size(); ++index)
      threads.push_back(start_thread("hccl4py-init", [&run, index] { run(index); }));
    for (; watch; watch()) {
      std::unique_lock lock(mutex);
      if (has_ended.wait_for(lock, 20ms, [&] { return ended == inits.size(); })) break;
    }
  });
  for (std::thread& thread : threads) thread.join();
  for (const Ref<Communicator>& communicator : communicators) {
    if (failure && communicator) destroy(communicator);
  }
  throw_failure();
  return communicators;
}

void destroy(const Ref<Communicator>& communicator) {
  if (!communicator.retire()) fail(HCCL_E_PARA, "the communicator has been destroyed already");
  communicator->close();
}

}  // namespace hccl4py::engine
