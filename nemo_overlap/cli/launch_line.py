"""The `nemo` command that launches a job with given keys. It cuts a factory's arguments at every comma."""

import shlex
from collections.abc import Iterator, Mapping

from nemo_overlap.bridge.job import MODULE
from nemo_overlap.plan.findings import Finding, warning
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.pins import Pins


def launch_line(job: Job, keys: Pins, typed: Mapping[str, str]) -> str:
    """`typed` has the user's own words for each key, which may name the file that a value was read from."""
    size = Pins().pin(Job.num_nodes, job.num_nodes).pin(Job.gpus_per_node, job.gpus_per_node)
    if job.on_bridge:
        words = (f"{key}={typed.get(key, value)}" for key, value in (keys | size).by_name.items())
        return shlex.join(["python", "-m", MODULE, job.recipe, *words])
    arguments = ",".join(f"{key}={text}" for key, text in _without_commas(keys | size, typed).items())
    return f"nemo llm pretrain --factory {shlex.quote(f'{job.recipe}({arguments})')} -y run.executor=cluster"


def left_out(keys: Pins, typed: Mapping[str, str], env: Mapping[str, str]) -> Iterator[Finding]:
    if lost := sorted(keys.by_name.keys() - _without_commas(keys, typed).keys()):
        yield warning(
            "launch-line",
            f"The launch lines leave out {', '.join(lost)}, because `nemo` cuts a value at its first comma. Write the "
            "value without one, give a table or a blend as a file, or call the recipe from a script.",
        )
    if env:
        variables = " ".join(f"{name}={value}" for name, value in env.items())
        yield warning("launch-line", f"The launch lines set no variables. Put {variables} in the executor's env_vars.")


def _without_commas(keys: Pins, typed: Mapping[str, str]) -> dict[str, str]:
    texts = {
        key: str(value) if isinstance(value, str | int | float) else typed[key] for key, value in keys.by_name.items()
    }
    return {key: text for key, text in texts.items() if "," not in text}
