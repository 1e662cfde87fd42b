"""Records a video of an env for `--video`, in the process where it lives."""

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


class Video:
    def __init__(self, env: Any, path: str) -> None:
        if not all(hasattr(env, name) for name in ("reset", "step", "render")):
            raise UsageError("--video needs an env with `reset`, `step` and `render`")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # pygame would look for a screen
        _set_render_mode(env)
        self._env, self._path = env, path
        self._writer: Any = None

    def add_frame(self, sub_env: int = 0) -> None:
        frame = _render(self._env, sub_env)
        if not self._writer:
            rate = (getattr(self._env, "metadata", None) or {}).get("render_fps") or 30
            options = _GIF if self._path.lower().endswith(".gif") else {"macro_block_size": 2}
            self._writer = imageio_ffmpeg.write_frames(
                self._path, frame.shape[1::-1], fps=rate, ffmpeg_log_level="error", **options
            )
            self._writer.send(None)
        self._writer.send(np.ascontiguousarray(frame[..., :3], np.uint8))

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def record_video(env: Any, path: str) -> None:
    """Hooks into the object itself, because no one wrapper suits all kinds of env."""
    video, close = Video(env, path), getattr(env, "close", lambda: None)

    def recorded(call: Callable[..., Any]) -> Callable[..., Any]:
        def act(*arguments: Any, **keywords: Any) -> Any:
            result = call(*arguments, **keywords)
            video.add_frame()
            return result

        return act

    def finish() -> None:
        try:
            video.close()
        finally:
            close()

    env.reset, env.step, env.close = recorded(env.reset), recorded(env.step), finish


def _set_render_mode(env: Any) -> None:
    """For a factory that takes none. Most envs look at the mode only when they render."""
    for layer in layers(env):
        for sub_env in layer.envs if isinstance(layer, SyncVectorEnv) else ():
            _set_render_mode(sub_env)
        if getattr(layer, "render_mode", None) in (None, "human", "ansi"):
            with contextlib.suppress(AttributeError):  # a wrapper's is that of its env
                layer.render_mode = "rgb_array"


def _render(env: Any, sub_env: int) -> np.ndarray:
    try:
        frame = env.render()
    except NotImplementedError:
        frame = None
    if isinstance(frame, tuple | list) and len(frame) > sub_env:  # a vector env gives one for each slot
        frame = frame[sub_env]
    if not isinstance(frame, np.ndarray) or frame.ndim != 3 or frame.shape[2] < 3:
        raise UsageError(
            "--video needs an env whose `render` returns an RGB array. Give its factory a parameter `render_mode`"
        )
    return frame
