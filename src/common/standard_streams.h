#pragma once

#include <fcntl.h>
#include <unistd.h>

namespace hccl4py {

// A daemon may have closed descriptors 0 to 2. Shared memory or a socket would then get one of
// those numbers, and any line that is printed would be written into that memory or socket. So
// /dev/null fills each closed descriptor.
inline void fill_standard_streams() {
  for (int number = STDIN_FILENO; number <= STDERR_FILENO; ++number) {
    if (fcntl(number, F_GETFD) >= 0) continue;
    // Another thread may have taken the number meanwhile.
    if (const int opened = open("/dev/null", O_RDWR | O_CLOEXEC); opened > STDERR_FILENO)
      close(opened);
  }
}

}  // namespace hccl4py
