"""From the wrappers that a user gives, as text or as Python objects, to text in one spelling."""

import ast
import functools
from typing import Any

from rollmq.schemas.errors import UsageError
from rollmq.schemas.settings import SamplingSettings
from rollmq.schemas.wire.wrapper_calls import parse_wrapper, split_wrappers
from rollmq.workers.user_code.value_hash import is_importable


def wrapper_texts(given: Any) -> tuple[str, ...]:
    if not isinstance(given, list | tuple):
        given = split_wrappers(given) if isinstance(given, str) else [given]
    return tuple(str(parse_wrapper(one if isinstance(one, str) else _as_text(one))) for one in given)


def _as_text(wrapper: Any) -> str:
    """Workers, a resume and `eval` find a wrapper by its name."""
    arguments = []
    if isinstance(wrapper, functools.partial):
        arguments = [*map(_written, wrapper.args), *(f"{k}={_written(v)}" for k, v in wrapper.keywords.items())]
        wrapper = wrapper.func
    if not callable(wrapper):
        raise UsageError(
            f"A wrapper cannot be {wrapper!r:.80}. Give text such as 'TimeLimit(max_episode_steps=100)', or in Python "
            "a class, a function or a functools.partial of one."
        )
    if not (is_importable(wrapper) and wrapper.__qualname__.isidentifier()):
        raise UsageError(
            f"Workers cannot import the wrapper {getattr(wrapper, '__qualname__', wrapper)!s:.80}. Define it in a file "
            "other than the script, or apply it in a function that builds the env, and pass that as the env."
        )
    module = wrapper.__module__
    source = "" if module.startswith("gymnasium.wrappers.") else f"{module}:"
    return f"{source}{wrapper.__qualname__}({', '.join(arguments)})"


def _written(value: Any) -> str:
    """A value without a written form becomes a name, which is then refused as no literal."""
    try:
        return ast.unparse(ast.parse(repr(value), mode="eval"))
    except SyntaxError:
        return "object"


def check_wrapping(settings: SamplingSettings) -> None:
    """As far as that can be done without an env, and without the user's code, which may be on the workers only."""
    used = {"--wrapper": settings.wrappers, "--frame-stack": settings.frame_stack > 1, "--drop-obs": settings.drop_obs}
    if settings.external and (flags := [flag for flag, value in used.items() if value]):
        raise UsageError(
            f"{flags[0]} changes the envs that workers run, and cannot reach external simulators. Leave it out, and "
            "make that change in the simulator."
        )
    for key in sorted(set(settings.drop_obs).intersection(settings.critic_only)):
        raise UsageError(f"--drop-obs {key} hides that key from the critic too. Leave out that or --critic-only.")
    for call in map(parse_wrapper, settings.wrappers):
        if not call.source:
            from rollmq.workers.envs.wrapping.wrappers import find_wrapper  # other commands need no Gymnasium

            find_wrapper(call)
