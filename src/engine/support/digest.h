// A 128-bit digest for names and checksums. It resists accidents, not adversaries.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace hccl4py::engine {

struct Digest {
  std::array<uint64_t, 2> words{0x243F6A8885A308D3, 0x13198A2E03707344};

  static Digest random();

  Digest& add(uint64_t value) {
    words[0] = mix(words[0] ^ value);
    words[1] = mix(words[1] + words[0]) ^ value;
    return *this;
  }

  Digest& add(std::string_view text) {
    for (const char c : text) add(static_cast<unsigned char>(c));
    return add(text.size());
  }

  Digest& add(const Digest& other) { return add(other.words[0]).add(other.words[1]); }

  std::string hex() const;
  auto operator<=>(const Digest&) const = default;

 private:
  // The SplitMix64 finaliser.
  static uint64_t mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    return x ^ (x >> 31);
  }
};

}  // namespace hccl4py::engine
