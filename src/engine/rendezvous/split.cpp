#include "rendezvous/split.h"

#include <fcntl.h>

namespace hccl4py::engine {
namespace {

// Never 0. The inode tells the file from another that has taken its descriptor.
uint64_t word_for(const Descriptor& file, uint32_t descriptor) {
  return status_of(file).inode << 32 | (descriptor + 1);
}

Descriptor open_file_of(const Member& leader, uint64_t word) {
  const uint32_t descriptor = static_cast<uint32_t>(word) - 1;
  const std::string path = path_of_descriptor(leader.pid, descriptor);
  Descriptor file = Descriptor::open("open a peer's shared memory", [&] {
    return open(path.c_str(), O_RDWR | O_CLOEXEC | O_NONBLOCK);
  });
  if (word_for(file, descriptor) != word)
    fail(HCCL_E_REMOTE, "a peer has closed its shared memory");
  return file;
}

Connection join(const Inheritance& parent, std::span<const Rank> ranks, Descriptor file,
                std::span<const uint64_t> words) {
  Digest purpose = Digest().add("split");
  for (size_t i = 0; i < ranks.size(); ++i) purpose.add(ranks[i]).add(words[i]);
  Membership membership = parent.membership.subset(ranks, purpose);
  const auto topology = std::make_shared<Topology>(
      membership.roster,
      static_cast<Rank>(std::ranges::find(ranks, parent.topology.rank()) - ranks.begin()));
  if (parent.topology.has_cross_memory()) topology->allow_cross_memory();
  const std::span<const Rank> here = topology->ranks_here();
  PeerAccess access{.reads_all = parent.access.reads_all};
  for (size_t i = 0; i < here.size(); ++i)
    access.maps[i] = parent.access.maps[parent.topology.local_rank_of(ranks[here[i]])];
  if (!file && !access.maps[0]) fail(HCCL_E_UNAVAIL, "a peer's descriptors cannot be opened");
  if (!file) file = open_file_of(topology->member(here[0]), words[here[0]]);
  auto mesh = make_mesh(topology, std::make_shared<const Segment>(std::move(file), *topology),
                        access, membership);
  if (mesh->remote() != nullptr) mesh->remote()->connect_eagerly();
  return {std::move(mesh), std::move(membership)};
}

}  // namespace

// A failure here needs no explanation: the caller falls back to a root info, and that init explains
// its own failures.
std::optional<Connection> connect_split(const Inheritance& parent, std::span<const Rank> ranks,
                                        const WordExchange& exchange) {
  const auto word_after = [](const auto& step) -> uint64_t {
    try {
      return step();
    } catch (const Error&) {
      return 0;
    }
  };
  const bool leads = *std::ranges::find_if(ranks, [&](Rank rank) {
    return parent.topology.is_local(rank);
  }) == parent.topology.rank();
  Descriptor file;
  const std::vector<uint64_t> words = exchange(word_after([&]() -> uint64_t {
    if (!leads) return 1;
    file = create_memory_file("hccl4py-segment");
    return word_for(file, file.get());
  }));
  if (words.empty()) return std::nullopt;
  std::optional<Connection> connection;
  const uint64_t has_joined = word_after([&] {
    connection = join(parent, ranks, std::move(file), words);
    return 1;
  });
  // Afterwards every member's record is there to be read.
  return exchange(has_joined).empty() ? std::nullopt : std::move(connection);
}

}  // namespace hccl4py::engine
