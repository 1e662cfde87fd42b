"""Clients that number their steps, under deaths of gateways and losses of messages, in memory."""

import contextlib
import random

import numpy as np
import pytest

import rollmq
from rollmq.learner.collection.clients.repeats import SeenEvents
from rollmq.learner.training.episode_statistics import finished_episodes
from rollmq.workers.gateway import client_state, row_queue, sessions
from rollmq.workers.gateway.conversation import Conversation
from support.external import PAIR
from support.memory_gateways import MemoryRun

AGENTS = PAIR | {"multi_agent": True, "action": {"type": "box", "shape": [1], "low": -0.1, "high": 0.1}}


def rows_of(batches):
    """What each step's row says, by the step's name."""
    rows = []
    for batch in batches:
        columns = (batch[name].tolist() for name in ("obs", "next_obs", "action", "reward", "t", "terminated"))
        rows += [(tuple(obs), rest) for obs, *rest in zip(*columns, strict=True)]
    assert len(dict(rows)) == len(rows), "a step came twice"
    return dict(rows)


def play(client, name, rng, wanted):
    """Two episodes at once, whose agents act at random times. It yields after each call."""
    count, episodes = 0, {client.start_episode(): {} for _ in range(2)}
    while True:
        episode = rng.choice(list(episodes))
        alive, agent, chance, count = episodes[episode], rng.choice("abc"), rng.random(), count + 1
        obs, last = [name, count], alive.get(agent)
        if chance < 0.7:
            if chance < 0.2:
                client.log_action(episode, obs, action := [5.0], agent=agent)
            else:
                action = client.get_action(episode, obs, agent=agent).tolist()
            alive[agent] = obs, action, last[2] + 1 if last else 0
            client.add_reward(episode, count, agent=agent)
            client.add_reward(episode, 0.5, agent=agent)
            ended = {agent: last} if last else {}
        elif chance < 0.9:
            client.end_agent(episode, agent, obs)
            ended = {agent: alive.pop(agent)} if last else {}
        else:
            client.end_episode(episode, dict.fromkeys(alive, obs))
            ended = episodes.pop(episode)
            episodes[client.start_episode()] = {}
        for before, action, t in ended.values():
            wanted[tuple(before)] = obs, action, before[1] + 0.5, t, chance >= 0.7
        yield


