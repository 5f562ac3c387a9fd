#include "rank_table/json_field.h"

#include <charconv>
#include <cmath>

#include "support/environment.h"

namespace hccl4py::engine {

JsonField JsonField::child(JsonDocument::Index index, const std::string& step) const {
  JsonField field = *this;
  field.index_ = index;
  field.path_ += step;
  return field;
}

std::optional<JsonField> JsonField::find(const char* key) const {
  if (type() != Type::kObject) refuse(HCCL_E_PARA, "is ", shown(), ", but must be an object");
  for (auto at = index_ + 1; at < document_->next(index_); at = document_->next(at + 1)) {
    if (document_->text(at) == key && document_->type(at + 1) != Type::kNull)
      return child(at + 1, std::string(".") + key);
  }
  return std::nullopt;
}

JsonField JsonField::at(const char* key) const {
  if (auto found = find(key)) return *found;
  child(index_, std::string(".") + key).refuse(rules_->missing, "is missing; add it");
}

std::vector<JsonField> JsonField::items(size_t least, size_t most) const {
  if (type() != Type::kList) refuse(HCCL_E_PARA, "is ", shown(), ", but must be a list");
  std::vector<JsonField> fields;
  size_t count = 0;
  for (auto at = index_ + 1; at < document_->next(index_); at = document_->next(at), ++count) {
    if (count < most) fields.push_back(child(at, "[" + std::to_string(count) + "]"));
  }
  if (count < least || count > most)
    refuse(HCCL_E_PARA, "has ", count, " entries, but must have from ", least, " to ", most);
  return fields;
}

std::string JsonField::text() const {
  const bool is_number = type() == Type::kUnsigned || type() == Type::kOtherNumber;
  if (is_text() || (is_number && !rules_->numbers)) return std::string(trimmed(spelling()));
  refuse(HCCL_E_PARA, "is ", shown(), ", but must be a string in quotes");
}

uint32_t JsonField::number(uint32_t least, uint32_t most) const {
  std::optional<uint64_t> found;
  if (is_text() || type() == Type::kUnsigned) found = parse_number(spelling());
  if (double real = -1; type() == Type::kOtherNumber) {
    std::from_chars(spelling().begin(), spelling().end(), real);
    if (real >= 0 && real <= most && real == std::floor(real)) found = static_cast<uint64_t>(real);
  }
  if (!found || *found < least || *found > most) {
    refuse(HCCL_E_PARA, "is ", shown(), ", but must be a whole number from ", least, " to ", most);
  }
  if (rules_->numbers && type() != *rules_->numbers) {
    refuse(HCCL_E_PARA, "is ", shown(), ", but a chip reads it only as ",
           *rules_->numbers == Type::kString ? concat('"', *found, '"')
                                             : concat(*found, ", without quotes"));
  }
  return static_cast<uint32_t>(*found);
}

std::string JsonField::shown() const {
  if (document_->has_children(index_)) return type() == Type::kList ? "a list" : "an object";
  return is_text() ? in_quotes(spelling()) : std::string(spelling());
}

}  // namespace hccl4py::engine
