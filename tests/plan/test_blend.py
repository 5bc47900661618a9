"""Blend files in the forms that people have, and what is said of them before a job queues."""

import json
from pathlib import Path

import pytest

from nemo_overlap.cli.main import main
from nemo_overlap.plan.blend import blend_findings, is_blend_file, read_blend
from nemo_overlap.plan.findings import JobError

pytestmark = pytest.mark.quick

MIX = ["0.7", "/d/web", "0.3", "/d/books"]
SPLIT = {"train": MIX, "validation": ["1.0", "/d/v"], "test": ["/d/t"]}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("DATA", "/d")
    monkeypatch.setenv("EMPTY", "")
    monkeypatch.delenv("UNSET", raising=False)


def saved(name, content=""):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def dataset(prefix):
    saved(f"{prefix}.bin"), saved(f"{prefix}.idx")


def said_of(data_path):
    return "\n".join(map(str, blend_findings(data_path)))


@pytest.mark.parametrize(
    ("name", "content", "paths"),
    [
        ("b.txt", "0.7 /d/web\n0.3 /d/books\n", MIX),
        ("b.TXT", "# ours\r\n.7\t/d/web .3 /d/books # rest\r\n".encode("utf-16"), MIX),
        ("b.txt", "/d/a#1 /d/b", ["/d/a#1", "/d/b"]),
        ("b.json", json.dumps(MIX), MIX),
        ("b.yaml", "[0.7, /d/web, 0.3, /d/books]", MIX),
        ("b.yaml", "data_prefix:\n- .7\n- /d/web\n- .3\n- /d/books\n", MIX),
        ("b.json", json.dumps({"train": MIX, "valid": ["1", "/d/v"], "test": ["/d/t"]}), SPLIT),
        ("b.json", json.dumps({"train": " ".join(MIX), "valid": "1 /d/v", "test": "/d/t"}), SPLIT),
        ("b.yaml", "test: [/d/t]\nvalidation: {/d/v: 1}\ntrain: [0.7, /d/web, 0.3, /d/books]", SPLIT),
        ("b.yaml", json.dumps({"data_prefix": SPLIT}), SPLIT),
        ("b.yaml", "/a: 3000000000\n/b: 5e11", ["3000000000.0", "/a", "500000000000.0", "/b"]),
        ("b.yaml", "/a: 1\n/b: 0\n$UNSET/c: 0.0", ["1.0", "/a"]),
        ("b.yaml", "$DATA/web: .7\n${DATA}/books: .3", MIX),
        ("b.yaml", "[./001, ./002]", ["./001", "./002"]),
    ],
)
def test_forms(name, content, paths):
    assert is_blend_file(name)
    assert read_blend(saved(name, content)) == paths
    assert "error" not in said_of(name)


@pytest.mark.parametrize("form", ["{0}: 1\n{1}: 1", "- 1\n- {0}\n- 1\n- {1}", "[1,\n{0}, 1,\n{1}]"])
@pytest.mark.parametrize(
    "prefixes",
    [
        ("001", "1"),
        ("010", "8"),
        ("1.10", "2024_10"),
        ("no", "2024-01-01"),
        ("//nfs/data/web", "//nfs/books"),
        ("s3://bucket/web", "msc://profile//$books"),
        ("/d/Web", "/d/web"),
    ],
)
def test_a_prefix_is_kept_as_it_was_written(form, prefixes):
    assert read_blend(saved("b.yaml", form.format(*prefixes)))[1::2] == list(prefixes)


@pytest.mark.parametrize(
    ("content", "recorded"),
    [
        ("/data/web.bin: 0.70\nbooks: 3e-1\n", ["0.7", "/data/web", "0.3", "in/books"]),
        ("./a: 1\n/d//b/: '2'\n' ../c.idx': 1_000", ["1.0", "in/a", "2.0", "/d/b", "1000.0", "in/../c"]),
        ("train: 0.9\nvalid: 0.1", ["0.9", "in/train", "0.1", "in/valid"]),
        ("data_prefix: 1", ["1.0", "in/data_prefix"]),
        ("// ours\n//old: 1\n///d/old: 1\n/a b: !!float 1", ["1.0", "/a b"]),
        ('{\n//"/old": 1,\n//see/the/wiki\n"/a": 1}', ["1.0", "/a"]),
        ("a$b: 1\n~c: 1", ["1.0", "in/a$b", "1.0", "in/~c"]),
        (
            "Train: &all {/a: 1, /b: 2}\nvalidation: {<<: *all, /a: 3}\ntest: *all",
            dict(
                train=["1.0", "/a", "2.0", "/b"], validation=["3.0", "/a", "2.0", "/b"], test=["1.0", "/a", "2.0", "/b"]
            ),
        ),
    ],
)
def test_a_file_still_equals_the_blend_that_the_first_release_recorded(content, recorded):
    dataset("in/a$b"), dataset("in/~c")
    assert read_blend(saved("in/b.yaml", content)) == recorded


def test_the_home_folder_is_the_readers(tmp_path):
    saved("b.yaml", "~/web: 1\nbooks: 1")
    assert read_blend("~/b.yaml")[1::2] == read_blend("$HOME/b.yaml")[1::2] == [f"{tmp_path}/web", f"{tmp_path}/books"]


