"""When CUDA reads CUDA_DEVICE_MAX_CONNECTIONS. The boot stage exists because of the answer."""

import pytest

pytestmark = pytest.mark.gpu


def test_the_count_is_read_after_our_probe_and_before_the_context_exists(child, capsys):
    in_line = {"before start": child("stream_order", "never", env={"CUDA_DEVICE_MAX_CONNECTIONS": "1"})}
    for moment in (
        "after our probe",
        "after import torch",
        "after torch.cuda.is_available()",
        "after the context exists",
        "never",
    ):
        in_line[moment] = child("stream_order", moment)
    with capsys.disabled():
        for moment, waited in in_line.items():
            print(f"\nOne connection, set {moment}: streams {'wait in line' if waited else 'pass each other'}", end="")
    assumed = {"never": False, "before start": True, "after our probe": True, "after the context exists": False}
    assert {moment: in_line[moment] for moment in assumed} == assumed
