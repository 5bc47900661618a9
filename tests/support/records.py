"""A run's folder as the boot stage finds it, without training."""

import json

from nemo_overlap.mcore.record import record_of
from nemo_overlap.node.run_record import history_entry, write_record
from nemo_overlap.plan.keys import KEYS, MATHEMATICS, user_pins
from nemo_overlap.plan.resume import Progress


def leave_run(folder, plan, step=10, **keys):
    """Writes an empty checkpoint, and a record of `plan` with those of `keys` that a record keeps."""
    (folder / f"checkpoints/step={step}").mkdir(parents=True)
    in_force = plan.pins() | user_pins({name: keys[name] for name in keys.keys() & KEYS})
    mathematics = {setting.name: in_force.get(setting) for setting in MATHEMATICS}
    history = [history_entry(Progress(), mathematics, {}, None)]
    record = {"plan": plan.to_dict(), "mathematics": mathematics, "history": history}
    write_record(folder, record | {"restore_from": keys.get("restore_from")})


def write_plan(folder, plan, **more):
    """Leaves as much of a run's record as a report reads."""
    folder.mkdir(parents=True, exist_ok=True)
    mathematics = {"token_dropping": plan.job.config.moe_pad_expert_input_to_capacity}
    (folder / "overlap_run.json").write_text(
        json.dumps({"format": 2, **record_of(plan, None), "mathematics": mathematics, **more})
    )
