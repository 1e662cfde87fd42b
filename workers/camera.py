"""Films an env for `rollmq eval --video`, in the process where it lives."""

from collections.abc import Callable
from typing import Any

import imageio.v2 as imageio
import numpy as np

from rollmq.schemas.errors import UsageError

MAX_FRAMES = 3000  # a GIF's are all kept in memory until it is closed


def film(env: Any, path: str) -> None:
    """Hooks into the object itself, because no one wrapper suits all kinds of env."""
    rate = (getattr(env, "metadata", None) or {}).get("render_fps") or 30
    pace = (
        {"duration": 1000 / rate, "loop": 0} if path.lower().endswith(".gif") else {"fps": rate, "macro_block_size": 2}
    )
    writer, frames, close = imageio.get_writer(path, **pace), 0, getattr(env, "close", lambda: None)

    def filmed(call: Callable[..., Any]) -> Callable[..., Any]:
        def act(*arguments: Any, **keywords: Any) -> Any:
            nonlocal frames
            result, frames = call(*arguments, **keywords), frames + 1
            if frames <= MAX_FRAMES:
                writer.append_data(_picture(env))
            return result

        return act

    def finish() -> None:
        try:
            if frames:
                writer.close()
        finally:
            close()

    if not all(hasattr(env, name) for name in ("reset", "step", "render")):
        raise UsageError("--video needs an env with `reset`, `step` and `render`")
    env.reset, env.step, env.close = filmed(env.reset), filmed(env.step), finish


def _picture(env: Any) -> np.ndarray:
    try:
        frame = env.render()
    except NotImplementedError:
        frame = None
    frame = frame[0] if isinstance(frame, tuple | list) and frame else frame  # a vector env gives one for each slot
    if not isinstance(frame, np.ndarray) or frame.ndim != 3:
        raise UsageError(
            "--video needs an env whose `render` returns an RGB array. Give its factory a parameter `render_mode`"
        )
    return frame
