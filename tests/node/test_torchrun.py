import pytest

from nemo_overlap.node.torchrun import torchrun_options
from tests.support.commands import command


@pytest.mark.ranks
def test_the_ranks_of_one_node_need_no_host_name_to_meet():
    done = command("python", *torchrun_options(2), "--no-python", "printenv", "MASTER_ADDR")
    assert done.stdout.split() == ["127.0.0.1"] * 2, done.stderr
