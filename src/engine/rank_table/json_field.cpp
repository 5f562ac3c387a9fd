#include "rank_table/json_field.h"

#include <set>

#include "support/environment.h"

namespace hccl4py::engine {
namespace {

using Json = nlohmann::json;

constexpr size_t kMostDepth = 64;

// A first pass, for what the parser would let through: deep nesting, and a key given twice.
class Inspector final : public nlohmann::json_sax<Json> {
 public:
  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }

  bool start_object(size_t /*size*/) override { return descend(); }
  bool start_array(size_t /*size*/) override { return descend(); }
  bool end_object() override { return ascend(); }
  bool end_array() override { return ascend(); }

  bool key(string_t& name) override {
    // People repeat a key such as "_comment" on purpose.
    const bool is_remark =
        name.empty() || std::isalpha(static_cast<unsigned char>(name[0])) == 0 || name == "comment";
    if (!is_remark && !keys_.back().insert(name).second) {
      throw std::invalid_argument("the key " + in_quotes(name) +
                                  " appears twice in one object; remove one");
    }
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    const std::string_view text = error.what();
    throw std::invalid_argument(in_quotes(text.substr(text.find("] ") + 2)));
  }

 private:
  bool descend() {
    if (keys_.size() == kMostDepth)
      throw std::invalid_argument(concat("it is nested more than ", kMostDepth, " deep"));
    keys_.emplace_back();
    return true;
  }
  bool ascend() {
    keys_.pop_back();
    return true;
  }

  std::vector<std::set<std::string>> keys_;
};

}  // namespace

Json parse_json(std::string_view text, bool allow_comments) {
  if (text.find('\0') != std::string_view::npos) {
    throw std::invalid_argument("it contains zero bytes, as UTF-16 does; save it as UTF-8");
  }
  Inspector inspector;
  Json::sax_parse(text, &inspector, Json::input_format_t::json, true, allow_comments);
  return Json::parse(text, nullptr, true, allow_comments);
}

std::optional<JsonField> JsonField::find(const char* key) const {
  if (!value_->is_object()) refuse(HCCL_E_PARA, "is ", shown(), ", but must be an object");
  const auto found = value_->find(key);
  if (found == value_->end() || found->is_null()) return std::nullopt;
  return JsonField(*found, *rules_, path_ + "." + key);
}

JsonField JsonField::at(const char* key) const {
  if (auto found = find(key)) return *found;
  JsonField(*value_, *rules_, path_ + "." + key).refuse(rules_->missing, "is missing; add it");
}

std::vector<JsonField> JsonField::items(size_t least, size_t most) const {
  if (!value_->is_array()) refuse(HCCL_E_PARA, "is ", shown(), ", but must be a list");
  if (value_->size() < least || value_->size() > most) {
    refuse(HCCL_E_PARA, "has ", value_->size(), " entries, but must have from ", least, " to ",
           most);
  }
  std::vector<JsonField> fields;
  for (const Json& item : *value_)
    fields.emplace_back(item, *rules_, path_ + "[" + std::to_string(fields.size()) + "]");
  return fields;
}

std::string JsonField::text() const {
  if (value_->is_string()) return std::string(trimmed(value_->get_ref<const std::string&>()));
  if (value_->is_number() && !rules_->numbers) return value_->dump();
  refuse(HCCL_E_PARA, "is ", shown(), ", but must be a string in quotes");
}

uint32_t JsonField::number(uint32_t least, uint32_t most) const {
  std::optional<uint64_t> found;
  if (value_->is_string()) found = parse_number(value_->get_ref<const std::string&>());
  if (value_->is_number_unsigned()) found = value_->get<uint64_t>();
  if (value_->is_number_float()) {
    const auto real = value_->get<double>();
    if (real >= 0 && real <= most && real == std::floor(real)) found = static_cast<uint64_t>(real);
  }
  if (!found || *found < least || *found > most) {
    refuse(HCCL_E_PARA, "is ", shown(), ", but must be a whole number from ", least, " to ", most);
  }
  if (rules_->numbers && value_->type() != *rules_->numbers) {
    refuse(HCCL_E_PARA, "is ", shown(), ", but a chip reads it only as ",
           *rules_->numbers == Json::value_t::string ? concat('"', *found, '"')
                                                     : concat(*found, ", without quotes"));
  }
  return static_cast<uint32_t>(*found);
}

std::string JsonField::shown() const {
  if (value_->is_string()) return in_quotes(value_->get_ref<const std::string&>());
  if (value_->is_structured()) return value_->is_array() ? "a list" : "an object";
  return value_->dump();
}

}  // namespace hccl4py::engine
