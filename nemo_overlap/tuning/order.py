"""What the submitting side tells the tuner in the allocation. Both are of one release, since the package is shipped."""

import base64
import json
import zlib
from dataclasses import dataclass

from nemo_overlap.node.task import Task
from nemo_overlap.plan.records.tuned_file import TunedFile

ORDER_VARIABLE = "NEMO_OVERLAP_TUNING"
FOLDER_VARIABLE = "NEMO_OVERLAP_TUNING_FOLDER"
FOLDER = "tuning"  # in the job's folder
RESULT_FILE, PROGRESS_FILE = "tuned.json", "progress.txt"


@dataclass(frozen=True)
class Order:
    task: Task  # the job as the user will run it, whose rules the candidates must keep
    asked: str
    budget_s: float
    earlier: TunedFile  # what the same request has measured before, and not finished

    def encode(self) -> str:
        stored = [self.task.to_dict(), self.asked, self.budget_s, self.earlier.to_dict()]
        return base64.b64encode(zlib.compress(json.dumps(stored).encode())).decode()

    @classmethod
    def decode(cls, encoded: str) -> "Order":
        task, asked, budget_s, earlier = json.loads(zlib.decompress(base64.b64decode(encoded)))
        return cls(Task.from_dict(task), asked, budget_s, TunedFile.from_dict(earlier))
