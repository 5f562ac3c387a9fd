#include "rank_table/json_document.h"

#include <nlohmann/json.hpp>
#include <set>

#include "support/error.h"

namespace hccl4py::engine {

using Json = nlohmann::json;

constexpr size_t kMostDepth = 64;

// The builder also refuses what the parser would let through: deep nesting, and a key given twice.
class JsonDocument::Builder final : public nlohmann::json_sax<Json> {
 public:
  explicit Builder(JsonDocument& document) : nodes_(document.nodes_), texts_(document.texts_) {}

  bool null() override { return add(Type::kNull, "null"); }
  bool boolean(bool value) override { return add(Type::kBoolean, value ? "true" : "false"); }
  bool number_integer(number_integer_t value) override {
    return add(Type::kOtherNumber, std::to_string(value));
  }
  bool number_unsigned(number_unsigned_t value) override {
    return add(Type::kUnsigned, std::to_string(value));
  }
  bool number_float(number_float_t value, const string_t& /*text*/) override {
    return add(Type::kOtherNumber, Json(value).dump());
  }
  bool string(string_t& value) override { return add(Type::kString, value); }
  bool binary(binary_t& /*value*/) override { return false; }

  bool start_object(size_t /*size*/) override { return descend(Type::kObject); }
  bool start_array(size_t /*size*/) override { return descend(Type::kList); }
  bool end_object() override { return ascend(); }
  bool end_array() override { return ascend(); }

  bool key(string_t& name) override {
    // People repeat a key such as "_comment" on purpose.
    const bool is_remark =
        name.empty() || std::isalpha(static_cast<unsigned char>(name[0])) == 0 || name == "comment";
    if (!is_remark && !open_.back().keys.insert(name).second) {
      throw std::invalid_argument("the key " + in_quotes(name) +
                                  " appears twice in one object; remove one");
    }
    return string(name);
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    throw std::invalid_argument(in_quotes(error.what()));
  }

 private:
  struct Open {
    size_t index;
    std::set<std::string> keys{};
  };

  bool add(Type type, std::string_view text) {
    const auto start = static_cast<uint32_t>(texts_.size());
    nodes_.push_back({type, start, static_cast<uint32_t>(texts_.append(text).size())});
    return true;
  }
  bool descend(Type type) {
    if (open_.size() == kMostDepth)
      throw std::invalid_argument(concat("it is nested more than ", kMostDepth, " deep"));
    open_.push_back({nodes_.size()});
    return add(type, "");
  }
  bool ascend() {
    nodes_[open_.back().index].end = static_cast<Index>(nodes_.size());
    open_.pop_back();
    return true;
  }

  std::deque<Node>& nodes_;
  std::string& texts_;
  std::vector<Open> open_;
};

JsonDocument::JsonDocument(std::string_view text, bool allow_comments) {
  if (text.find('\0') != std::string_view::npos)
    throw std::invalid_argument("it contains zero bytes, as UTF-16 does; save it as UTF-8");
  Builder builder(*this);
  Json::sax_parse(text, &builder, Json::input_format_t::json, true, allow_comments);
}

}  // namespace hccl4py::engine
