#include <algorithm>
#include <map>
#include <set>

#include "rank_table/json_field.h"
#include "rank_table/rank_table.h"
#include "sockets/interface.h"
#include "support/environment.h"

namespace hccl4py::engine {
namespace {

constexpr uint32_t kMostTableRanks = 65536;

class Parser {
 public:
  Parser(const JsonDocument& document, const std::string& path, Chip chip)
      : chip_(chip), rules_{path, HCCL_E_NOT_FOUND, std::nullopt}, root_(document, rules_) {}

  std::optional<RankTable> parse() {
    check_form();
    const std::string version = read_version();
    if (version == "2.0") {
      rules_.missing = HCCL_E_PARA;
      if (is_strict()) rules_.numbers = JsonField::Type::kUnsigned;
      read_rank_list();
    } else {
      if (!is_completed()) return std::nullopt;
      if (is_strict()) rules_.numbers = JsonField::Type::kString;
      read_servers(version);
    }
    return assemble();
  }

 private:
  struct Listed {
    JsonField rank_id;
    RankTable::Entry entry;
    std::string address;  // The device's, which only tells tables apart.
  };

  bool is_strict() const { return chip_ != Chip::kNone; }

  void check_form() const {
    if (root_.find("server_list") || root_.find("rank_list")) return;
    if (const auto field = root_.find("group_list")) {
      field->refuse(
          HCCL_E_NOT_SUPPORT,
          "marks ModelArts' older form, for the first-generation Ascend 910, which finds a "
          "rank by its pod's name; convert the table to version 1.0, with a server_list");
    }
    if (const auto field = root_.find("server_group_list"); field && is_strict()) {
      field->refuse(
          HCCL_E_NOT_FOUND,
          "marks MindIE's table of several groups, which HCCL does not read; make a table "
          "of one group's $.server_list");
    }
  }

  // A chip compares the text as it is.
  std::string exact_text(const JsonField& field) const {
    if (is_strict() && field.has_stray_space())
      field.refuse(HCCL_E_PARA, "has a space at one end, which a chip does not ignore; remove it");
    return field.text();
  }

  std::string read_version() {
    const HcclResult unknown = chip_ == Chip::k950 ? HCCL_E_PARA : HCCL_E_NOT_SUPPORT;
    const auto field = root_.find("version");
    if (!field) {
      if (is_strict() && (chip_ == Chip::k950 || is_completed())) {
        root_.refuse(unknown, "has no \"version\", which ", profile_of(chip_).product,
                     " needs; add it");
      }
      return root_.find("rank_list") ? "2.0" : "1.0";
    }
    std::string version = exact_text(*field);
    if (is_strict() && !field->is_text()) field->refuse(HCCL_E_PARA, "must be a string in quotes");
    if (!is_strict() && (version == "1" || version == "2")) version += ".0";
    static const std::map<Chip, std::set<std::string>> kTaken{{Chip::kNone, {"1.0", "1.2", "2.0"}},
                                                              {Chip::kA2, {"1.0", "1.2"}},
                                                              {Chip::kA3, {"1.0", "1.2"}},
                                                              {Chip::k950, {"2.0"}}};
    if (!kTaken.at(chip_).contains(version)) {
      std::string taken;
      for (const std::string& each : kTaken.at(chip_))
        taken += (taken.empty() ? "" : " or ") + each;
      field->refuse(unknown, "is ", in_quotes(version), ", but ", profile_of(chip_).product,
                    " takes ", taken);
    }
    return version;
  }

  bool is_completed() const {
    const auto field = root_.find("status");
    if (!field || !field->is_text())
      root_.refuse(HCCL_E_INTERNAL, "needs \"status\": \"completed\"; add it");
    const std::string status = is_strict() ? exact_text(*field) : lowered(field->text());
    if (status != "completed" && !status.starts_with("initiali")) {
      field->refuse(HCCL_E_INTERNAL, "is ", in_quotes(field->text()),
                    ", but must be \"completed\"");
    }
    return status == "completed";
  }

