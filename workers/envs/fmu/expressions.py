"""Arithmetic over a model's variables. The text may come from the network, so it is interpreted and never run."""

import ast
import math
import operator
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from rollmq.schemas.errors import UsageError, suggest

MAX_LENGTH = 2000
MAX_DEPTH = 100

Values = Mapping[str, Any]
Term = Callable[[Values], float]
# Takes a name as it is written, and returns the function that reads its value, or raises a UsageError.
Lookup = Callable[[str], Term]

# All values are floats, so a large power overflows at once.
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_OF_ONE: dict[str, Callable[..., Any]] = {
    "abs": abs,
    **{name: getattr(math, name) for name in ("sqrt", "exp", "log", "sin", "cos", "tanh")},
}
_OF_MANY: dict[str, Callable[..., Any]] = {"min": min, "max": max}


def parse_expression(text: str, lookup: Lookup) -> Term:
    """The function that it returns may raise ArithmeticError or ValueError."""
    if len(text) > MAX_LENGTH:
        raise UsageError(f"it is longer than {MAX_LENGTH:,} characters. Compute it in the model, as an output.")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(re.sub("[\r\n\N{NO-BREAK SPACE}]", " ", text.strip()), mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UsageError(
            f"{text!r:.200} is no expression: {getattr(error, 'msg', error)}. Put an unusual name in quotes."
        ) from None
    return _term(tree.body, lookup, 0)


def _term(node: ast.expr, lookup: Lookup, depth: int) -> Term:
    if depth > MAX_DEPTH:
        raise UsageError(f"it is nested more than {MAX_DEPTH} deep. Compute it in the model, as an output.")

    def terms(*nodes: ast.expr) -> list[Term]:
        return [_term(one, lookup, depth + 1) for one in nodes]

    match node:
        case ast.Constant(int() | float() as number):
            value = float(number) if abs(number) < 1e308 else math.inf
            return lambda _: value
        case ast.Constant(str() as name):
            return lookup(name)
        case ast.Name() | ast.Attribute() | ast.Subscript() | ast.Call(ast.Name("der")):
            return lookup(_name(node))
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _applied(_OPERATORS[type(sign)], terms(operand))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _applied(_OPERATORS[type(sign)], terms(left, right))
        case ast.BinOp(op=ast.BitXor()):
            raise UsageError("write a power with **, not with ^.")
        case ast.Compare(left, signs, others) if all(type(sign) in _OPERATORS for sign in signs):
            sides = terms(left, *others)
            return _joined(all, [_applied(_OPERATORS[type(sign)], sides[i : i + 2]) for i, sign in enumerate(signs)])
        case ast.BoolOp(word, operands):
            return _joined(all if isinstance(word, ast.And) else any, terms(*operands))
        case ast.IfExp():
            test, if_true, if_false = terms(node.test, node.body, node.orelse)
            return lambda values: if_true(values) if test(values) else if_false(values)
        case ast.Call(ast.Name(name), arguments, []):
            return _applied(_function(name, len(arguments)), terms(*arguments))
    raise UsageError(f"{_name(node)!r:.200} is not allowed. Use variables, numbers, arithmetic and comparisons.")


def _name(node: ast.expr) -> str:
    """As FMI writes it, such as `tank.level`, `x[1,2]` or `der(x)`."""
    try:
        return ast.unparse(node).replace(", ", ",")
    except RecursionError:
        raise UsageError(f"it is nested more than {MAX_DEPTH} deep.") from None


def _function(name: str, count: int) -> Callable[..., Any]:
    if name not in (functions := _OF_ONE | _OF_MANY):
        raise UsageError(f"there is no function {name!r}. {suggest(name, functions)}")
    if count != 1 if name in _OF_ONE else count < 2:
        raise UsageError(f"{name} takes {'one value' if name in _OF_ONE else 'two values or more'}, not {count}.")
    return functions[name]


def _applied(function: Callable[..., Any], operands: list[Term]) -> Term:
    return lambda values: float(function(*[operand(values) for operand in operands]))


def _joined(join: Callable[..., bool], operands: list[Term]) -> Term:
    return lambda values: float(join(operand(values) for operand in operands))
