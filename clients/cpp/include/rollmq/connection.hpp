// A TCP connection that carries rollmq's messages: a length of 8 digits, then JSON. Users include client.hpp.
#pragma once

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <memory>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>

namespace rollmq {

using Json = nlohmann::json;

struct Error : std::runtime_error {
  using runtime_error::runtime_error;
};
// The call changed nothing, and the client goes on working.
struct UsageError : Error {
  using Error::Error;
};
// The same call can be made again, and makes no second row.
struct Timeout : Error {
  using Error::Error;
};

namespace detail {

using Clock = std::chrono::steady_clock;

// Connecting again may help.
struct ConnectionLost : std::runtime_error {
  using runtime_error::runtime_error;
};

class Connection {
 public:
  explicit Connection(const std::string& address) : address_(address) {
    auto colon = address.rfind(':');
    port_ = colon == std::string::npos ? "" : address.substr(colon + 1);
    if (colon == 0 || port_.size() > 5 || !is_number(port_) || std::stoi(port_) > 65535)
      throw UsageError("The address is HOST:PORT, such as 127.0.0.1:7878, not '" + address + "'.");
    host_ = address.front() == '[' ? address.substr(1, colon - 2) : address.substr(0, colon);
  }
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() { close(); }

  const std::string& address() const { return address_; }
  bool is_open() const { return socket_ >= 0; }

  void close() {
    if (is_open()) ::close(socket_);
    socket_ = -1;
  }

  void open(Clock::time_point deadline) {
    addrinfo hints{}, *found = nullptr;
    hints.ai_socktype = SOCK_STREAM;
    if (int code = getaddrinfo(host_.c_str(), port_.c_str(), &hints, &found)) throw ConnectionLost(gai_strerror(code));
    std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
    int error = 0;
    for (; found; found = found->ai_next) {
      if (!(error = connect(*found, deadline))) return;
      close();
    }
    throw ConnectionLost(std::strerror(error));
  }

  // After an exception half a message may be under way, so the caller closes the connection.
  Json request(const std::string& body, Clock::time_point deadline) {
    auto length = std::to_string(body.size());
    write(std::string(8 - length.size(), '0') + length + body, deadline);
    auto header = read(8, deadline);
    auto reply = is_number(header) ? Json::parse(read(std::stoul(header), deadline), nullptr, false) : Json();
    if (!reply.contains("type")) throw Error("What answers at " + address_ + " is not a rollmq gateway.");
    if (reply["type"] == "ERROR")
      throw Error("The gateway at " + address_ + " refused this client: " + reply.value("message", "") + ".");
    return reply;
  }

 private:
  static bool is_number(const std::string& text) {
    return !text.empty() && text.find_first_not_of("0123456789") == std::string::npos;
  }

  int connect(const addrinfo& where, Clock::time_point deadline) {
    int on = 1, error = 0;
    socklen_t size = sizeof error;
    if ((socket_ = socket(where.ai_family, SOCK_STREAM, 0)) < 0) return errno;
    fcntl(socket_, F_SETFD, FD_CLOEXEC);
    fcntl(socket_, F_SETFL, O_NONBLOCK);
    setsockopt(socket_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (::connect(socket_, where.ai_addr, where.ai_addrlen) && errno != EINPROGRESS) return errno;
    await(POLLOUT, deadline);
    return getsockopt(socket_, SOL_SOCKET, SO_ERROR, &error, &size) ? errno : error;
  }

  void await(short event, Clock::time_point deadline) {
    for (pollfd watched{socket_, event, 0};;) {
      auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
      if (poll(&watched, 1, static_cast<int>(std::clamp<long long>(left, 0, 60000))) > 0) return;
      if (left <= 0) throw ConnectionLost("it waits for its learner's first policy, and under --lag 0 for each update");
    }
  }

  // The bytes that a call of send or recv moved, after waiting if it could move none.
  size_t moved(ssize_t count, short event, Clock::time_point deadline) {
    if (count > 0) return static_cast<size_t>(count);
    if (count == 0) throw ConnectionLost("it closed the connection");
    if (errno != EAGAIN && errno != EINTR) throw ConnectionLost(std::strerror(errno));
    await(event, deadline);
    return 0;
  }

  void write(const std::string& data, Clock::time_point deadline) {
    for (size_t done = 0; done < data.size();)
      done += moved(send(socket_, &data[done], data.size() - done, MSG_NOSIGNAL), POLLOUT, deadline);
  }

  std::string read(size_t count, Clock::time_point deadline) {
    std::string data(count, '\0');
    for (size_t done = 0; done < count;) done += moved(recv(socket_, &data[done], count - done, 0), POLLIN, deadline);
    return data;
  }

  std::string address_, host_, port_;
  int socket_ = -1;
};

}  // namespace detail
}  // namespace rollmq
