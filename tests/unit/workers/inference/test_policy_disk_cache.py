"""The policies that one machine's workers share."""

import threading
import time

from rollmq.workers.inference import policy_disk_cache


def test_the_cache_survives_a_frozen_neighbour_and_forgets_old_policies(tmp_path, monkeypatch):
    monkeypatch.setattr(policy_disk_cache, "WAIT_SECONDS", 0.1)
    thaw, asked = threading.Event(), threading.Event()
    frozen = threading.Thread(
        target=policy_disk_cache.fetch, args=(tmp_path, "../a", lambda _: asked.set() or (thaw.wait() and None))
    )
    frozen.start()
    asked.wait()
    assert policy_disk_cache.fetch(tmp_path, "../a", lambda _: b"graph") == b"graph"
    thaw.set()
    frozen.join()
    policy_disk_cache.fetch(tmp_path, "b", lambda _: b"other")
    monkeypatch.setattr(time, "time", lambda: 1e12)
    policy_disk_cache.prune(tmp_path, ["../a"])
    assert [policy_disk_cache.fetch(tmp_path, name, lambda _: None) for name in ("../a", "b")] == [b"graph", None]
    assert policy_disk_cache.fetch(tmp_path / "gone", "c", lambda _: b"direct") == b"direct"
