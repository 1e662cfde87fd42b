"""Builds FMUs: the example's tank, and the model in probe.c under any description."""

import functools
import runpy
from pathlib import Path

import fmpy

from support.paths import ROOT

_BUILD = runpy.run_path(str(ROOT / "examples/fmu/build.py"))
build_tank, pack = _BUILD["build_tank"], _BUILD["pack"]

# The values of the parameter `fault`, which shows from the step that passes 2.5 s.
WARNS, DISCARDS, FAILS, IS_FATAL, ENDS, GIVES_NAN = range(1, 7)
_DISCRETE = 'variability="discrete"'
# In the order of their references: the name, FMI 2's type, the variable's attributes and its type's.
_VARIABLES = [
    ("force", "Real", 'causality="input"', 'start="0" declaredType="Force"'),
    ("gear", "Integer", f'causality="input" {_DISCRETE}', 'start="0" min="-1" max="2"'),
    ("brake", "Boolean", f'causality="input" {_DISCRETE}', 'start="false"'),
    ("mode", "Enumeration", f'causality="input" {_DISCRETE}', 'start="1" declaredType="Mode"'),
    ("cart.x[1,2]", "Real", 'causality="output" initial="exact"', 'start="0"'),
    ("cart.gain", "Real", 'causality="parameter" variability="tunable"', 'start="1" min="0" max="1.79e308"'),
    ("seen_gear", "Integer", f'causality="output" {_DISCRETE}', ""),
    ("seen_brake", "Boolean", f'causality="output" {_DISCRETE}', ""),
    ("clock", "Real", 'causality="local"', ""),
    ("fault", "Integer", 'causality="parameter" variability="fixed"', 'start="0"'),
    ("all_steps", "Integer", f'causality="local" {_DISCRETE}', ""),
    ("alive", "Integer", f'causality="local" {_DISCRETE}', ""),
]
_ITEMS = '<Item name="eco" value="1"/><Item name="sport" value="2"/>'


def _description(version):
    if version == 2:
        head = 'fmiVersion="2.0" guid="probe"'
        types = '<SimpleType name="Force"><Real min="-0.1" max="0.1"/></SimpleType>'
        types += f'<SimpleType name="Mode"><Enumeration>{_ITEMS}</Enumeration></SimpleType>'
        form = '<ScalarVariable name="{}" valueReference="{reference}" {own}><{kind} {typed}/></ScalarVariable>'
        kinds, array = {}, ""
    else:
        head = 'fmiVersion="3.0" instantiationToken="probe"'
        types = '<Float64Type name="Force" min="-0.1" max="0.1"/>'
        types += f'<EnumerationType name="Mode">{_ITEMS}</EnumerationType>'
        form = '<{kind} name="{}" valueReference="{reference}" {own} {typed}/>'
        kinds = {"Real": "Float64", "Integer": "Int32"}
        array = '<Float64 name="vector" valueReference="12" causality="input" start="0 0" min="0" max="5">'
        array += '<Dimension start="2"/></Float64>'
    variables = "".join(
        form.format(name, reference=reference, kind=kinds.get(kind, kind), own=own, typed=typed)
        for reference, (name, kind, own, typed) in enumerate(_VARIABLES)
    )
    return (
        f'<fmiModelDescription {head} modelName="Probe"><CoSimulation modelIdentifier="probe"/>'
        f'<TypeDefinitions>{types}</TypeDefinitions><DefaultExperiment stopTime="5" stepSize="1"/>'
        f"<ModelVariables>{variables}{array}</ModelVariables><ModelStructure/></fmiModelDescription>"
    )


@functools.cache
def _binary(version):
    return _BUILD["compile_model"](Path(__file__).with_name("probe.c"), version)


def build_probe(version=2, edit=("", ""), platform=None, binary=None, path="probe.fmu"):
    """`edit` is a text in the description and its replacement. Returns the ENV."""
    platform = platform or (fmpy.platform if version == 2 else fmpy.platform_tuple)
    files = {"modelDescription.xml": _description(version).replace(*edit)}
    pack(path, files | {f"binaries/{platform}/probe.so": binary or _binary(version)})
    return f"fmu:{path}"
