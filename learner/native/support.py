"""Whether the native engine can serve a run. Each function returns why it cannot, or nothing."""

from collections.abc import Sequence

from rollmq.learner.algorithms.defaults import PRESETS
from rollmq.learner.policies.specification import needs_cnn
from rollmq.native import kernels_version
from rollmq.schemas.errors import UsageError
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.settings import TrainSettings


def obstacle_in_settings(settings: TrainSettings) -> str:
    if not (isinstance(settings.algo, str) and settings.algo in PRESETS):
        return f"has only the algorithms {', '.join(PRESETS)}"
    if settings.policy:
        return "has only the built-in policy, and --policy builds another"
    if settings.device != "cpu" or settings.worker_device:
        return "takes neither --device nor --worker-device"
    if settings.ranks > 1:
        return "has only one learner process, and this run has several ranks"
    return ""


def obstacle_in_install() -> str:
    if kernels_version():
        return ""
    return "needs the compiled kernels, which were not built. Install rollmq again with a C compiler to get them"


def obstacle_in_recurrence(cell: str | None) -> str:
    return "has only MLPs, and this policy is recurrent" if cell else ""


def obstacle_in_network(layouts: PolicyLayouts, hidden: Sequence[int]) -> str:
    from rollmq.native._kernels import MAX_LAYERS, MAX_WIDTH

    if any(map(needs_cnn, layouts.obs.leaves)):
        return "has only MLPs, and this env's images need a CNN"
    if layouts.obs.masks:
        return "has only MLPs, and this env's Sequence needs pooling over its items"
    if len(hidden) >= MAX_LAYERS or max(layouts.obs.feature_width, *hidden, layouts.action.params_width) > MAX_WIDTH:
        return f"takes fewer than {MAX_LAYERS} hidden layers, and at most {MAX_WIDTH:,} units in any layer"
    return ""


def refusal(obstacle: str) -> UsageError:
    return UsageError(f"This run has the native engine, which {obstacle}. A new run can use --engine torch.")
