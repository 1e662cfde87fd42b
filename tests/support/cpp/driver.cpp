// Makes the calls that test_cpp_client.py writes to it, one JSON line each, and answers with a line.
// Given an address, it is the client's example instead, so that the slow compilation of the client is done once.
#include <rollmq/client.hpp>

#define main run_example
#include "../../../clients/cpp/examples/cartpole.cpp"
#undef main

using rollmq::Json;

std::optional<rollmq::Client> client;
std::map<std::string, rollmq::Episode> episodes;

Json call(Json a) {
  std::string name = a["call"], id = a.value("episode", ""), agent = a.value("agent", "");
  if (name == "connect") return client.emplace(a["address"], a.value("timeout", 60.0)).spaces();
  if (name == "prove") return rollmq::detail::hexadecimal(rollmq::detail::hmac_sha256(a["token"], a["nonce"]));
  if (name == "has_tls") return rollmq::detail::kHasTls;
  if (name == "start") return episodes.insert_or_assign(id, client->start_episode(a.value("training", true))).first->second.task();
  if (name == "flush") return client->flush(), client->version();
  if (name == "close") return episodes.clear(), client.reset(), nullptr;
  if (name == "drop") return episodes.erase(id);
  auto& episode = episodes.at(id);
  if (name == "act") return episode.get_action(a["obs"], agent, a["mask"]);
  if (name == "acts") return episode.get_actions(a["obs"], a.value("masks", Json::object()));
  if (name == "stale") return episode.is_stale();
  if (name == "nan") return episode.get_action(std::vector<double>{NAN, 0});
  if (name == "log") episode.log_action(a["obs"], a["action"], agent, a["mask"], a["logp"].get<double>());
  if (name == "reward")
    for (int left = a.value("times", 1); left; --left) episode.add_reward(a.value("reward", NAN), agent);
  if (name == "end_agent") episode.end_agent(agent, a["obs"], a.value("truncated", false));
  if (name == "end") episode.end(a["obs"], a.value("truncated", false));
  return nullptr;
}

int main(int argc, char** argv) {
  if (argc > 1) return run_example(argc, argv);
  for (std::string line; std::getline(std::cin, line);) {
    Json answer;
    try {
      answer["value"] = call(Json::parse(line));
    } catch (const rollmq::Error& error) {
      bool usage = dynamic_cast<const rollmq::UsageError*>(&error), late = dynamic_cast<const rollmq::Timeout*>(&error);
      answer = {{"kind", usage ? "UsageError" : late ? "Timeout" : "Error"}, {"message", error.what()}};
    }
    std::cout << answer << std::endl;
  }
}
