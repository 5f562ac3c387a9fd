// The secret that ranks on different machines prove to one another.
//
// The key file is a stored format: its whole text, less a byte-order mark and the space around it,
// is the secret. So a copy of the file and HCCL4PY_SECRET=$(cat FILE) mean the same.
#pragma once

#include <string>

#include "support/digest.h"

namespace hccl4py::engine {

struct Secret {
  std::string value;
  // For a rank that has been refused: where its secret came from, and what to do.
  std::string advice;

  // A token that only those who have this secret can work out from `seed`.
  Digest token_for(const Digest& seed) const;
};

// HCCL4PY_SECRET, or else the user's key file, which is made if there is none.
Secret load_secret();

}  // namespace hccl4py::engine
