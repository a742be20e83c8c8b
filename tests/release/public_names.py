"""Lists every name that glassbox offers to its users, one a line.

It reads public interfaces alone, so the same script lists a release and today's code.
"""

import inspect
import re
import sys
import tomllib
from pathlib import Path
from typing import get_args

import anyio
import typer
from mcp import Client, StdioServerParameters

import glassbox
from glassbox.cli import app

SOURCE = Path(glassbox.__file__).parent
ROOT = SOURCE.parents[1]
FOLDERS_OF_SCRIPTS = ("benchmarks", "ladder", "demos", "open_cases", "atlas")


def python_names():
    """The package's exports, and each public method's parameters with their places and defaults."""
    yield from (f"python glassbox.{name}" for name in glassbox.__all__)
    for owner in (glassbox.Lab, glassbox.GlassboxError):
        for name, method in vars(owner).items():
            if callable(method) and (name.endswith("__") or not name.startswith("_")):
                yield from signature_names(f"python {owner.__name__}.{name}", method)
    codes = get_args(inspect.signature(glassbox.GlassboxError).parameters["code"].annotation)
    yield from (f"error code {code}" for code in codes)


def signature_names(prefix, function):
    yield prefix
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            yield f"{prefix}({parameter.name})"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{prefix}({parameter.name}) in place {place}"
        if parameter.default is not parameter.empty:
            yield f"{prefix}({parameter.name}) is optional"


def command_names(command, prefix="command glassbox"):
    yield prefix
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    yield from (f"{prefix} argument {place}" for place in range(len(arguments)))
    for parameter in command.params:
        yield from (f"{prefix} {flag}" for flag in parameter.opts if flag.startswith("-"))
    for name, child in getattr(command, "commands", {}).items():
        yield from command_names(child, f"{prefix} {name}")


async def server_names():
    """What a real MCP client is offered."""
    names = []
    server = StdioServerParameters(
        command=sys.executable, args=["-m", "glassbox.mcp"], env={"PYTHONPATH": str(SOURCE.parent)}
    )
    async with Client(server) as client:
        for tool in (await client.list_tools()).tools:
            names.append(f"mcp tool {tool.name}")
            for name, schema in tool.input_schema["properties"].items():
                names.append(f"mcp tool {tool.name}({name})")
                names += [f"mcp tool {tool.name}({name}) choice {choice}" for choice in schema.get("enum", ())]
        for prompt in (await client.list_prompts()).prompts:
            names += [f"mcp prompt {prompt.name}({argument.name})" for argument in prompt.arguments]
        names += [f"mcp resource {resource.uri}" for resource in (await client.list_resources()).resources]
        for template in (await client.list_resource_templates()).resource_templates:
            names += [f"mcp query {name}" for name in re.findall(r"[?,](\w+)", template.uri_template)]
    return names


def parameter_names(prefix, parameters):
    """Each parameter of backend_capabilities, with its choices and whether it may be left out."""
    for name, help_text in parameters.items():
        yield f"{prefix} {name}"
        if not help_text.endswith("Required."):
            yield f"{prefix} {name} is optional"
        for choices in re.findall(r"One of: ([\w, ]+)\.", help_text):
            yield from (f"{prefix} {name} choice {choice}" for choice in choices.split(", "))


def capability_names(capabilities):
    for backend, described in capabilities["backends"].items():
        yield from (f"backend {backend} runs {primitive}" for primitive in described["primitives"])
    for primitive, described in capabilities["primitives"].items():
        yield f"primitive {primitive}"
        yield from parameter_names(f"primitive {primitive}", described["params"])
    yield from parameter_names("every primitive", capabilities["common_params"])
    yield from parameter_names("dataset option", capabilities["dataset"]["options"])
    yield from parameter_names("threshold", capabilities["thresholds"])


def task_names(lab):
    """Each built-in task with its positions and corruptions, as GPT-2 tokenizes it."""
    lab.load_model("openai-community/gpt2")
    for task in lab.backend_capabilities()["tasks"]:
        summary = lab.run_experiment("tokens", task, {"rows": 1})["summary"]
        yield f"task {task}"
        yield from (f"task {task} position {name}" for name in summary["positions"])
        yield from (f"task {task} corruption {name}" for name in summary["corruptions"])


def project_names():
    """The extras, the environment variables that the source reads, and the scripts and pages beside the package."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    yield from (f"extra {name}" for name in project["optional-dependencies"])
    yield from (f"program {name}" for name in project["scripts"])
    yield from (f"run.py {flag}" for flag in re.findall(r'"(--[\w-]+)", (?:metavar|action)', text_of(ROOT / "run.py")))
    for path in SOURCE.rglob("*.py"):
        yield from (f"variable {name}" for name in re.findall(r'"((?:GLASSBOX|NDIF)_[A-Z_]+)"', text_of(path)))
    manual = "".join(text_of(page) for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    for folder in FOLDERS_OF_SCRIPTS:
        pages = manual + "".join(text_of(page) for page in (ROOT / folder).glob("*.md"))
        for path in (ROOT / folder).rglob("*.*"):
            is_page = path.suffix == ".md"
            is_named = path.parent == ROOT / folder and path.name in pages
            if is_page or is_named or path.name.startswith("run_"):
                yield f"file {path.relative_to(ROOT).as_posix()}"


def text_of(path):
    return path.read_text("utf-8")


def public_names(home):
    with glassbox.Lab(home) as lab:
        return {
            *python_names(),
            *command_names(typer.main.get_command(app)),
            *anyio.run(server_names),
            *capability_names(lab.backend_capabilities()),
            *task_names(lab),
            *project_names(),
        }
