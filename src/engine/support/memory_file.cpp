#include "support/memory_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "support/control_groups.h"
#include "support/error.h"

namespace hccl4py::engine {

size_t page_bytes() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

void check_available(uint64_t bytes) {
  if (bytes < kMiB) return;  // Asking costs more than allocating this much.
  if (const uint64_t available = available_memory_bytes(); bytes > available) {
    fail(HCCL_E_MEMORY, "cannot reserve ", bytes, " bytes of shared memory: only ", available,
         " bytes are available");
  }
}

Descriptor create_memory_file(const char* name) {
  return Descriptor::open("create shared memory", [&] { return memfd_create(name, MFD_CLOEXEC); });
}

FileStatus status_of(const Descriptor& file) {
  struct stat status{};
  if (fstat(file.get(), &status) != 0) fail_system(errno, "examine shared memory");
  return {status.st_ino, static_cast<uint64_t>(status.st_size)};
}

void reserve_pages(const Descriptor& file, uint64_t offset, uint64_t bytes) {
  const auto action = [&] { return concat("reserve ", bytes, " bytes of shared memory"); };
  // The kernel enforces the file size limit with a signal, so the limit is checked first.
  rlimit file_limit{};
  getrlimit(RLIMIT_FSIZE, &file_limit);
  if (offset + bytes > file_limit.rlim_cur) fail_system(EFBIG, action());
  // A signal undoes the whole of one fallocate, so a fast timer would starve a long call.
  constexpr uint64_t kStride = 2 * kMiB;
  for (uint64_t done = 0; done < bytes;) {
    const uint64_t stride = std::min(kStride, bytes - done);
    if (fallocate(file.get(), 0, static_cast<off_t>(offset + done), static_cast<off_t>(stride)) ==
        0) {
      done += stride;
    } else if (const int error_number = errno; error_number != EINTR) {
      release_pages(file, offset, done);
      fail_system(error_number, action());
    }
  }
}

void release_pages(const Descriptor& file, uint64_t offset, uint64_t bytes) {
  fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
            static_cast<off_t>(bytes));
}

Mapping::Mapping(const Descriptor& file, uint64_t offset, size_t bytes, int protection)
    : bytes_(bytes) {
  void* address =
      mmap(nullptr, bytes, protection, MAP_SHARED, file.get(), static_cast<off_t>(offset));
  if (address == MAP_FAILED) {
    const int error_number = errno;
    fail_system(error_number, concat("map ", bytes, " bytes of shared memory"));
  }
  data_ = static_cast<std::byte*>(address);
  // A core dump would otherwise allocate every untouched page in order to write it.
  madvise(address, bytes, MADV_DONTDUMP);
}

Mapping::~Mapping() {
  if (data_ != nullptr) munmap(data_, bytes_);
}

}  // namespace hccl4py::engine
