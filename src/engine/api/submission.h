// The checks that the operators share, and the queuing of a call that has passed them.
// The order and the codes are those of Huawei's library on Atlas A2 and A3.
#pragma once

#include <hccl4py/host.h>

#include <span>

#include "api/boundary.h"
#include "api/group.h"
#include "communicator/chip_rules.h"
#include "communicator/operation.h"
#include "rehearsal/rules.h"
#include "rehearsal/support_matrix.h"
#include "runtime/devices.h"
#include "runtime/operands.h"

namespace hccl4py::engine {

inline constexpr uint64_t kMostElements = 0x7FFFFFFFF;

// The descriptions from Hccl4pyDescribeCalls, or null.
inline thread_local const Hccl4pyCallDescription* call_descriptions = nullptr;

// What this thread has told a twin, and is now launching on the chip.
inline thread_local std::shared_ptr<Original> unsettled_original;

class Submission {
 public:
  Submission(Operator kind, HcclComm comm, aclrtStream stream)
      : kind_(kind),
        communicator_(HandleTable<Communicator>::instance().at(required(comm, "hccl_comm"))),
        is_twin_(communicator_->twin() != nullptr),
        chip_(is_twin_ ? Chip::kNone : rehearsed_chip()),
        stream_(HandleTable<Stream>::instance().at(required(stream, "stream"))),
        operands_(name_of(kind), Operands::Rule::kDeviceMemory) {
    if (!is_twin_) communicator_->check_usable();
    if (chip_ != Chip::kNone) [[unlikely]] {
      rehearsal::check_placement(kind, *communicator_, stream_->device());
      if (Group::open() == nullptr) rehearsal::check_cached_device(stream_->device());
    }
  }

  const Topology& layout() const { return communicator_->layout(); }
  Rank rank() const { return communicator_->rank(); }
  Rank size() const { return communicator_->size(); }
  bool is_twin() const { return is_twin_; }
  bool selects_by_tag() const { return communicator_->selects_by_tag(); }

  static void check_count(const char* name, uint64_t count) {
    if (count > kMostElements)
      fail(HCCL_E_PARA, name, " is ", count, "; the limit is ", kMostElements, " elements");
  }
  // Returns the size of an element.
  size_t check_type(HcclDataType type, HcclReduceOp op = HCCL_REDUCE_SUM,
                    const char* name = "data_type") const {
    check_support(chip_, kind_, type, op, name);
    if (chip_ != Chip::kNone) [[unlikely]]
      rehearsal::check_type_across_servers(kind_, type, layout().machine_count());
    return element_bytes(type);
  }
  void check_rank(const char* name, Rank rank) const {
    if (rank >= size())
      fail(HCCL_E_PARA, name, " is ", rank, ", but the communicator has ranks 0 to ", size() - 1);
  }

  // Blocks from arrays with an entry per rank; with no displacements, packed. Returns their extent.
  size_t read_blocks(std::vector<Block>& blocks, const char* name, const void* counts,
                     const void* displacements, size_t element_bytes, size_t stride = 1) const;

  const std::byte* input(const char* name, const void* address, size_t bytes,
                         size_t element_bytes) {
    if (is_twin_) [[unlikely]]
      return nullptr;
    return operands_.resolve(name, address, bytes, Access::kRead,
                             reduces(kind_) ? element_bytes : 1);
  }
  std::byte* output(const char* name, const void* address, size_t bytes, size_t element_bytes) {
    if (is_twin_) [[unlikely]]
      return nullptr;
    return operands_.resolve(name, address, bytes, Access::kWrite,
                             reduces(kind_) ? element_bytes : 1);
  }

  // Either may be called once, and last.
  void queue(Collective&& call) {
    if (is_twin_) [[unlikely]]
      return queue_in_twin(std::move(call));
    if (const auto* const given = call_descriptions;
        given != nullptr && (given->sendBlocks != nullptr || given->recvBlocks != nullptr))
        [[unlikely]]
      scatter(call, *given);
    check_races();
    const TaskGroup::Line line{communicator_->number(), call.signature.sequence()};
    queue(line, std::make_unique<CollectiveOperation>(std::move(communicator_), std::move(call)),
          operands_.uses());
  }
  void queue(std::span<const Transfer> transfers) {
    if (is_twin_) [[unlikely]]
      return queue_in_twin(transfers);
    check_races();
    if (Group::open() == nullptr)
      return queue({}, std::make_unique<TransferOperation>(std::move(communicator_), transfers),
                   operands_.uses());
    std::span<const Use> uses = operands_.uses();  // The group keeps them all, so once is enough.
    for (const Transfer& transfer : transfers) {
      queue({communicator_->number(), 2 + TransferOrder::line_of(transfer)},
            std::make_unique<TransferOperation>(communicator_, std::span(&transfer, 1)),
            std::exchange(uses, {}));
    }
  }

  // In a group, for a transfer with this rank itself; see Group::match.
  std::optional<Transfer> match(const Transfer& transfer) {
    check_races();
    return Group::open()->match(transfer, communicator_->number(), stream_, operands_.uses());
  }

 private:
  void scatter(Collective& call, const Hccl4pyCallDescription& description);
  void queue_in_twin(Collective&& call);
  void queue_in_twin(std::span<const Transfer> transfers);
  void queue_in_twin(std::unique_ptr<Operation> operation, std::shared_ptr<Original> original);

  void check_races() const {
    if (operands_.uses().empty()) [[likely]]
      return;
    const Group* const group = Group::open();
    RaceChecker::instance().check(operands_.uses(), stream_->identity(),
                                  group != nullptr ? group->number() : RaceChecker::kHost);
  }

  // `line` counts only in a group.
  void queue(TaskGroup::Line line, std::unique_ptr<Operation> operation,
             std::span<const Use> uses) {
    if (chip_ != Chip::kNone) [[unlikely]]
      operation->rehearse(uses);
    if (Group* const group = Group::open()) [[unlikely]]
      return group->add(kind_, stream_, line, std::move(operation), uses);
    stream_->enqueue(std::move(operation), uses);
  }

  Operator kind_;
  Ref<Communicator> communicator_;
  bool is_twin_;
  Chip chip_;
  Ref<Stream> stream_;
  Operands operands_;
};

void apply_description(const Hccl4pyCallDescription& description, Signature& signature);

// `item` is its place in a batch.
inline Signature make_signature(Operator kind, uint64_t count, HcclDataType type,
                                HcclReduceOp op = HCCL_REDUCE_SUM, uint32_t detail = 0,
                                size_t item = 0) {
  Signature signature{.detail = detail,
                      .kind = kind,
                      .combine = static_cast<Combine>(op % 4),
                      .type = type & 31U,
                      .recv_type = type & 31U};
  signature.set_count(count);
  if (call_descriptions != nullptr) [[unlikely]]
    apply_description(call_descriptions[item], signature);
  return signature;
}

// Entry `index` of a caller's uint64_t array, which need not be aligned.
uint64_t entry_of(const void* array, size_t index);

}  // namespace hccl4py::engine
