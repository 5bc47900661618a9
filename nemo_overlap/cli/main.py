"""Parses the command line.

Exit status: 0 when the job can run, 1 when it cannot or has failed, 2 for a wrong call, 3 when a preflight cannot tell.
"""

import argparse
import functools
import os
import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from nemo_overlap import __version__
from nemo_overlap.cli import commands, convert, rehearse, report, status, tune
from nemo_overlap.plan.findings import JobError
from nemo_overlap.plan.keys import KEYS, TOPICS, key_lines
from nemo_overlap.plan.records.hardware import GPUS
from nemo_overlap.plan.records.recipe import HF_RECIPE
from nemo_overlap.recipes import RECIPES


class _Completion(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, _: argparse.Namespace, shell: Any, option_string: str | None = None
    ) -> None:
        import shtab

        completing, commands_by_name = build_parser()
        # Only for completion: as real choices, these would refuse other spellings.
        choices = {"recipe": [*RECIPES, HF_RECIPE], "gpu": list(GPUS), "keys": [f"{key}=" for key in KEYS]}
        for command in commands_by_name.values():
            for action in command._actions:
                action.choices = choices.get(action.dest, action.choices)
        print(shtab.complete(completing, shell))
        parser.exit()


@functools.cache
def _keys_help() -> str:
    wrapper = textwrap.TextWrapper(width=100, initial_indent="  ", subsequent_indent="      ")
    sections = []
    for topic, record in TOPICS.items():
        lines = [wrapper.fill(line.replace("`", "")) for line in key_lines(record)]
        sections.append("\n".join([f"keys for {topic.lower()}:", *lines, ""]))
    return "\n".join(sections)


def build_parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(
        prog="nemo-overlap",
        description="Says how a NeMo job will overlap its communication, and why. Only probe and tune need a GPU.",
        epilog="example: nemo-overlap explain llama3_70b_perf --gpu b200",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    parser.add_argument("--completion", action=_Completion, choices=("bash", "zsh"), help="print a shell's completions")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: Callable[[argparse.Namespace], int], example: str) -> argparse.ArgumentParser:
        epilog = f"example: nemo-overlap {name} {example}"
        takes_keys = name in ("explain", "search", "rehearse", "preflight", "tune", "exec", "index")
        command = subparsers.add_parser(
            name,
            help=run.__doc__,
            description=run.__doc__,
            epilog=f"{_keys_help()}\n{epilog}" if takes_keys else epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.set_defaults(run=run)
        if name not in ("rehearse", "exec", "index", "import", "export"):
            command.add_argument("--json", action="store_true", help="print JSON, and nothing else")
        if takes_keys:
            command.add_argument(
                "recipe", help=f"a name from `nemo-overlap list`; {HF_RECIPE} takes model=PATH_OR_NAME"
            )
            command.add_argument("keys", nargs="*", metavar="key=value", help="the factory's keys, such as tp=2")
        if name in ("explain", "search", "rehearse", "preflight"):
            for_bridge = "for Megatron-Bridge; the default where that is installed, and NeMo is not"
            command.add_argument("--bridge", action="store_true", help=for_bridge)
        if name in ("explain", "search"):
            target = command.add_mutually_exclusive_group()
            target.add_argument("--gpu", help="a key such as h100, or the name that nvidia-smi prints")
            target.add_argument("--hardware", metavar="FILE", help="the output of `nemo-overlap probe --json`")
        return command

    add("list", commands.list_recipes, "--json")
    explain = add("explain", commands.explain, "llama3_70b_perf --gpu h100 num_nodes=16 precision=fp8")
    explain.add_argument("--all", action="store_true", help="show every setting and variable, with its reason")
    search = add("search", commands.search_layouts, "llama3_70b_perf --gpu h200 num_nodes=12 --top 5")
    search.add_argument("--top", default="10", metavar="K", help="how many layouts to show (default: 10)")
    rehearse.add_arguments(add("rehearse", rehearse.rehearse, "llama3_70b_perf dir=runs profile_steps=5-7"))
    preflight = add("preflight", commands.preflight, "llama3_70b_perf --gpu h100 precision=fp8")
    preflight.add_argument("--gpu", help="a key such as h100, or the name that nvidia-smi prints")
    preflight.add_argument("--stages", help="pipeline stages to step besides the first and the last: 1, 1-2 or all")
    preflight.add_argument("--log", metavar="FILE", help="keep all that the libraries print, tracebacks included")
    tune.add_arguments(add("tune", tune.tune, "llama3_70b_perf --executor cluster --minutes 180 --out tuned.json"))
    add("probe", commands.probe_node, "--json > node.json")
    add("exec", commands.exec_command, "llama3_70b_perf num_nodes=8 -- torchrun --nnodes 8 train.py")
    add("index", commands.index_data, "llama3_70b_perf data_path=/data/web tokenizer=/models/llama3 dir=/runs")
    convert.add_import_arguments(add("import", convert.import_model, "Qwen/Qwen3-8B /models/qwen3_8b"))
    convert.add_export_arguments(add("export", convert.export_model, "/runs/qwen/checkpoints/step=900 /models/mine"))
    report.add_arguments(add("report", report.report, "/runs/llama3_70b_perf --html report.html"))
    status.add_arguments(add("status", status.status, "/runs/llama3_70b_perf"))
    return parser, dict(subparsers.choices)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    command: list[str] = []
    if words[:1] == ["exec"] and "--" in words:
        split = words.index("--")
        words, command = words[:split], words[split + 1 :]
    parser, by_name = build_parser()
    # Only a parser without sub-commands lets options stand between the key=value words.
    chosen = by_name.get(words[0]) if words else None
    arguments = chosen.parse_intermixed_args(words[1:]) if chosen else parser.parse_args(words)
    arguments.command = command
    try:
        exit_status: int = arguments.run(arguments)
        sys.stdout.flush()
    except JobError as problem:
        print(problem, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return exit_status
