#include "rendezvous/secret.h"

#include <fcntl.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <system_error>

#include "rendezvous/frames.h"
#include "support/environment.h"
#include "support/hmac.h"
#include "support/process.h"

namespace hccl4py::engine {
namespace {

constexpr size_t kMostKeyBytes = 4096;
constexpr const char* kOtherWay = "or set HCCL4PY_SECRET to the same text on every rank";

std::string home_directory() {
  if (const auto home = environment_text("HOME")) return *home;
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4096> strings{};
  getpwuid_r(geteuid(), &entry, strings.data(), strings.size(), &found);
  if (found == nullptr)
    fail(HCCL_E_PARA, "the job spans machines, and needs a key file; set HOME, ", kOtherWay);
  return found->pw_dir;
}

[[noreturn]] void fail_on_file(const char* action, const std::string& path, int error_number) {
  fail(HCCL_E_OPEN_FILE_FAILURE, "the job spans machines, but the key file ", in_quotes(path),
       " cannot be ", action, ": ", std::generic_category().message(error_number), "; mend that, ",
       kOtherWay);
}

// Ranks on many machines may do this at once in a shared home. A link is atomic even over NFS, so
// one key wins, and nobody reads half of it.
void create_key(const std::string& directory, const std::string& path) {
  if (mkdir(directory.c_str(), 0700) != 0 && errno != EEXIST) fail_on_file("made", path, errno);
  const std::string key = "hccl4py-key-1:" + Digest::random().hex() + Digest::random().hex() + "\n";
  std::string draft = path + ".XXXXXX";
  const Descriptor file = Descriptor::try_open([&] { return mkostemp(draft.data(), O_CLOEXEC); });
  if (!file) fail_on_file("made", path, errno);
  errno = ENOSPC;  // A short write sets none.
  const bool exists = write(file.get(), key.data(), key.size()) == std::ssize(key) &&
                      fsync(file.get()) == 0 &&
                      (link(draft.c_str(), path.c_str()) == 0 || errno == EEXIST);
  const int error_number = errno;
  unlink(draft.c_str());
  if (!exists) fail_on_file("made", path, error_number);
}

std::string read_key(const std::string& path) {
  const Descriptor file =
      Descriptor::try_open([&] { return open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK); });
  struct stat status{};
  if (!file || fstat(file.get(), &status) != 0) fail_on_file("read", path, errno);
  std::string text(kMostKeyBytes + 1, '\0');
  const ssize_t bytes = read(file.get(), text.data(), text.size());
  if (bytes < 0) fail_on_file("read", path, errno);
  if ((status.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    fail(HCCL_E_PARA, "the key file ", in_quotes(path),
         " is open to other users; run chmod 600 on it, ", kOtherWay);
  }
  text.resize(static_cast<size_t>(bytes));
  if (trimmed(text).empty() || text.size() > kMostKeyBytes || text.find('\0') != text.npos) {
    fail(HCCL_E_PARA, "the key file ", in_quotes(path), " must hold 1 to ", kMostKeyBytes,
         " bytes of UTF-8 text; copy it again from rank 0's machine, or delete it there");
  }
  return std::string(trimmed(text));
}

}  // namespace

Digest Secret::token_for(const Digest& seed) const {
  const Mac mac = hmac(value, concat("token ", to_bytes(seed)));
  return from_bytes<Digest>(to_bytes(mac).substr(0, sizeof(Digest)));
}

Secret load_secret() {
  if (const auto value = environment_text("HCCL4PY_SECRET"))
    return {*value, "This rank's is HCCL4PY_SECRET; set that to the same text on every rank"};
  const std::string directory = home_directory() + "/.hccl4py";
  const std::string path = directory + "/key";
  if (access(path.c_str(), F_OK) != 0 && errno == ENOENT) create_key(directory, path);
  return {read_key(path), concat("This rank's is the key file ", in_quotes(path),
                                 "; copy that file from rank 0's machine, ", kOtherWay)};
}

}  // namespace hccl4py::engine
