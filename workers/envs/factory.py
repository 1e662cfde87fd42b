"""From the user's ENV to a function that builds one."""

import contextlib
import copy
import importlib
import inspect
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import gymnasium
from gymnasium.envs.registration import EnvSpec as Registration

from rollmq.schemas.env_arguments import data_arguments, decode_arguments
from rollmq.schemas.errors import UsageError
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.schemas.wire.wrapper_calls import parse_wrapper
from rollmq.workers.envs.fmu.naming import PREFIX, SUFFIX, fmu_path
from rollmq.workers.envs.godot import naming as godot
from rollmq.workers.envs.wrapping.wrappers import Wrapper, find_wrapper
from rollmq.workers.user_code.fingerprinting import LoadedCode
from rollmq.workers.user_code.importing import find_callable, has_module, import_code, install_hint

if TYPE_CHECKING:
    from rollmq.workers.envs.godot.env import GameSource

log = logging.getLogger("rollmq")

# By module. Their older vector envs crash or hang. pyproject.toml has the same bounds.
OLDEST_VECTOR_ENVS = {"ale_py": "0.12.1", "envpool": "1.2.2"}
# What ale-py's vector env does, under these arguments, that its plain env does not.
_ATARI_DIFFERENCES = {
    "reward_clipping": "clips rewards to -1 and 1, so a return is not the game's score",
    "grayscale": "turns frames grey",
    "maxpool": "takes the maximum of two frames",
    "noop_max": "starts each episode with a random number of no-ops",
    "use_fire_reset": "presses FIRE at each reset",
}
FORMS = "ENV is a Gymnasium id, package.module:factory, path/to/file.py:factory, fmu:path/to/model.fmu or godot:PATH."


@dataclass(frozen=True)
class Factory:
    source: "Registration | GameSource | Callable[..., Any]"
    code: LoadedCode
    overrides: dict[str, Any] = field(default_factory=dict)  # this worker's own --env-arg, encoded
    objects: dict[str, Any] = field(default_factory=dict)  # the arguments that are not data, in a local worker
    video: str = ""  # the file for a video of slot 0
    renders: bool = False  # every env is built so that it can give frames
    wrappers: tuple[Wrapper, ...] = ()  # from the inside out

    @property
    def env_id(self) -> str:
        return self.source.id if isinstance(self.source, Registration) else ""

    def arguments(self, spec: RunSpec) -> dict[str, Any]:
        """Those that are data, encoded."""
        return data_arguments(spec.env_args | self.overrides, self.objects)

    def build(self, slot: int, spec: RunSpec) -> Any:
        if self.video and not slot:
            from rollmq.workers.envs.video_recorder import record_video  # imageio_ffmpeg is optional

            record_video(env := self._build_to_render(slot, spec), self.video)
        elif self.renders:
            env = self._build_to_render(slot, spec)
        else:
            env = self._build(slot, spec, {})
        if not slot and self.env_id and type(env.unwrapped).__name__ == "AtariVectorEnv":
            log.warning("%s", _atari_notice(env.unwrapped))
        return env

    def _build_to_render(self, slot: int, spec: RunSpec) -> Any:
        """Whether `**kwargs` takes a render mode shows only by trying. An error with another cause comes again."""
        with contextlib.suppress(Exception):
            return self._build(slot, spec, {"render_mode": "rgb_array"})
        return self._build(slot, spec, {})

    def _build(self, slot: int, spec: RunSpec, rendering: dict[str, str]) -> Any:
        keywords = decode_arguments(self.arguments(spec)) | copy.deepcopy(self.objects)
        if not (isinstance(self.source, Registration) or callable(self.source)):  # a Godot game
            return self._wrapped(self.source.build(slot, spec, keywords))
        if not isinstance(self.source, Registration):
            parameters = inspect.signature(self.source).parameters
            own = {"slot": spec.first_slot + slot, "num_envs": spec.instance_size}
            given: dict[str, Any] = {name: own[name] for name in own.keys() & parameters}
            if "render_mode" in parameters or any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
                given |= rendering
            env = _explained(self.source, _overridden(keywords, given, slot))
            if hasattr(base := getattr(env, "unwrapped", env), "send"):  # as both libraries' vector envs have
                _refuse_old_libraries(kind.__module__ for kind in type(base).__mro__)
            return self._wrapped(env)
        given = dict(rendering)
        # Given to Gymnasium, so that it can also raise the registered limit. ale-py's vector env takes none.
        if spec.max_episode_steps and (spec.instance_size == 1 or self.source.namespace != "ALE"):
            given["max_episode_steps"] = spec.max_episode_steps
        keywords = _overridden(keywords, given, slot)
        if spec.instance_size == 1:
            return self._wrapped(_explained(partial(gymnasium.make, self.source), keywords))
        _refuse_old_libraries([str(self.source.vector_entry_point)])
        make = partial(gymnasium.make_vec, self.source, spec.instance_size)
        made_of_plain_envs = not self.source.vector_entry_point or keywords.get("vectorization_mode") in (
            "sync",
            "async",
        )
        if self.wrappers and made_of_plain_envs and not any(one.is_for_vector_envs for one in self.wrappers):
            return _explained(make, keywords | {"wrappers": [*keywords.get("wrappers", ()), *self.wrappers]})
        return self._wrapped(_explained(make, keywords))

    def _wrapped(self, env: Any) -> Any:
        for wrapper in self.wrappers:
            env = wrapper(env)
        return env


