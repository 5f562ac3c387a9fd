// Reading a JSON document so that every complaint names the file and the path of the field.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "support/error.h"

namespace hccl4py::engine {

// Throws std::invalid_argument with the place and the reason. Takes linear time.
nlohmann::json parse_json(std::string_view text, bool allow_comments);

class JsonField {
 public:
  struct Rules {
    std::string file;
    HcclResult missing;  // The code for a field that is not there.
    // The one spelling of a number that is taken, if only one is.
    std::optional<nlohmann::json::value_t> numbers;
  };

  JsonField(const nlohmann::json& value, const Rules& rules, std::string path = "$")
      : value_(&value), rules_(&rules), path_(std::move(path)) {}

  // Null counts as absent.
  std::optional<JsonField> find(const char* key) const;
  JsonField at(const char* key) const;
  std::vector<JsonField> items(size_t least, size_t most) const;

  bool is_text() const { return value_->is_string(); }
  std::string text() const;
  uint32_t number(uint32_t least, uint32_t most) const;
  const std::string& path() const { return path_; }

  template <class... Parts>
  [[noreturn]] void refuse(HcclResult code, const Parts&... parts) const {
    fail(code, "rank table ", in_quotes(rules_->file), ": ", path_, " ", parts...);
  }

 private:
  std::string shown() const;

  const nlohmann::json* value_;
  const Rules* rules_;
  std::string path_;
};

}  // namespace hccl4py::engine