@pytest.mark.parametrize("seed", range(3))
def test_no_step_is_lost_or_repeated_whichever_gateway_a_client_finds(seed, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_REMEMBERED", 1 + seed)
    run, rng, wanted = MemoryRun(16, AGENTS), random.Random(seed), {}
    run.add_gateway()
    clients = [run.client(inference=inference) for inference in ("server", "server")]
    players = [play(client, name, rng, wanted) for name, client in enumerate(clients)]
    run.route = lambda: rng.choice(run.gateways)
    run.loses_answer, run.loses_data = (lambda: rng.random() < 0.05), (lambda: rng.random() < 0.1)
    for _ in range(400):
        next(rng.choice(players))
        run.tick(rng.random() < 0.2)
        if rng.random() < 0.02:
            run.gateways.remove(rng.choice(run.gateways))
            run.add_gateway()
    for client in clients:
        client.flush()
    run.tick(20)
    rows = rows_of(run.finish())
    assert rows.keys() == wanted.keys() and len(rows) > 200 and not run.dropped
    for step, (next_obs, action, *rest) in rows.items():
        clipped = action if action == [5] else np.clip(np.float32(action), -0.1, 0.1).tolist()
        assert (next_obs, clipped, *rest) == wanted[step]
    for client in clients:
        client.flush()
        assert len(client._requests._kept) <= 2 * (1 + 3 * 3)  # only what is still under way


def count_steps(client, episode, counts):
    for count in counts:
        client.get_action(episode, [0, count])
        client.add_reward(episode, 1)


def counts_in(run):
    return sorted(count for _, count in rows_of(run.finish()))


def test_a_gateway_that_pauses_beyond_the_timeout_loses_no_row_though_its_client_has_gone():
    run = MemoryRun(4, worker_timeout=1)
    client, (gateway,) = run.client(), run.gateways
    count_steps(client, episode := client.start_episode(), range(6))
    run.tick()  # these arrive, and the gateway does not hear so
    count_steps(client, episode, range(6, 12))
    client.end_episode(episode)
    gateway.paused = True
    run.tick(30)
    assert not run.coordinator.membership.gateways
    gateway.paused = False
    assert counts_in(run) == list(range(12))


def test_a_new_learner_gets_no_step_that_the_last_one_may_have_had():
    run = MemoryRun(4)
    client = run.client()
    count_steps(client, episode := client.start_episode(), range(3))
    client.log_action(episode, [0, 3], 0)
    client.log_action(episode, [0, 4], 0)
    run.loses_answer, run.route = (lambda: True), (lambda: None)
    with pytest.raises(rollmq.Timeout):
        client.flush()  # the old learner may have had step 3 of this request
    run.loses_answer, run.route = (lambda: False), (lambda: run.gateways[0])
    run.start_learner()
    run.tick(5)
    count_steps(client, episode, range(5, 7))
    run.gateways.clear()
    run.add_gateway()
    count_steps(client, episode, range(7, 9))
    client.end_episode(episode)
    assert counts_in(run) == [5, 6, 7, 8]


def test_an_episode_that_moved_to_another_gateway_does_not_enter_the_mean_with_half_its_return():
    run = MemoryRun(4)
    client = run.client()
    count_steps(client, episode := client.start_episode(), range(6))
    run.tick(3)
    client.flush()
    run.gateways.clear()
    run.add_gateway()
    count_steps(client, episode, range(6, 8))
    client.end_episode(episode)
    count_steps(client, episode := client.start_episode(), range(8, 17))
    client.end_episode(episode)
    running = {}
    assert [value for batch in run.finish() for value in finished_episodes(batch, running).returns] == [9]


def test_a_client_keeps_no_more_than_the_limit_and_what_it_keeps_makes_sound_rows(monkeypatch):
    monkeypatch.setattr(client_state, "MAX_KEPT_EVENTS", 20)
    run = MemoryRun(4)
    client = run.client()
    count_steps(client, episode := client.start_episode(), range(100))
    assert len(client._requests._kept) <= 21
    run.gateways.clear()
    run.add_gateway()
    client.end_episode(episode, [0, 100])
    rows = rows_of(run.finish())
    assert len(rows) >= 9 and all(row[0] == [0, count + 1] and row[2] == 1 for (_, count), row in rows.items())


def test_rows_that_two_gateways_drop_are_counted_once(monkeypatch):
    monkeypatch.setattr(row_queue, "MAX_BYTES", 5500)
    run = MemoryRun(4)
    client = run.client()
    count_steps(client, episode := client.start_episode(), range(20))
    client.end_episode(episode)
    run.tick()
    run.gateways.clear()
    run.add_gateway()
    client.flush()
    assert counts_in(run) == list(range(15, 20)) and run.dropped == 15


def test_a_client_cannot_make_a_false_row_by_changing_what_it_keeps():
    run, rng = MemoryRun(4), random.Random(0)
    client = run.client()
    count_steps(client, episode := client.start_episode(), range(200))
    for kept in list(client._requests._kept.values())[1::2]:
        at = rng.randrange(len(kept.keep))
        kept.keep = kept.keep[:at] + rng.choice("AB/z0é") + kept.keep[at + 1 :]
    run.gateways.clear()
    run.add_gateway()
    with contextlib.suppress(rollmq.UsageError):
        client.end_episode(episode)
    batches = run.finish()
    assert not run.coordinator.membership.gateways[-1].refusal and run.dropped > 20
    assert {action for batch in batches for action in batch["action"].tolist()} == {0, 1, 2}


@pytest.mark.parametrize("exposed", [False, True])
def test_a_client_of_protocol_1_is_admitted_with_a_warning_if_its_token_crossed_a_network(exposed, caplog, monkeypatch):
    monkeypatch.setenv("ROLLMQ_TOKEN", "secret")
    answers, shared = [], MemoryRun(4).gateways[0].server.shared
    hello = b'{"type": "HELLO", "protocol": 1, "client": "c", "token": "secret"}'
    list(Conversation(shared, answers.append, "192.0.2.1", rllink=False, exposed=exposed).answer(hello))
    assert b"WELCOME" in answers[0] and ("192.0.2.1 speaks protocol 1" in caplog.text) == exposed


def test_ranges_of_events_agree_with_a_set():
    rng, seen, plain = random.Random(0), SeenEvents(), set()
    for _ in range(150):
        seen.add(start := rng.randrange(300), stop := start + rng.randrange(4))
        plain.update(range(start, stop))
        assert seen.among(range(310)) == sorted(plain)
    assert [number for pair in client_state.as_ranges(plain) for number in range(*pair)] == sorted(plain)
