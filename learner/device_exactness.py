"""Which torch devices are known to repeat their bits. It needs no torch, as `sample` and `eval` may have none."""


def inexact_cause(device: str | None, flag: str) -> str:
    """Why a run with this device cannot claim to be reproducible, or nothing."""
    if not device or device.partition(":")[0] == "cpu":
        return ""
    return f"{flag} is {device}, whose kernels may round differently each time. Only a CPU is known to repeat its bits"
