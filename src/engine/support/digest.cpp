#include "support/digest.h"

#include <sys/random.h>

#include <iomanip>

#include "support/error.h"

namespace hccl4py::engine {

Digest Digest::random() {
  Digest digest;
  if (getentropy(digest.words.data(), sizeof digest.words) != 0) {
    fail_system(errno, "get random bytes");
  }
  return digest;
}

std::string Digest::hex() const {
  return concat(std::hex, std::setfill('0'), std::setw(16), words[0], std::setw(16), words[1]);
}

}  // namespace hccl4py::engine
