#include "support/environment.h"

#include <charconv>
#include <locale>

#include "support/error.h"

namespace hccl4py::engine {

std::string lowered(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = std::tolower(c, std::locale::classic());
  return lower;
}

std::optional<uint64_t> parse_number(std::string_view text) {
  text = trimmed(text);
  uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

std::optional<uint64_t> parse_size(std::string_view text) {
  const std::string size = lowered(trimmed(text));
  double number = 0;
  const auto [rest, error] = std::from_chars(size.data(), size.data() + size.size(), number);
  const std::string_view unit = trimmed(rest);
  for (const std::string_view prefix : {"", "k", "m", "g"}) {
    const bool is_unit =
        unit == prefix || unit == concat(prefix, "b") || unit == concat(prefix, "ib");
    if (is_unit && error == std::errc() && number >= 0 && number <= 0x1p40)
      return static_cast<uint64_t>(number);
    number *= 1024;
  }
  return std::nullopt;
}

std::optional<std::string> environment_text(const char* name) {
  const std::string_view value = variable(name);
  return value.empty() ? std::nullopt : std::optional(std::string(value));
}

std::optional<uint64_t> environment_number(const char* name, uint64_t least, uint64_t most) {
  const auto text = environment_text(name);
  if (!text) return std::nullopt;
  const auto number = parse_number(*text);
  if (!number || *number < least || *number > most) {
    fail(HCCL_E_PARA, name, " is ", in_quotes(*text), ", but must be a whole number from ", least,
         " to ", most);
  }
  return number;
}

}  // namespace hccl4py::engine
