// Reading a JSON document so that every complaint names the file and the path of the field.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "rank_table/json_document.h"
#include "support/error.h"

namespace hccl4py::engine {

class JsonField {
 public:
  using Type = JsonDocument::Type;

  struct Rules {
    std::string file;
    HcclResult missing;  // The code for a field that is not there.
    // If set, the only JSON type that a number may have.
    std::optional<Type> numbers;
  };

  JsonField(const JsonDocument& document, const Rules& rules)
      : document_(&document), rules_(&rules) {}

  // Null counts as absent.
  std::optional<JsonField> find(const char* key) const;
  JsonField at(const char* key) const;
  std::vector<JsonField> items(size_t least, size_t most) const;

  bool is_text() const { return type() == Type::kString; }
  // Without the space around it.
  std::string text() const;
  bool has_stray_space() const { return text() != spelling(); }
  uint32_t number(uint32_t least, uint32_t most) const;
  const std::string& path() const { return path_; }

  template <class... Parts>
  [[noreturn]] void refuse(HcclResult code, const Parts&... parts) const {
    fail(code, "rank table ", in_quotes(rules_->file), ": ", path_, " ", parts...);
  }

 private:
  Type type() const { return document_->type(index_); }
  std::string_view spelling() const { return document_->text(index_); }
  JsonField child(JsonDocument::Index index, const std::string& step) const;
  std::string shown() const;

  const JsonDocument* document_;
  const Rules* rules_;
  JsonDocument::Index index_ = 0;
  std::string path_ = "$";
};

}  // namespace hccl4py::engine
