"""The arithmetic of an FMU's reward."""

import math

import pytest

from rollmq.schemas.errors import UsageError
from rollmq.workers.envs.fmu.expressions import parse_expression

VALUES = {"x": 3.0, "tank.level": 0.5, "a[1,2].b": 7.0, "der(x)": -2.0, "in flow": 4.0}


def lookup(name):
    if name not in VALUES:
        raise UsageError(f"no variable {name}")
    return lambda values: values[name]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (" 1 - 2 * x ** 2 / 4\r\n +\N{NO-BREAK SPACE}x % 2", -2.5),
        ("tank.level + a[1, 2].b + der(x) + 'in flow'", 9.5),
        ("-abs(der(x)) + max(x, 1, 5) + min(x, 1) + sqrt(4) + cos(0)", 7),
        ("tanh(1) + exp(1) + log(2) + sin(1)", math.tanh(1) + math.e + math.log(2) + math.sin(1)),
        ("(1 < x <= 3) + 2 * (1 < x < 2) + 4 * (x != 2) + 8 * (x == 3) + 16 * (x >= 4)", 13),
        ("(x and 0) + 2 * (0 or x) + 4 * (not x) + True", 3),
        ("10 if x > 2 else 1 / 0", 10),
    ],
)
def test_an_expression_has_its_usual_value(text, value):
    assert parse_expression(text, lookup)(VALUES) == value


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("__import__('os').getcwd()", "is not allowed"),
        ("open('notes', 'w')", "no function 'open'"),
        ("x.__class__", "no variable x.__class__"),
        ("[x for x in (1, 2)]", "is not allowed"),
        ("(lambda: 1)()", "is not allowed"),
        ("1 << 99", "is not allowed"),
        ("x ^ 2", r"with \*\*"),
        ("abz(x)", "Did you mean 'abs'"),
        ("max(x)", "two values or more"),
        ("x +", "is no expression"),
        ("", "is no expression"),
        ("-" * 1500 + "1", "nested more than|is no expression"),
        ("x" + ".y" * 900, "nested more than|no variable"),
        ("1+" * 1500 + "1", "longer than"),
    ],
    ids=lambda text: text[:20],
)
def test_anything_else_is_refused(text, error):
    with pytest.raises(UsageError, match=error):
        parse_expression(text, lookup)


def test_a_huge_power_overflows_at_once():
    with pytest.raises(OverflowError):
        parse_expression("9 ** 9 ** 9 ** 9", lookup)({})
