import re

from tests.support.commands import ROOT


def test_the_documented_commands_are_those_that_built_this_environment():
    documented = re.findall(r"(?m)^pip install .*", (ROOT / "docs/bridge.md").read_text())
    run = (ROOT / "tests/bridge/environment.sh").read_text().replace("--editable ", "").splitlines()
    assert len(documented) >= 4
    assert set(documented) <= set(run)
