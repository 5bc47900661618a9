"""The files that a run leaves in its folder. Training writes them; resuming and reports read them."""

RECORD_FILE = "overlap_run.json"
OUTCOME_FILE = "overlap_outcome.json"
