"""A BlueSky plugin. Aircraft enter a round sector, and a rollmq run steers each to its exit, clear of the others."""

import itertools
from dataclasses import dataclass

import numpy as np
from bluesky import core, sim, stack, traf

import rollmq

# Places are complex numbers of nautical miles: north is real and east imaginary, so that an angle is a heading.
RADIUS, EXIT, SEPARATION = 20, 3, 3
AIRCRAFT, TICK_SECONDS, LONGEST_SECONDS = 6, 15, 900
TURNS = (-30, -10, 0, 10, 30)


def init_plugin():
    Steering()
    return {"plugin_name": "STEERING", "plugin_type": "sim"}


@dataclass
class Flight:
    exit: complex
    distance: float
    entered: float
    earned: float = 0.0


class Steering(core.Entity):
    def __init__(self):
        super().__init__()
        self.client = self.episode = None
        self.flights, self.returns = {}, []
        self.numbers, self.random = itertools.count(), np.random.default_rng()

    @stack.command
    def steer(self, address: "word", training: "onoff" = True):  # noqa: F821
        """STEER HOST:PORT [ON/OFF] empties the sector and starts an episode. With OFF it makes no rows."""
        self.client = self.client or rollmq.Client(address)
        if self.episode:
            self.client.end_episode(self.episode, self.observe(), truncated=True)
        for name in list(self.flights):
            self.remove(name)
        self.episode, self.returns = self.client.start_episode(training=training), []
        sim.op()

    @core.timed_function(name="steering", dt=TICK_SECONDS)
    def tick(self):
        if not self.episode:
            return
        for name, obs in self.observe().items():
            self.score(name, obs)
        if len(self.flights) < AIRCRAFT:
            self.admit()
        for name, action in self.client.get_actions(self.episode, self.observe()).items():
            stack.stack(f"HDG {name} {(traf.hdg[traf.id.index(name)] + TURNS[action]) % 360:.1f}")

    def admit(self):
        side, across, astray = self.random.uniform([-np.pi, -1, -1], [np.pi, 1, 1])
        entry, exit = (RADIUS - 2) * np.exp(1j * side), -RADIUS * np.exp(1j * (side + across))
        name, heading = f"RM{next(self.numbers)}", np.degrees(side + np.pi + astray) % 360
        traf.cre(name, "A320", entry.real / 60, entry.imag / 60, heading, 3000.0, 130.0)  # on the equator; SI units
        self.flights[name] = Flight(exit, abs(exit - entry), sim.simt)

    def remove(self, name):
        # Indices shift as aircraft leave. For an unknown name id2idx gives -1, which would delete the last aircraft.
        if name in traf.id:
            traf.delete(traf.id.index(name))
        return self.flights.pop(name)

    def observe(self):
        """As seen from each cockpit: the way to the exit, and the nearest aircraft's place and course."""
        places, courses, seen = 60 * (traf.lat + 1j * traf.lon), np.exp(1j * np.radians(traf.hdg)), {}
        for own, name in enumerate(traf.id):
            if name in self.flights:
                way, others = (self.flights[name].exit - places[own]) / courses[own], places - places[own]
                others[own] = 2 * RADIUS  # what it sees when it is alone
                near = np.abs(others).argmin()
                parts = way / abs(way), others[near] / courses[own], courses[near] / courses[own]
                seen[name] = [abs(way), *(axis for part in parts for axis in (part.real, part.imag))]
        return seen

    def score(self, name, obs):
        flight, own = self.flights[name], traf.id.index(name)
        arrived, strayed = obs[0] < EXIT, 60 * np.hypot(traf.lat[own], traf.lon[own]) > RADIUS + EXIT
        reward = (flight.distance - obs[0]) / RADIUS + arrived - strayed - 0.2 * (np.hypot(*obs[3:5]) < SEPARATION)
        flight.distance, flight.earned = obs[0], flight.earned + reward
        self.client.add_reward(self.episode, reward, agent=name)
        if arrived or strayed or sim.simt - flight.entered > LONGEST_SECONDS:
            self.client.end_agent(self.episode, name, obs, truncated=not (arrived or strayed))
            self.returns.append(self.remove(name).earned)
