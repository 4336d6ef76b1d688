"""What the installed package offers to programs, as a sorted list of facts.

`test/released_interface.txt` has those that a released manual shows. Later releases must keep them.
"""

import inspect
import json
import subprocess
import sys

import thadam_ros
from support import ROOT
from support.bags import poses, write_mcap
from thadam_ros.cli.main import COMMANDS, command_parser

LIVE_FOLDER = ROOT / "test/storage/format_1"


def commands():
    for command in COMMANDS:
        parser = command_parser(command)
        yield f"command {command}"
        for action in parser._actions:
            for name in action.option_strings or [action.dest]:
                yield f"command {command} {name} takes {action.nargs}"
                if not action.required:
                    yield f"command {command} {name} is optional"
                yield from (f"command {command} {name} {choice}" for choice in action.choices or ())


def config_keys(node, schema, path):
    if "$ref" in node:
        node = schema["$defs"][node["$ref"].rpartition("/")[2]]
    properties = node.get("properties", {})
    if kind := properties.get("kind"):
        path += f"({kind.get('const') or kind['enum'][0]})"
    for key, child in properties.items():
        yield f"config {path}.{key}"
        if key not in node.get("required", ()):
            yield f"config {path}.{key} is optional"
        yield from config_keys(child, schema, f"{path}.{key}")
    yield from (f"config {path} takes {choice}" for choice in node.get("enum", ()))
    children = [node.get("items"), node.get("additionalProperties")]
    for child in (*children, *node.get("anyOf", ()), *node.get("oneOf", ())):
        if isinstance(child, dict):
            yield from config_keys(child, schema, path)


def json_keys(value, path):
    if isinstance(value, list):
        for item in value:
            yield from json_keys(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from json_keys(item, f"{path}.{key}")


def attributes(name, value):
    return (f"python {name}.{attribute}" for attribute in dir(value) if attribute[0] != "_")


def parameters(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        yield f"python {name}({parameter.name})"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"python {name}({parameter.name}) is argument {place}"
        if parameter.default is not parameter.empty:
            yield f"python {name}({parameter.name}) is optional"


def python_names(bag, folder):
    for name in thadam_ros.__all__:
        yield f"python {name}"
        if inspect.isfunction(getattr(thadam_ros, name)):
            yield from parameters(name, getattr(thadam_ros, name))
    result = thadam_ros.convert(bag, folder / "out", control=thadam_ros.Control())
    assert isinstance(result, thadam_ros.Result)
    yield from attributes("Result", result)
    yield from attributes("Result.tables[]", result.tables["parquet/pose"])
    yield from attributes("Control", thadam_ros.Control())
    (folder / "bad.yaml").write_text("version: 1")
    try:
        thadam_ros.convert(bag, folder / "out", config=folder / "bad.yaml")
    except thadam_ros.ConfigError as error:
        yield from (f"python ConfigError.{name}" for name in vars(error))
        yield from attributes("ConfigError.problems[]", error.problems[0])


def printed_json(*arguments):
    command = [sys.executable, "-m", "thadam_ros", *arguments]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)


def facts(folder):
    bag = write_mcap(folder / "a.mcap", poses(1))
    schema = printed_json("schema")
    found = {*commands(), *config_keys(schema, schema, ""), *python_names(bag, folder)}
    found.update(json_keys(printed_json("inspect", bag, "--json"), "inspect bag "))
    found.update(json_keys(printed_json("inspect", LIVE_FOLDER, "--json"), "inspect folder "))
    return sorted(found)
