#include "sockets.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include <fstream>
#include <string>

namespace hccl4py::engine {

std::vector<int> sockets_watched_by(int descriptor) {
  struct stat status{};
  if (fstat(descriptor, &status) == 0 && S_ISSOCK(status.st_mode)) return {descriptor};
  std::vector<int> sockets;
  std::ifstream facts("/proc/self/fdinfo/" + std::to_string(descriptor));
  int watched = 0;
  for (std::string word; facts >> word;) {
    if (word != "tfd:" || !(facts >> watched)) continue;
    for (const int socket : sockets_watched_by(watched)) sockets.push_back(socket);
  }
  return sockets;
}

bool has_unacknowledged_data(int socket) {
  tcp_info connection{};
  socklen_t length = sizeof connection;
  int bytes = 0;
  return getsockopt(socket, IPPROTO_TCP, TCP_INFO, &connection, &length) == 0 &&
         connection.tcpi_state == TCP_ESTABLISHED && ioctl(socket, SIOCOUTQ, &bytes) == 0 &&
         bytes != 0;
}

}  // namespace hccl4py::engine