def test_a_dataset_may_be_named_like_a_blend():
    dataset(saved("corpus.txt", "1 Once upon a time"))
    assert (read_blend("corpus.txt"), said_of("corpus.txt")) == (["corpus.txt"], "")
    assert not is_blend_file("msc://profile/corpus.txt")


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("b.yaml", "/a.bin: 1\n/a.idx: 1", "/a.bin and /a.idx name one dataset"),
        ("b.txt", "1 a 1 ./a", "a and ./a name one dataset"),
        ("b.yaml", "/a: 1\n/a: 2", "/a is given twice"),
        ("b.yaml", "train: [/a]\nTrain: [/z]\nvalid: [/b]\ntest: [/c]", "the train split is given twice"),
        ("b.yaml", "train: [/a]\nvalidation: [/z]\nvalid: [/b]\ntest: [/c]", "the validation split is given twice"),
        ("b.yaml", "train: {/a: 1}", "validation is missing"),
        ("b.yaml", "validaton: {/a: 1}", "Did you mean validation"),
        ("b.yaml", "train: [/a]\nvalid: [/b]\ntest:", "the test split has no dataset"),
        ("b.yaml", "/a: 0", "no dataset with a weight above 0"),
        ("b.txt", "", "no dataset with a weight above 0"),
        ("b.yaml", "/a: -1", "the weight of /a is '-1'"),
        ("b.yaml", "/a: nan", "the weight of /a is 'nan'"),
        ("b.yaml", "/a:", "the weight of /a is missing"),
        ("b.yaml", "a: !!timestamp foo", "the weight of a is 'foo'"),
        ("b.txt", "/a 0.7 /b 0.3", "'/a' stands where a weight belongs"),
        ("b.txt", "0.7 /a /b", "'/b' stands where a weight belongs"),
        ("b.txt", "0.7 /a 0.3", "no prefix follows the last weight"),
        ("b.txt", "0,7 /a 0,3 /b", "'0,7' holds a comma"),
        ("b.txt", "/a:0.7 /b:0.3", "/a:0.7 would be taken for a prefix"),
        ("b.txt", "/a \\\n/b", "\\ would be taken for a prefix"),
        ("b.json", '["0.7 /a 0.3 /b"]', "Make each an item of its own"),
        ("b.yaml", "paths: [0.7, /a, 0.3, /b]", "keep only the list"),
        ("b.yaml", "[[0.7, /a]]", "neither a weight nor the prefix"),
        ("b.yaml", "0.7 /a\n0.3 /b", "ends in .txt"),
        ("b.yaml", "data_prefix: [/a]\nsplits_string: 98,1,1", "splits_string would have no effect"),
        ("b.yaml", '"\\e[2J": x', "the weight of \\x1b[2J"),
    ],
)
def test_a_bad_blend_is_refused_on_the_node_and_before_it_queues(name, content, said):
    with pytest.raises(JobError) as raised:
        read_blend(saved(name, content))
    assert said in str(raised.value)
    assert blend_findings(name) == list(raised.value.findings)


@pytest.mark.parametrize("prefix", ["$UNSET/a", "/d/${EMPTY}/a", "${oc.env:DATA}/a", "~no-such-user/a"])
def test_what_is_not_set_is_refused_only_on_the_node(prefix):
    with pytest.raises(JobError, match="write the path out"):
        read_blend(saved("b.txt", f"1 {prefix}"))
    assert said_of("b.txt").startswith("warning [data-not-found]")


def test_two_variables_may_be_equal_on_the_login_node_alone(monkeypatch):
    monkeypatch.setenv("OTHER", "/d")
    assert said_of(saved("b.txt", "1 $DATA/a 1 $OTHER/a")) == ""
    with pytest.raises(JobError, match="name one dataset"):
        read_blend("b.txt")


@pytest.mark.parametrize(
    "path", [None, "/no/such/b.yaml", "$UNSET/b.yaml", "~no-such-user/b.txt", "/no/web", "a" * 999]
)
def test_what_the_login_node_cannot_see_is_left_to_the_job(path):
    assert blend_findings(path) == []


def test_missing_data_is_warned_of_only_among_other_datasets():
    blend = saved("in/b.yaml", "web: 1\nbooks: 1")
    assert said_of(blend) == ""
    dataset("in/web_text_document"), saved("in/books.bin")
    for data_path in (blend, "in/web"):
        assert said_of(data_path).startswith("warning [data-not-found] in/web.bin is not here")
        assert "Did you mean web_text_document?" in said_of(data_path)
    dataset("in/web")
    assert "in/books.idx is not here" in said_of(blend)
    dataset("in/books")
    assert said_of(blend) == said_of("in/web.bin") == ""


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("b.txt", "/a /b", "warning [blend-one-epoch]"),
        ("b.txt", "1 s3://bucket/a", "write msc://profile/path"),
        ("b.txt", "1 msc://profile/a", "data.object_storage_cache_path"),
        ("blend.args", "1 /a", "end its name in .txt"),
    ],
)
def test_what_would_surprise_later_is_said_now(name, content, said):
    assert said in said_of(saved(name, content))


def test_only_a_blend_expands_its_prefixes():
    assert "is used to the letter" in said_of("~/web")


def test_explain_refuses_a_bad_blend(capsys):
    command = ["explain", "llama3_8b_perf", "--gpu", "h100", "data_path=b.txt", "tokenizer=/models/t", "dir=/runs"]
    saved("b.txt", "0.7 /d/web 0.3 /d/books")
    assert main(command) == 0
    saved("b.txt", "0.7 /d/web 0.3")
    assert main(command) == 1
    assert "no prefix follows" in " ".join("".join(capsys.readouterr()).split())
