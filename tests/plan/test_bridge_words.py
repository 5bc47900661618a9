import ast

import pytest

from nemo_overlap.plan.rules.bridge_quirks import _WORDS
from tests.support.commands import ROOT

pytestmark = pytest.mark.quick


def test_every_phrase_that_is_reworded_for_bridge_is_still_in_a_message():
    """Or a message has been rewritten, and would reach Bridge's users in NeMo's words."""
    sources = (path for path in (ROOT / "nemo_overlap/plan").rglob("*.py") if path.name != "bridge_quirks.py")
    nodes = (node for path in sources for node in ast.walk(ast.parse(path.read_text())))
    texts = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    assert [phrase for phrase in _WORDS if phrase not in texts] == []
