import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.runs import make_run, store
from tokenpace import Engine, InputError
from tokenpace.engine.history import transfer

RUNS = [make_run(1, prompt='Café ]\n{"a": 1}'), make_run(0, text="[\0", machine={"id": "server"})]
FIELDS = [run.model_dump(mode="json") for run in RUNS]
LINES = "".join(json.dumps(fields, ensure_ascii=False) + "\n" for fields in FIELDS)
LIST = json.dumps(FIELDS, indent=2, ensure_ascii=False)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["id", "cpu", "x"]), inner, max_size=2),
    max_leaves=3,
)


def test_histories_merge_without_duplicates(engine, tmp_path):
    store(engine.history, RUNS)
    assert engine.history.export("all.jsonl") == 2
    assert engine.history.export("server.jsonl", machine="server") == 1
    with Engine(tmp_path / "other") as other:
        (own,) = store(other.history, [make_run(2)])
        assert vars(other.history.merge("server.jsonl", "all.jsonl")) == {"added": 2, "duplicates": 1}
        assert vars(other.history.merge("all.jsonl")) == {"added": 0, "duplicates": 2}
        assert other.history.list() == [own, *RUNS]
    for path in (*engine.home.glob("tokenpace.db"), tmp_path, "no/folder.jsonl"):  # no such file on Postgres
        with pytest.raises(InputError):
            engine.history.export(path)
    assert engine.history.list() == RUNS


@pytest.mark.places("disk")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", [LINES, LIST, "\n" + LINES.replace("\n", " \r\n\r\n")], ids=["lines", "list", "crlf"])
def test_files_are_read_as_people_save_them(tmp_path, text, encoding):
    (tmp_path / "runs").write_bytes(text.encode(encoding))
    assert list(transfer.read_runs(tmp_path / "runs")) == RUNS


def changed(**fields):
    return LINES + json.dumps(FIELDS[0] | fields)


BAD_FILES = {
    "line 1: the file is empty": "",
    "line 1: a run starts with": "id,target\n1,2\n",
    "line 2: the JSON is damaged or cut short": LINES[:-9],
    "cut short .premature EOF": LIST[:-1],
    "format 2.*Upgrade": '{"format": "tokenpace-history", "version": 2}\n' + LINES,
    "line 3: this is not a run": LINES + '{"prompt": "Hi"}',
    "nested too deeply": '{"a":' * 100_000,
    "line 3: ttft_s: 'fast' is not a number": changed(ttft_s="fast"),
    "decode_tps must be": changed(decode_tps="nan"),
    "prompt_tokens must be": changed(prompt_tokens=2**70),
    "id must be": changed(id="x" * 33),
    "created_at must be": changed(created_at="0001-01-01T00:00:00Z"),
    "not valid Unicode": changed(text="\ud800"),
}


@pytest.mark.places("disk")
@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_imports_nothing(engine, tmp_path, message):
    (tmp_path / "good").write_text(LINES, encoding="utf-8")
    (tmp_path / "bad").write_text(BAD_FILES[message], encoding="utf-8")
    with pytest.raises(InputError, match=message):
        engine.history.merge("good", "bad")
    assert engine.history.count() == 0


@pytest.mark.places("disk", "postgres")
@given(st.sampled_from(sorted(FIELDS[0])), JSON)
@pytest.mark.slow
def test_any_value_is_refused_or_stays_readable(engine, tmp_path, name, value):
    (tmp_path / "run").write_text(json.dumps(FIELDS[0] | {name: value}), encoding="utf-8")
    try:
        engine.history.merge("run")
    except InputError:
        assert engine.history.count() == 0
    else:
        assert engine.history.overview(["date", "version"]).runs == engine.history.export("again") == 1
        assert engine.history.merge("again").duplicates == engine.history.delete(engine.history.ids()) == 1
