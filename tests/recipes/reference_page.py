"""Writes the generated parts of docs/reference.md."""

import argparse
import ast
import textwrap

import nemo_overlap
from nemo_overlap import bridge
from nemo_overlap.cli.main import build_parser
from nemo_overlap.plan.keys import TOPICS, default_in_words, keys_of
from tests.support.commands import ROOT

# The module that a name is imported from, the name, and the module that defines it.
PUBLIC = [
    *(("nemo_overlap", name, nemo_overlap._HOMES[name]) for name in nemo_overlap.__all__),
    *(("nemo_overlap.bridge", name, "bridge.adopt") for name in bridge.__all__),
    ("nemo_overlap.training.throughput", "Throughput", "training.throughput"),
    ("nemo_overlap.training.profiling", "Profile", "training.profiling"),
    ("nemo_overlap.plugins.nemo_cli", "perf_env", "plugins.nemo_cli"),
]


def table(headers, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (headers, ["---"] * len(headers), *rows))


def commands():
    def word(action):
        name = action.metavar or action.dest.upper()
        if action.option_strings:
            flag = action.option_strings[0] + ("" if action.nargs == 0 else f" {name}")
            return flag if action.required else f"[{flag}]"
        return {"*": f"[{name} ...]", "+": f"{name}..."}.get(action.nargs, name)

    def usage(name, parser):
        actions = [each for each in parser._actions if not isinstance(each, argparse._HelpAction)]
        words = map(word, sorted(actions, key=lambda each: bool(each.option_strings)))
        return " ".join([name, *words, *["-- COMMAND"] * (name == "exec")])

    rows = [(f"`{usage(name, parser)}`", parser.description) for name, parser in build_parser()[1].items()]
    return table(("Command", "What it does"), rows)


def keys():
    sections = []
    for topic, record in TOPICS.items():
        rows = [(f"`{key.name}`", key.doc, default_in_words(key)) for key in keys_of(record)]
        sections += [f"### {topic}", table(("Key", "Meaning", "Default"), rows)]
    return "\n\n".join(sections)


def python():
    """Reads the source, since no environment can import both NeMo and Bridge."""
    sections = []
    for public, name, home in PUBLIC:
        source = (ROOT / "nemo_overlap" / f"{home.replace('.', '/')}.py").read_text()
        node = next(each for each in ast.parse(source).body if getattr(each, "name", None) == name)
        call = textwrap.fill(f"{name}({_parameters(node)})", 110, subsequent_indent="    ")
        sections += [f"### `{public}.{name}`", f"```text\n{call}\n\n{ast.get_docstring(node)}\n```"]
    return "\n\n".join(sections)


def _parameters(node):
    if isinstance(node, ast.ClassDef):
        if init := next((each for each in node.body if getattr(each, "name", None) == "__init__"), None):
            return _parameters(init).removeprefix("self, ")
        fields = [each for each in node.body if isinstance(each, ast.AnnAssign)]
        return ", ".join(["*", *(f"{each.target.id}={ast.unparse(each.value)}" for each in fields)])
    for each in ast.walk(node.args):
        if isinstance(each, ast.arg):
            each.annotation = None
    return ast.unparse(node.args)
