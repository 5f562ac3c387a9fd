#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "text.h"

namespace hccl4py::engine {

std::string lowered(std::string_view text);

// Decimal digits and nothing else, apart from space around them.
std::optional<uint64_t> parse_number(std::string_view text);

// Bytes, up to 1 TiB, from a text such as "4096", "512M", "1.5G" or "64 GiB". K is 1024.
std::optional<uint64_t> parse_size(std::string_view text);

// A variable that is empty counts as not set.
std::optional<std::string> environment_text(const char* name);

// Fails with PARA, naming the variable, unless it is a whole number in [least, most].
std::optional<uint64_t> environment_number(const char* name, uint64_t least, uint64_t most);

}  // namespace hccl4py::engine
