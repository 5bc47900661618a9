"""Input as people type and save it."""

import pytest

from nemo_overlap.plan.findings import JobError
from nemo_overlap.plan.keys import parse_keys
from nemo_overlap.plan.parsing.userbuffer_table import entry, read_table

pytestmark = pytest.mark.quick

TABLE = "proj_fprop:\n  method: ring_exchange\n  set_sm_margin: 1\nqkv_dgrad:\n  num_sm: 4\n"
CLEAN = {"proj_fprop": entry("ring_exchange", set_sm_margin=True), "qkv_dgrad": entry("bulk", num_sm=4)}


@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        ("seq_length", "8k", 8192),
        ("seq_length", " 8 K ", 8192),
        ("seq_length", 8192.0, 8192),
        ("bucket_size", "1e6", 1_000_000),
        ("bucket_size", "40_000_000", 40_000_000),
        ("bucket_size", "128M", 134_217_728),
        ("fsdp", "TRUE", True),
        ("fsdp", 1, True),
        ("fsdp", " false", False),
        ("precision", " BF16 ", "bf16"),
        ("gpu", "NVIDIA H100 80GB HBM3", "h100"),
        ("dir", "/Runs/A b", "/Runs/A b"),
    ],
)
def test_spellings(key, typed, value):
    assert parse_keys({f" {key.upper()} ": typed}) == {key: value}


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"micro_bach_size": 1}, "Did you mean micro_batch_size?"),
        ({"gpu": "h10O"}, "Did you mean h100?"),
        ({"bucket_size": True}, "bucket_size=True"),
        ({"bucket_size": 0}, "from 1 to"),
        ({"tp": 2.5}, "whole number"),
        ({"tp": "9" * 5000}, "whole number"),
        ({"num_nodes": "2e6"}, "1,048,576"),
        ({"lr": "nan"}, "above 0"),
        ({"fsdp": "maybe"}, "true or false"),
        ({"precision": "int8"}, "bf16, fp16, fp8, fp8_current"),
        ({"tp": 2, "TP": 4}, "as 2 and as 4"),
        ({"tp_comm_overlap_cfg": {"qkv_frop": {}}}, "Did you mean qkv_fprop?"),
        ({"tp_comm_overlap_cfg": {"fc2_fprop": {"method": "pipline"}}}, "Did you mean pipeline?"),
        ({"tp_comm_overlap_cfg": {"proj_fprop": {"method": "bulk"}}}, "cannot use the method 'bulk'"),
        ({"tp_comm_overlap_cfg": {"qkv_dgrad": {"num_sms": 4}}}, "Did you mean num_sm?"),
        ({"tp_comm_overlap_cfg": {"qkv_dgrad": {"num_sm": 64}}}, "from 1 to 32"),
        ({"tp_comm_overlap_cfg": {"qkv_dgrad": {"num_sm": 4, "NUM_SM": 8}}}, "qkv_dgrad.num_sm is given twice"),
        ({"tp_comm_overlap_cfg": {"qkv_dgrad": None, "QKV_dgrad": {}}}, "qkv_dgrad is listed twice"),
        ({"tp_comm_overlap_cfg": 3}, "a dict of layers"),
    ],
)
def test_mistakes_are_named(keys, said):
    with pytest.raises(JobError) as raised:
        parse_keys(keys)
    assert said in str(raised.value)


def test_all_mistakes_come_at_once():
    with pytest.raises(JobError) as raised:
        parse_keys({"tpp": 1, "pp": 0, "gpu": "x"})
    assert [finding.code for finding in raised.value.findings] == ["unknown-key", "bad-value", "unknown-gpu"]


@pytest.mark.parametrize(
    "content",
    [
        TABLE.encode(),
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.encode("utf-16"),
        f"# tuned\n---\n{TABLE.upper()}fc1_wgrad:  # none\n".encode(),
        b'// tuned\n{\n\t"proj_fprop": {"method": "ring_exchange", "set_sm_margin": true},\n'
        b'\t"qkv_dgrad": {"num_sm": "4"}\n}',
        b'//tables/h100.json\n{"proj_fprop": {"method": "ring_exchange", "set_sm_margin": 1},\n'
        b'"qkv_dgrad": {"num_sm": 4}}',
        f"//tuned\n// by: hand\n{TABLE}".encode(),
    ],
)
def test_files_however_they_were_saved(tmp_path, content):
    (tmp_path / "table").write_bytes(content)
    assert read_table(tmp_path / "table") == CLEAN


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "No such file"),
        (b"", "one mapping"),
        (b"a: [", "neither YAML nor JSON"),
        (b"[" * 5000, "neither YAML nor JSON"),
        (b"\xe9\xff", "UTF-8"),
        (b"#" * (10 * 1024**2 + 1), "10 MB"),
        (b"qkv_dgrad: {num_sm: 2}\nqkv_dgrad: {num_sm: 4}", "twice"),
        (b"a: !!timestamp foo", "does not fit the tag"),
        (b"a: !!bool foo", "does not fit the tag"),
        (b"a: !!int ''", "does not fit the tag"),
        (
            b"qkv_dgrad:\n  num_sm: ${oc.env:NO_SUCH_VARIABLE}",
            "qkv_dgrad.num_sm cannot be worked out.*NO_SUCH_VARIABLE",
        ),
        (b"qkv_dgrad:\n  num_sm: ${oc.env", "cannot be worked out"),
        (b"qkv_dgrad: &a {num_sm: *a}", "contains itself"),
    ],
    ids=lambda value: None if isinstance(value, str) else "file",
)
def test_bad_files(tmp_path, content, said):
    if content is not None:
        (tmp_path / "table").write_bytes(content)
    with pytest.raises(JobError, match=said):
        read_table(tmp_path / "table")


def test_an_entry_is_completed_for_its_own_method():
    assert read_table({"proj_fprop": {"method": "ring_exchange"}})["proj_fprop"]["num_sm"] == 1


def test_a_table_may_take_values_from_the_environment_and_from_itself(tmp_path, monkeypatch):
    (table := tmp_path / "table.yaml").write_text(
        "proj_fprop:\n  num_sm: ${oc.decode:${oc.env:PROJ_SM,24}}\nfc2_fprop:\n  num_sm: ${proj_fprop.num_sm}\n"
    )
    monkeypatch.delenv("PROJ_SM", raising=False)
    assert [fields["num_sm"] for fields in read_table(table).values()] == [24, 24]
    monkeypatch.setenv("PROJ_SM", "8")
    assert [fields["num_sm"] for fields in read_table(table).values()] == [8, 8]