  static void check_count(const std::optional<JsonField>& field, size_t listed) {
    if (field && field->number(0, UINT32_MAX) != listed) {
      field->refuse(HCCL_E_PARA, "is ", field->number(0, UINT32_MAX), ", but ", listed,
                    " are listed; make them agree");
    }
  }

  static uint16_t read_port(const JsonField& owner, const char* key) {
    const auto field = owner.find(key);
    return field ? static_cast<uint16_t>(field->number(1, 65535)) : 0;
  }

  static std::string read_text(const JsonField& owner, const char* key) {
    const auto field = owner.find(key);
    return field ? field->text() : "";
  }

  void read_servers(const std::string& version) {
    std::vector<JsonField> groups{root_};
    if (const auto wrapper = root_.find("server_group_list");
        wrapper && !is_strict() && !root_.find("server_list")) {
      groups = wrapper->items(1, kMostTableRanks);
    }
    for (const JsonField& group : groups) {
      const auto servers = group.at("server_list").items(1, kMostTableRanks);
      check_count(group.find("server_count"), servers.size());
      const auto pods = version == "1.2" ? group.find("super_pod_list") : std::nullopt;
      const size_t pod_count = pods ? pods->items(0, kMostTableRanks).size() : 0;
      // On Atlas A3, the servers of one pod are joined by links that need no address.
      const bool needs_addresses =
          chip_ == Chip::kA2 ? servers.size() > 1 : chip_ == Chip::kA3 && pod_count > 1;
      for (const JsonField& server : servers) read_server(server, needs_addresses);
      if (pods) check_pods(*pods, servers);
    }
  }

  void read_server(const JsonField& server, bool needs_addresses) {
    const JsonField id = server.at("server_id");
    if (id.text().empty() || id.text().size() > 64)
      id.refuse(HCCL_E_PARA, "must have 1 to 64 characters");
    if (!servers_.insert(id.text()).second)
      id.refuse(HCCL_E_PARA, "repeats ", in_quotes(id.text()), "; list each server once");
    if (const auto host = server.find("host_ip");
        host && is_strict() && !parse_ip(exact_text(*host))) {
      host->refuse(HCCL_E_PARA, "is ", in_quotes(host->text()),
                   ", but a chip needs an IP address there, or no such key");
    }
    const size_t first = listed_.size();
    std::set<uint32_t> devices;
    for (const JsonField& device : server.at("device").items(1, kMostTableRanks)) {
      const JsonField device_id = device.at("device_id");
      const uint32_t number = device_id.number(0, most_device());
      if (is_strict()) {
        if (!devices.insert(number).second)
          device_id.refuse(HCCL_E_PARA, "repeats ", number,
                           " on this server; give each rank its own");
        if (needs_addresses || device.find("device_ip"))
          check_address(device.at("device_ip"), needs_addresses);
      }
      read_port(device, "device_port");
      add({device.at("rank_id"),
           {id.text(), number, read_text(server, "host_ip"), read_port(device, "host_port")},
           read_text(device, "device_ip")});
    }
    if (is_strict()) check_consecutive(std::span(listed_).subspan(first));
  }

  uint32_t most_device() const { return is_strict() ? 64 : INT32_MAX; }

  static void check_consecutive(std::span<const Listed> server) {
    const auto rank_of = [](const Listed& listed) { return listed.rank_id.number(0, UINT32_MAX); };
    const auto [lowest, highest] = std::ranges::minmax_element(server, {}, rank_of);
    if (rank_of(*highest) - rank_of(*lowest) >= server.size()) {
      highest->rank_id.refuse(HCCL_E_PARA, "is ", rank_of(*highest),
                              ", on the same server as rank ", rank_of(*lowest),
                              "; a chip needs each server's ranks to be consecutive");
    }
  }

