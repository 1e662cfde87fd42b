"""Records a video of an env for `rollmq eval --video`, in the process where it lives."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import imageio_ffmpeg
import numpy as np
from gymnasium.vector import SyncVectorEnv

from rollmq.schemas.errors import UsageError
from rollmq.workers.envs.adapter import layers

# A palette for each frame, so that ffmpeg writes as it goes and closing the env stays quick.
_PALETTES = "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"
_GIF = {"codec": "gif", "pix_fmt_out": "pal8", "macro_block_size": 1, "output_params": ["-vf", _PALETTES]}


def record_video(env: Any, path: str) -> None:
    """Hooks into the object itself, because no one wrapper suits all kinds of env."""
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # pygame would look for a screen
    rate = (getattr(env, "metadata", None) or {}).get("render_fps") or 30
    options = _GIF if path.lower().endswith(".gif") else {"macro_block_size": 2}
    writer: Any = None
    close = getattr(env, "close", lambda: None)

    def recorded(call: Callable[..., Any]) -> Callable[..., Any]:
        def act(*arguments: Any, **keywords: Any) -> Any:
            nonlocal writer
            result, frame = call(*arguments, **keywords), _render(env)
            if not writer:
                writer = imageio_ffmpeg.write_frames(path, frame.shape[1::-1], fps=rate, **options)
                writer.send(None)
            writer.send(np.ascontiguousarray(frame[..., :3], np.uint8))
            return result

        return act

    def finish() -> None:
        try:
            if writer:
                writer.close()
        finally:
            close()

    if not all(hasattr(env, name) for name in ("reset", "step", "render")):
        raise UsageError("--video needs an env with `reset`, `step` and `render`")
    _set_render_mode(env)
    env.reset, env.step, env.close = recorded(env.reset), recorded(env.step), finish


def _set_render_mode(env: Any) -> None:
    """For a factory that takes none. Most envs look at the mode only when they render."""
    for layer in layers(env):
        for sub_env in layer.envs if isinstance(layer, SyncVectorEnv) else ():
            _set_render_mode(sub_env)
        if getattr(layer, "render_mode", None) in (None, "human", "ansi"):
            with contextlib.suppress(AttributeError):  # a wrapper's is that of its env
                layer.render_mode = "rgb_array"


def _render(env: Any) -> np.ndarray:
    try:
        frame = env.render()
    except NotImplementedError:
        frame = None
    frame = frame[0] if isinstance(frame, tuple | list) and frame else frame  # a vector env gives one for each slot
    if not isinstance(frame, np.ndarray) or frame.ndim != 3 or frame.shape[2] < 3:
        raise UsageError(
            "--video needs an env whose `render` returns an RGB array. Give its factory a parameter `render_mode`"
        )
    return frame