def build_from_list(makers: Sequence[Callable[[], Any]], slot: int) -> Any:
    """The factory for a list with a function for each env."""
    return makers[slot]()


def _overridden(keywords: dict[str, Any], given: dict[str, Any], slot: int) -> dict[str, Any]:
    """The user's arguments, under those that rollmq gives. Only the first env warns of a clash."""
    for name in sorted(keywords.keys() & given.keys()) if slot == 0 else ():
        if name == "slot" or repr(keywords[name]) != repr(given[name]):
            log.warning("Ignoring --env-arg %s: rollmq passes its own, here %r", name, given[name])
    return keywords | given


def _refuse_old_libraries(modules: Iterable[str]) -> None:
    for name in OLDEST_VECTOR_ENVS.keys() & {module.partition(".")[0] for module in modules}:
        found, oldest = importlib.import_module(name).__version__, OLDEST_VECTOR_ENVS[name]
        if _release(found) < _release(oldest):
            raise UsageError(
                f"the vector env of {name} {found} does not work with rollmq. Run: pip install '{name}>={oldest}'"
            )


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _atari_notice(env: Any) -> str:
    values = {name: one.default for name, one in inspect.signature(type(env)).parameters.items()} | env.spec.kwargs
    found = [f"shows a stack of {values['stack_num']} frames of {values['img_height']}x{values['img_width']}"]
    for name, text in _ATARI_DIFFERENCES.items():
        if values[name]:
            found.append(f"{text} (off with --env-arg {name}={'false' if values[name] is True else 0})")
    listed = "".join(f"\n  - {text}" for text in found)
    return f"With --envs-per-instance, {env.spec.id} is ale-py's vector env. Unlike the plain env, it:{listed}"


def _explained(make: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    try:
        return make(**keywords)
    except (gymnasium.error.DependencyNotInstalled, ModuleNotFoundError) as error:
        raise UsageError(f"the env needs a package that is not installed: {error}{install_hint(error)}") from None
    except TypeError as error:
        if any(f"unexpected keyword argument {name!r}" in str(error) for name in keywords):
            raise UsageError(f"{str(error).partition(' was raised from')[0]}. Correct --env-arg.") from None
        raise


def resolve(
    env: str | Callable[..., Any],
    overrides: dict[str, Any],
    code: LoadedCode | None = None,
    local: bool = True,
    wrappers: Sequence[str] = (),
) -> Factory:
    """Imports what ENV and the wrappers name, and builds nothing. A `local` worker was started by its learner."""
    code = code or LoadedCode()
    source = _import_source(env) if isinstance(env, str) else env
    found = tuple(find_wrapper(parse_wrapper(text)) for text in wrappers)
    code.add_env(env, local, wrappers)
    return Factory(source, code, overrides, wrappers=found)


def _import_source(env: str) -> "Registration | GameSource | Callable[..., Any]":
    if (place := godot.game_path(env) or godot.editor_port(env)) is not None:
        from rollmq.workers.envs.godot.env import GameSource  # no other worker needs it

        return GameSource(place)
    if env.startswith(godot.PREFIX) and not has_module("godot"):
        raise UsageError(f"Unknown env {env!r}. Name a game as in godot:./game, or the editor's port as godot:11008.")
    if path := fmu_path(env):
        import_code("fmpy")  # which is optional
        from rollmq.workers.envs.fmu.env import fmu_factory

        return fmu_factory(path)
    if env.lower().endswith(SUFFIX) or (env.startswith(PREFIX) and not has_module("fmu")):
        raise UsageError(f"Unknown env {env!r}. Name an FMU's file with its ending, as in fmu:path/to/model.fmu.")
    source, _, name = env.rpartition(":")
    if name.endswith(".py"):
        raise UsageError(f"Name the function that builds the env, as in {env}:make_env.")
    if source and name.isidentifier() and (hasattr(import_code(source), name) or name not in gymnasium.registry):
        return find_callable(env)
    if source:
        import_code(source)  # which registers the id
    try:
        return gymnasium.spec(name)
    except gymnasium.error.Error as error:
        hint = f"For Atari, write ale_py:{name}." if name.startswith("ALE/") and not source else FORMS
        hint += f" If a package registers the id, write package:{name}." * (hint is FORMS and not source)
        raise UsageError(f"Unknown env {env!r}: {error} {hint}") from None
