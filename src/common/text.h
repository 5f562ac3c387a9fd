#pragma once

#include <cstdlib>
#include <string_view>

namespace hccl4py {

// Without the space around it, and without the byte-order mark of a file that it came from.
inline std::string_view trimmed(std::string_view text) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  const size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(" \t\r\n") + 1 - first);
}

// An environment variable, trimmed; empty if it is not set.
inline std::string_view variable(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? trimmed(value) : std::string_view();
}

}  // namespace hccl4py
