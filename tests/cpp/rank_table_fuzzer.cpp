// Any text must give a table or an Error, whichever chip reads it.
#include <cstdlib>

#include "rank_table/rank_table.h"
#include "support/error.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace hccl4py::engine;
  for (const Chip chip : {Chip::kNone, Chip::kA2, Chip::kA3, Chip::k950}) {
    try {
      const auto table =
          parse_rank_table({reinterpret_cast<const char*>(data), size}, "fuzzed.json", chip);
      if (table && (table->ranks.empty() || table->server_count() > table->ranks.size()))
        std::abort();
    } catch (const Error& error) {
      if (std::string_view(error.what()).find("fuzzed.json") == std::string_view::npos)
        std::abort();
    }
  }
  return 0;
}
