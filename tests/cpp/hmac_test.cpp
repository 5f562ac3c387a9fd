#include "support/hmac.h"

#include <gtest/gtest.h>

#include <iomanip>
#include <tuple>

#include "support/error.h"

namespace hccl4py::engine {
namespace {

std::string pattern(size_t bytes) {
  std::string text;
  for (size_t i = 0; i < bytes; ++i) text += static_cast<char>(i * 7 + 1);
  return text;
}

// The expected values are from Python's hmac module. The lengths lie around the block's limits.
TEST(Hmac, MatchesAnotherImplementation) {
  const std::vector<std::tuple<size_t, size_t, std::string>> cases{
      {0, 0, "b613679a0814d9ec772f95d778c35fc5ff1697c493715653c6c712144292c5ad"},
      {20, 8, "13bd30ca5d967fa656235d43a552789dc2ad914526381bb8e420a5e9c2e4c042"},
      {64, 55, "9069fd80ff19b7538e5add6713a4706fcd839889dfaacc8daec29ed8e3110df1"},
      {65, 56, "ab9cc6b357d01f1216fec63661fd1d534eacf818e11deacfe6fba6b0d8e04798"},
      {131, 119, "a269df4b84bfb86a83b6147c6b69ad6a023129d391995f440234452fb0c22438"},
      {3, 1000, "df4796aaee1c1451c529539789b0c5a42e367d5495afbf2b4277666b0b6231d7"},
  };
  for (const auto& [key_bytes, message_bytes, expected] : cases) {
    std::string hex;
    for (const unsigned byte : hmac(pattern(key_bytes), pattern(message_bytes)))
      hex += concat(std::hex, std::setfill('0'), std::setw(2), byte);
    EXPECT_EQ(hex, expected);
  }
}

}  // namespace
}  // namespace hccl4py::engine
