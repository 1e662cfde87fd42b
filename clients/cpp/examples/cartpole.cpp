// A cart-pole that runs its own loop until the run ends. Usage: cartpole [HOST:PORT]
#include <array>
#include <cmath>
#include <iostream>
#include <random>
#include <rollmq/client.hpp>

// Barto, Sutton and Anderson's task, in SI units, with the constants of Gymnasium's CartPole-v1.
struct CartPole {
  double place, speed, angle, spin;

  std::array<double, 4> obs() const { return {place, speed, angle, spin}; }
  bool has_fallen() const { return std::fabs(place) > 2.4 || std::fabs(angle) > 12 * std::acos(-1.0) / 180; }

  void push(double force) {
    constexpr double gravity = 9.8, pole = 0.1, both = 1.1, arm = 0.5, tick = 0.02;
    double sin = std::sin(angle), cos = std::cos(angle), free = (force + pole * arm * spin * spin * sin) / both;
    double turning = (gravity * sin - cos * free) / (arm * (4.0 / 3 - pole * cos * cos / both));
    place += tick * speed;
    speed += tick * (free - pole * arm * turning * cos / both);
    angle += tick * spin;
    spin += tick * turning;
  }
};

int main(int argc, char** argv) try {
  rollmq::Client client(argc > 1 ? argv[1] : "127.0.0.1:7878");
  std::mt19937 random(std::random_device{}());
  auto nudge = [&] { return std::uniform_real_distribution(-0.05, 0.05)(random); };
  while (true) {
    auto episode = client.start_episode();
    CartPole cart{nudge(), nudge(), nudge(), nudge()};
    for (int step = 0; step < 500 && !cart.has_fallen(); ++step) {
      cart.push(episode.get_action(cart.obs()) == 1 ? 10 : -10);
      episode.add_reward(1);
    }
    episode.end(cart.obs(), !cart.has_fallen());
  }
} catch (const rollmq::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
