import json

import pytest

from nemo_overlap.cli.main import main


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


@pytest.fixture
def status(capfd):
    """`nemo-overlap status PATH --json`, with its exit status under "exit" and its plain form under "text"."""

    def call(path):
        capfd.readouterr()
        exit_status = main(["status", str(path), "--json"])
        printed = json.loads(capfd.readouterr().out, parse_constant=refuse)
        assert main(["status", str(path)]) == exit_status
        return printed | {"exit": exit_status, "text": " ".join(capfd.readouterr().out.split())}

    return call
