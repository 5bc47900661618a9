"""Loaded by the `nemo` command: registers our factories, and has them bring their plugin along."""

import contextlib

import nemo_run as run

from nemo_overlap import recipes
from nemo_overlap.plan.findings import JobError
from nemo_overlap.versions import require_supported

try:
    from nemo.collections import llm
except ImportError:
    require_supported()  # says what to install, where that is the cause
    raise


def perf_env() -> run.Config[run.Plugin]:
    """`run.plugins=perf_env`, for a stock factory or to set the plugin's arguments."""
    from nemo_overlap import PerfEnvPlugin

    return run.Config(PerfEnvPlugin)


run.cli.factory(perf_env)
for _name in recipes.__all__:
    run.cli.factory(getattr(recipes, _name), target=llm.pretrain)

# With an unsupported version, stock factories still work, and ours say what is wrong when they are called.
with contextlib.suppress(JobError):
    from nemo_overlap.plugins.run_context import OverlapContext

    for _command in (llm.pretrain, llm.finetune, llm.train):
        _command.cli_entrypoint.run_ctx_cls = OverlapContext
