#include "support/hmac.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <string>
#include <vector>

namespace hccl4py::engine {
namespace {

constexpr size_t kBlockBytes = 64;
using State = std::array<uint32_t, 8>;

// The standard's constants: the fractions of the square roots and cube roots of the first primes.
struct Constants {
  Constants() {
    const auto fraction = [](double root) {
      return static_cast<uint32_t>(std::ldexp(root - std::floor(root), 32));
    };
    std::vector<int> primes;
    for (int number = 2; primes.size() < rounds.size(); ++number) {
      if (std::ranges::none_of(primes, [&](int prime) { return number % prime == 0; }))
        primes.push_back(number);
    }
    for (size_t i = 0; i < initial.size(); ++i) initial[i] = fraction(std::sqrt(primes[i]));
    for (size_t i = 0; i < rounds.size(); ++i) rounds[i] = fraction(std::cbrt(primes[i]));
  }

  State initial{};
  std::array<uint32_t, 64> rounds{};
};

void compress(State& state, std::string_view block, const Constants& constants) {
  using std::rotr;
  std::array<uint32_t, 64> words{};
  for (size_t i = 0; i < kBlockBytes; ++i)
    words[i / 4] = words[i / 4] << 8 | static_cast<uint8_t>(block[i]);
  for (size_t i = 16; i < words.size(); ++i) {
    const uint32_t older = words[i - 15];
    const uint32_t newer = words[i - 2];
    words[i] = words[i - 16] + (rotr(older, 7) ^ rotr(older, 18) ^ older >> 3) + words[i - 7] +
               (rotr(newer, 17) ^ rotr(newer, 19) ^ newer >> 10);
  }
  State working = state;
  for (size_t i = 0; i < words.size(); ++i) {
    const auto [a, b, c, d, e, f, g, h] = working;
    const uint32_t first = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) +
                           constants.rounds[i] + words[i];
    const uint32_t second =
        (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    working = {first + second, a, b, c, d + first, e, f, g};
  }
  for (size_t i = 0; i < state.size(); ++i) state[i] += working[i];
}

std::string sha256(std::string message) {
  static const Constants kConstants;
  const uint64_t bits = message.size() * 8;
  message += '\x80';
  while (message.size() % kBlockBytes != kBlockBytes - sizeof bits) message += '\0';
  for (int shift = 56; shift >= 0; shift -= 8) message += static_cast<char>(bits >> shift);
  State state = kConstants.initial;
  for (size_t at = 0; at < message.size(); at += kBlockBytes)
    compress(state, std::string_view(message).substr(at), kConstants);
  std::string digest;
  for (const uint32_t word : state) {
    for (int shift = 24; shift >= 0; shift -= 8) digest += static_cast<char>(word >> shift);
  }
  return digest;
}

}  // namespace

Mac hmac(std::string_view key, std::string_view message) {
  const auto keyed = [&](char pad, std::string_view text) {
    std::string block = key.size() > kBlockBytes ? sha256(std::string(key)) : std::string(key);
    block.resize(kBlockBytes);
    for (char& byte : block) byte = static_cast<char>(byte ^ pad);
    return sha256(block.append(text));
  };
  Mac mac{};
  std::ranges::copy(keyed(0x5c, keyed(0x36, message)), mac.begin());
  return mac;
}

bool are_equal(const Mac& first, const Mac& second) {
  unsigned difference = 0;
  for (size_t i = 0; i < first.size(); ++i) difference |= first[i] ^ second[i];
  return difference == 0;
}

}  // namespace hccl4py::engine
