"""Where the repository's files are."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
SUPPORT = ROOT / "tests/support"

# As ENV names them on a command line.
ENVS = SUPPORT / "envs/single_agent.py"
ECHO = f"{SUPPORT}/envs/tasks.py:Echo"
