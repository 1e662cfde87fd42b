// A TCP socket with deadlines. All that differs between POSIX and Windows is here. Users include client.hpp.
#pragma once

#ifdef _WIN32
#ifndef NOMINMAX
#define NOMINMAX  // or the macros of windows.h would break std::min and std::max
#endif
#include <winsock2.h>
#include <ws2tcpip.h>
#ifdef _MSC_VER
#pragma comment(lib, "ws2_32")
#endif
#else
#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <cerrno>
#include <memory>
#include <string>
#include <system_error>

#include "rollmq/errors.hpp"

namespace rollmq::detail {

namespace os {

#ifdef _WIN32

using Handle = SOCKET;
using Length = int;
constexpr Handle kClosed = INVALID_SOCKET;
constexpr int kSendFlags = 0;

inline void start() {
  static WSADATA data;
  static const int error = WSAStartup(MAKEWORD(2, 2), &data);
  if (error) throw Error("Winsock does not start: " + std::system_category().message(error));
}
inline int last_error() { return WSAGetLastError(); }
inline bool must_wait(int error) { return error == WSAEWOULDBLOCK || error == WSAEINTR; }
inline std::string lookup_error(int code) { return std::system_category().message(code); }
inline void close(Handle socket) { closesocket(socket); }

inline void prepare(Handle socket) {
  u_long on = 1;
  ioctlsocket(socket, FIONBIO, &on);
  SetHandleInformation(reinterpret_cast<HANDLE>(socket), HANDLE_FLAG_INHERIT, 0);
}

// WSAPoll misses a refused connection on older releases of Windows.
inline bool is_ready(Handle socket, bool to_write, int milliseconds) {
  fd_set wanted{1, {socket}}, failed{1, {socket}};
  timeval time{milliseconds / 1000, milliseconds % 1000 * 1000};
  return select(0, to_write ? nullptr : &wanted, to_write ? &wanted : nullptr, &failed, &time) > 0;
}

#else

using Handle = int;
using Length = size_t;
constexpr Handle kClosed = -1;
#ifdef MSG_NOSIGNAL
constexpr int kSendFlags = MSG_NOSIGNAL;
#else
constexpr int kSendFlags = 0;
#endif

inline void start() {}
inline int last_error() { return errno; }
inline bool must_wait(int error) { return error == EAGAIN || error == EINPROGRESS || error == EINTR; }
inline std::string lookup_error(int code) { return gai_strerror(code); }
inline void close(Handle socket) { ::close(socket); }

inline void prepare(Handle socket) {
  fcntl(socket, F_SETFD, FD_CLOEXEC);
  fcntl(socket, F_SETFL, O_NONBLOCK);
#ifdef SO_NOSIGPIPE
  int on = 1;
  setsockopt(socket, SOL_SOCKET, SO_NOSIGPIPE, &on, sizeof on);
#endif
}

inline bool is_ready(Handle socket, bool to_write, int milliseconds) {
  pollfd watched{socket, static_cast<short>(to_write ? POLLOUT : POLLIN), 0};
  return poll(&watched, 1, milliseconds) > 0;
}

#endif

}  // namespace os

class Socket {
 public:
  Socket() = default;
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket() { close(); }

  bool is_open() const { return handle_ != os::kClosed; }

  void close() {
    if (is_open()) os::close(handle_);
    handle_ = os::kClosed;
  }

  void open(const std::string& host, const std::string& port, Clock::time_point deadline) {
    os::start();
    addrinfo hints{}, *found = nullptr;
    hints.ai_socktype = SOCK_STREAM;
    if (int code = getaddrinfo(host.c_str(), port.c_str(), &hints, &found))
      throw ConnectionLost(os::lookup_error(code));
    std::shared_ptr<addrinfo> owner(found, [](addrinfo* list) { freeaddrinfo(list); });
    int error = 0;
    for (; found; found = found->ai_next) {
      if (!(error = connect(*found, deadline))) return;
      close();
    }
    throw ConnectionLost(std::system_category().message(error));
  }

  void write(const std::string& data, Clock::time_point deadline) {
    for (size_t done = 0; done < data.size();) {
      auto count = send(handle_, &data[done], static_cast<os::Length>(data.size() - done), os::kSendFlags);
      done += moved(count, true, deadline);
    }
  }

  // At least one byte.
  std::string read(Clock::time_point deadline) {
    char data[16384];
    size_t count = 0;
    for (await(false, deadline); !count;) count = moved(recv(handle_, data, sizeof data, 0), false, deadline);
    return {data, count};
  }

 private:
  int connect(const addrinfo& where, Clock::time_point deadline) {
    int on = 1, error = 0;
    socklen_t size = sizeof error;
    if ((handle_ = socket(where.ai_family, SOCK_STREAM, 0)) == os::kClosed) return os::last_error();
    os::prepare(handle_);
    setsockopt(handle_, IPPROTO_TCP, TCP_NODELAY, reinterpret_cast<const char*>(&on), sizeof on);
    if (::connect(handle_, where.ai_addr, static_cast<socklen_t>(where.ai_addrlen)) &&
        !os::must_wait(os::last_error()))
      return os::last_error();
    await(true, deadline);
    bool failed = getsockopt(handle_, SOL_SOCKET, SO_ERROR, reinterpret_cast<char*>(&error), &size) != 0;
    return failed ? os::last_error() : error;
  }

  void await(bool to_write, Clock::time_point deadline) {
    while (true) {
      auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
      if (os::is_ready(handle_, to_write, static_cast<int>(std::clamp<long long>(left, 0, 60000)))) return;
      if (left <= 0)
        throw ConnectionLost(
            "it waits for its learner's first policy, and under --lag 0 or --pace-clients for each update");
    }
  }

  // The bytes that a call of send or recv moved, after waiting if it could move none.
  size_t moved(long long count, bool to_write, Clock::time_point deadline) {
    if (count > 0) return static_cast<size_t>(count);
    if (count == 0) throw ConnectionLost("it closed the connection");
    if (int error = os::last_error(); !os::must_wait(error))
      throw ConnectionLost(std::system_category().message(error));
    await(to_write, deadline);
    return 0;
  }

  os::Handle handle_ = os::kClosed;
};

}  // namespace rollmq::detail