  // The field may list several addresses, with commas.
  void check_address(const JsonField& field, bool is_needed) {
    if (exact_text(field).empty() && !is_needed) return;
    std::istringstream items(field.text() + ",");
    for (std::string item; std::getline(items, item, ',');) {
      const auto address = parse_ip(item);
      if (!address) {
        field.refuse(HCCL_E_PARA, "is ", in_quotes(field.text()),
                     ", but a chip needs the device's IP address");
      }
      if (std::exchange(family_, address->family()).value_or(address->family()) !=
          address->family())
        field.refuse(HCCL_E_PARA, "mixes IPv4 and IPv6 with the other devices' addresses; use one");
      if (!addresses_.insert(item).second)
        field.refuse(HCCL_E_PARA, "repeats ", item, "; each device has its own");
    }
  }

  void check_pods(const JsonField& pods, std::span<const JsonField> servers) const {
    const bool is_a3 = chip_ == Chip::kA3;
    std::set<std::string> pod_ids;
    std::map<std::string, std::string> pod_of;
    for (const JsonField& pod : pods.items(0, kMostTableRanks)) {
      const JsonField pod_id = pod.at("super_pod_id");
      if (!pod_ids.insert(pod_id.text()).second && is_a3)
        pod_id.refuse(HCCL_E_PARA, "repeats ", in_quotes(pod_id.text()), "; list each pod once");
      for (const JsonField& server : pod.at("server_list").items(1, kMostTableRanks)) {
        const JsonField id = server.at("server_id");
        if (!servers_.contains(id.text()))
          id.refuse(HCCL_E_PARA, "is ", in_quotes(id.text()),
                    ", which server_list lacks; add it there");
        pod_of[id.text()] = pod_id.text();
      }
    }
    if (!is_a3 || pod_ids.empty()) return;
    std::set<std::pair<std::string, uint32_t>> super_devices;
    for (const JsonField& server : servers) {
      const auto pod = pod_of.find(server.at("server_id").text());
      if (pod == pod_of.end()) server.refuse(HCCL_E_PARA, "is in no pod; add it to super_pod_list");
      for (const JsonField& device : server.at("device").items(1, kMostTableRanks)) {
        const JsonField id = device.at("super_device_id");
        if (!super_devices.emplace(pod->second, id.number(0, UINT32_MAX)).second)
          id.refuse(HCCL_E_PARA, "repeats ", id.text(), " in this pod; each device has its own");
      }
    }
  }

  void read_rank_list() {
    const auto ranks = root_.at("rank_list").items(1, kMostTableRanks);
    check_count(is_strict() ? root_.at("rank_count") : root_.find("rank_count"), ranks.size());
    for (const JsonField& rank : ranks) {
      Listed listed{rank.at("rank_id"),
                    {"", rank.at("device_id").number(0, most_device()), read_text(rank, "host_ip"),
                     read_port(rank, "host_port")},
                    ""};
      read_port(rank, "device_port");
      if (is_strict() && rank.at("local_id").number(0, 64) == 64) rank.at("replaced_local_id");
      if (is_strict() || rank.find("level_list")) read_levels(rank.at("level_list"), listed);
      add(std::move(listed));
    }
  }

  // The lowest layer's network instance is the rank's server.
  void read_levels(const JsonField& levels, Listed& listed) {
    uint32_t least_layer = 0;
    for (const JsonField& level : levels.items(0, 8)) {
      const std::string instance = level.at("net_instance_id").text();
      if (listed.entry.server.empty()) listed.entry.server = instance;
      if (is_strict()) {
        least_layer = level.at("net_layer").number(least_layer, 7) + 1;
        check_level(level, least_layer);
      }
      if (!level.find("rank_addr_list")) continue;
      for (const JsonField& address : level.at("rank_addr_list").items(0, 24))
        listed.address += address.at("addr").text() + " ";
    }
  }

