// Brings events to the gateway once each, across timeouts and restarts. Users include client.hpp.
#pragma once

#include <deque>
#include <iostream>
#include <map>
#include <optional>
#include <random>
#include <thread>
#include <vector>

#include "rollmq/connection.hpp"

namespace rollmq::detail {

struct Posted {
  std::string text;
  bool awaited;
  bool is_step;  // a gateway that is gone may have passed it on, so the next one does not get it
  std::optional<Json> result;
};
using Post = std::vector<std::shared_ptr<Posted>>;

class RequestQueue {
 public:
  static constexpr size_t kMaxEvents = 4096, kEnvelope = 100;

  Json welcome;
  long long version = -1, flush_epoch = -1;
  std::map<std::string, Json> running;  // by episode, the event that tells a new gateway of it

  RequestQueue(const std::string& address, double timeout, const std::string& token)
      : connection_(address), timeout_(timeout) {
    if (!(timeout > 0 && timeout <= 1e9)) throw UsageError("The timeout is a number of seconds above 0.");
    std::random_device random;
    std::string name;
    while (name.size() < 32) name += "0123456789abcdef"[random() % 16];
    hello_ = dump({{"type", "HELLO"}, {"protocol", 1}, {"client", name}, {"token", token}});
    retrying(after(timeout), [] {});
  }

  ~RequestQueue() {
    try {
      if (!queue_.empty()) flush(2.0);
    } catch (const std::exception&) {  // the run has ended, and wants them no more
    }
  }

  // All of them or none.
  Post make(const std::vector<Json>& events, bool awaited) const {
    Post post;
    for (const auto& event : events) {
      bool is_step = event["do"] == "reward" || event.contains("action");
      post.push_back(std::make_shared<Posted>(Posted{dump(event), awaited, is_step, {}}));
      if (post.back()->text.size() + kEnvelope >= welcome["max_bytes"])
        throw UsageError("A step is over the limit of " + welcome["max_bytes"].dump() + " bytes. Check its shape.");
    }
    return post;
  }

  void queue(const Post& post) { queue_.insert(queue_.end(), post.begin(), post.end()); }

  void wait(const Post& post) {
    auto deadline = after(timeout_);
    for (const auto& one : post)
      while (!one->result) retrying(deadline, [&] { send(deadline); });
  }

  void flush(double seconds = 0) {
    auto deadline = after(seconds > 0 ? seconds : timeout_);
    do retrying(deadline, [&] { send(deadline); });
    while (!queue_.empty());
  }

 private:
  static Clock::time_point after(double seconds) {
    return Clock::now() + std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
  }

  static std::string dump(const Json& value) try {
    return value.dump();
  } catch (const Json::type_error&) {
    throw UsageError("Names and keys must be UTF-8.");
  }

  template <class Action>
  void retrying(Clock::time_point deadline, Action action) {
    constexpr std::chrono::milliseconds pause(100);
    while (true) try {
        if (!connection_.is_open()) {
          connection_.open(deadline);
          accept_welcome(connection_.request(hello_, deadline));
        }
        return action();
      } catch (const ConnectionLost& lost) {
        connection_.close();
        if (Clock::now() + pause >= deadline)
          throw Timeout("No answer from a gateway at " + connection_.address() + " within the client's timeout: " +
                        lost.what() + ". Is this the --listen of a running `rollmq train --external`?");
        std::this_thread::sleep_for(pause);
      } catch (...) {
        connection_.close();
        throw;
      }
  }

  void accept_welcome(Json other) {
    if (!welcome.is_null() && other["gateway"] != welcome["gateway"]) {
      if (other["spaces"] != welcome["spaces"] || other["agent_policies"] != welcome["agent_policies"])
        throw Error("The run at " + connection_.address() + " now has other spaces. Make a new Client.");
      std::deque<std::shared_ptr<Posted>> kept;
      // A start that is not awaited is one of these, so it counts as a step and is made anew each time.
      for (const auto& [id, start] : running)
        kept.push_back(std::make_shared<Posted>(Posted{dump(start), false, true, {}}));
      for (const auto& one : queue_)
        if (one->is_step)
          one->result = Json::object();
        else
          kept.push_back(one);
      queue_ = std::move(kept);
      in_flight_.reset();
    }
    welcome = std::move(other);
  }

  void send(Clock::time_point deadline) {
    if (!in_flight_) {
      size_t count = 0, bytes = kEnvelope, most = welcome["max_bytes"];
      while (count < std::min(queue_.size(), kMaxEvents) && (bytes += queue_[count]->text.size() + 1) <= most) ++count;
      in_flight_ = count;
      ++number_;
    }
    auto body = R"({"type":"EVENTS","number":)" + std::to_string(number_) + R"(,"events":[)";
    for (size_t index = 0; index < *in_flight_; ++index) body.append(index ? "," : "").append(queue_[index]->text);
    auto reply = connection_.request(body + "]}", deadline);
    if (reply["results"].size() != *in_flight_)
      throw Error("What answers at " + connection_.address() + " is not a rollmq gateway.");
    version = reply["version"];
    flush_epoch = reply["era"];
    for (auto& result : reply["results"]) {
      if (result.contains("error") && !queue_.front()->awaited)
        std::cerr << "rollmq: the gateway refused " << queue_.front()->text << ": " << result["error"] << '\n';
      queue_.front()->result = std::move(result);
      queue_.pop_front();
    }
    in_flight_.reset();
  }

  Connection connection_;
  double timeout_;
  std::string hello_;
  std::deque<std::shared_ptr<Posted>> queue_;
  std::optional<size_t> in_flight_;  // how many of the queue's first events the unanswered request holds
  long long number_ = 0;
};

}  // namespace rollmq::detail
