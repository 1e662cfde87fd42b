"""Checks what a program printed against what the docs, or a test, say that it prints."""

import re


def check_output(expected, printed, exact):
    """Each expected line must be printed, in this order. `...` stands for any text."""
    at = 0
    for line in filter(None, map(str.strip, expected.splitlines())):
        pattern = ""
        for part in re.split(r"(\.\.\.|\s+|-?\d[\d,]*(?:\.\d+)?(?:e-?\d+)?)", line):
            if part == "...":
                pattern += ".*"
            elif part.isspace():
                pattern += r"[ \t]+"
            elif not exact and re.match(r"-?\d", part):
                pattern += r"(?:-?\d[\d,.e+-]*|-|nan)"
            else:
                pattern += re.escape(part)
        found = re.compile(pattern).search(printed, at)
        assert found, f"{line!r} is not in:\n{printed[at:]}"
        at = found.end()
