// HMAC-SHA-256 (RFC 2104, FIPS 180-4), by which ranks prove that they know a secret.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace hccl4py::engine {

using Mac = std::array<uint8_t, 32>;

Mac hmac(std::string_view key, std::string_view message);

// Takes the same time wherever they differ.
bool are_equal(const Mac& first, const Mac& second);

}  // namespace hccl4py::engine
