"""Which torch devices are known to repeat their bits. It needs no torch, as `sample` and `eval` may have none."""

_REPEATABLE = {"--device": ("cpu", "cuda"), "--worker-device": ("cpu",)}


def inexact_cause(device: str | None, flag: str) -> str:
    """Why a run with this device cannot claim to be reproducible, or nothing."""
    if not device or device.partition(":")[0] in _REPEATABLE[flag]:
        return ""
    if flag == "--worker-device":
        return f"{flag} is {device}, where a row's last bits may depend on the GPU's model and the row's neighbours"
    return f"{flag} is {device}, whose kernels may round differently each time. Only a CPU and CUDA repeat their bits"