  void check_level(const JsonField& level, uint32_t layer) {
    const JsonField instance = level.at("net_instance_id");
    if (instance.text().empty()) instance.refuse(HCCL_E_PARA, "is empty; name the network");
    if (const auto type = level.find("net_type");
        type && std::ranges::any_of(type->text(), [](char c) { return c >= 'a' && c <= 'z'; }))
      type->refuse(HCCL_E_PARA, "is ", in_quotes(type->text()), ", but must be in capitals");
    const JsonField list = level.at("rank_addr_list");
    const std::vector<JsonField> addresses = list.items(0, 24);
    const size_t usual =
        address_counts_.try_emplace({layer, instance.text()}, addresses.size()).first->second;
    if (addresses.size() != usual) {
      list.refuse(HCCL_E_PARA, "has ", addresses.size(), " entries, but another rank of ",
                  in_quotes(instance.text()), " has ", usual, "; make them agree");
    }
    for (const JsonField& address : addresses) {
      check_typed_address(address.at("addr_type"), address.at("addr"));
      address.at("ports").items(1, 16);
    }
  }

  static void check_typed_address(const JsonField& type, const JsonField& address) {
    const std::string text = address.text();
    const int family = parse_ip(text).value_or(SocketAddress()).family();
    const std::map<std::string, bool> is_valid{
        {"EID", text.size() == 32 && text.find_first_not_of("0123456789abcdefABCDEF") == text.npos},
        {"IPV4", family == AF_INET},
        {"IPV6", family == AF_INET6}};
    if (!is_valid.contains(type.text())) {
      type.refuse(HCCL_E_PARA, "is ", in_quotes(type.text()),
                  ", but must be EID, IPV4 or IPV6, in capitals");
    }
    if (!is_valid.at(type.text())) {
      address.refuse(
          HCCL_E_PARA, "is ", in_quotes(text), ", but must be ",
          type.text() == "EID" ? "32 hexadecimal digits" : "an " + type.text() + " address");
    }
  }

  void add(Listed listed) {
    if (listed_.size() == kMostTableRanks)
      root_.refuse(HCCL_E_PARA, "lists more than ", kMostTableRanks, " ranks");
    listed_.push_back(std::move(listed));
  }

  RankTable assemble() const {
    std::vector<const Listed*> by_rank(listed_.size(), nullptr);
    for (const Listed& listed : listed_) {
      const uint32_t rank = listed.rank_id.number(0, UINT32_MAX);
      if (rank >= listed_.size() || by_rank[rank] != nullptr) {
        listed.rank_id.refuse(
            HCCL_E_PARA, "is ", rank,
            rank < listed_.size() ? ", like " + by_rank[rank]->rank_id.path() : "", "; number the ",
            listed_.size(), " ranks from 0 to ", listed_.size() - 1, ", each once");
      }
      by_rank[rank] = &listed;
    }
    RankTable table;
    for (const Listed* listed : by_rank) {
      const RankTable::Entry& entry = table.ranks.emplace_back(listed->entry);
      table.digest.add(entry.server)
          .add(entry.device)
          .add(entry.host_ip)
          .add(entry.host_port)
          .add(listed->address);
    }
    return table;
  }

  Chip chip_;
  JsonField::Rules rules_;
  JsonField root_;
  std::vector<Listed> listed_;
  std::set<std::string> servers_;
  std::set<std::string> addresses_;
  std::optional<int> family_;                                          // Of those addresses.
  std::map<std::pair<uint32_t, std::string>, size_t> address_counts_;  // By layer and instance.
};

}  // namespace

std::optional<RankTable> parse_rank_table(std::string_view text, const std::string& path,
                                          Chip chip) {
  try {
    const JsonDocument document(text, chip == Chip::kNone);
    return Parser(document, path, chip).parse();
  } catch (const std::invalid_argument& error) {
    fail(HCCL_E_INTERNAL, "rank table ", in_quotes(path), " is not valid JSON: ", error.what(),
         chip == Chip::kNone ? "" : " (a chip takes no comments)");
  }
}

}  // namespace hccl4py::engine
