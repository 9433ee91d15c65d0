import os
import subprocess
import sys
from pathlib import Path

import pytest

import rollgrad
from rollgrad.errors import UserError
from rollgrad.report import write_report
from tests.report.made_up import charts, embedded, folder, full_run, markup


def test_a_real_run_gets_its_warnings_charts_and_samples(keys, caplog):
    changes = {"data.eval": keys["data"], "eval.k": [1, 2], "sampling.max_new_tokens": 1, "rollout.save": True}
    changes |= {"objective.anchors": {"start": {}}, "objective.simko": {}}
    result = rollgrad.train(keys | {"data": {"train": keys["data"]}}, **changes)
    page = write_report([result.out])
    assert page == result.out / "report.html"
    warnings = [record.getMessage() for record in caplog.records if record.getMessage().startswith("Step ")]
    assert warnings and all(warning.partition(". ")[0] in markup(page) for warning in warnings)
    drawn = charts(page)
    assert {"KL to start, split", "Probability of the rank-k token", "pass@k against k"} <= set(drawn)
    rewards = [row["reward/mean"] for row in result.metrics]
    assert drawn["Reward"]["lines"][0]["curve"]["y"] == pytest.approx(rewards, rel=1e-4)
    assert [step["step"] for step in embedded(page)["samples"][0]["steps"]] == [1, 2]
    assert "Missing from the logs" not in markup(page)


def test_it_imports_no_torch_and_runs_nothing_that_the_configuration_names(tmp_path):
    (tmp_path / "reward.py").write_text("raise SystemExit(3)")
    run = folder(tmp_path / "run", config={"model": {"name": "a"}, "rewards": [f"{tmp_path}/reward.py:f"]})
    code = (
        "import sys; from rollgrad.report import write_report; write_report([sys.argv[1]]);"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, run], check=True)


def test_several_folders_are_reported_in_the_working_directory_and_equal_names_get_parents(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = [folder(Path(name)) for name in ("old/x/run", "new/x/run", "new/other")]
    page = write_report([*runs, tmp_path / "new/other"])
    assert page == Path("report.html")
    assert embedded(page)["experiments"] == ["old/x/run", "new/x/run", "other"]


def test_a_sweep_stands_for_its_runs_in_natural_order(tmp_path):
    for name in ("n=10", "n=2", "z/deep", ".hidden", "n=2/model/inside"):
        folder(tmp_path / name)
    page = write_report([tmp_path])
    assert page == tmp_path / "report.html"
    assert embedded(page)["experiments"] == ["n=2", "n=10", "deep"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "no run"),
        (["nowhere"], "does not exist"),
        (["empty"], "holds no run"),
        (["run/metrics.jsonl"], "its folder"),
    ],
)
def test_what_is_not_a_run_is_refused(given, message, tmp_path):
    folder(tmp_path / "run"), (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match=message):
        write_report([tmp_path / name for name in given])


@pytest.mark.parametrize(
    "out", ["run/metrics.jsonl", "run/eval.jsonl", "run/model/config.json", "other/config.yaml", "link.html", "run"]
)
def test_out_never_takes_the_place_of_a_runs_data(out, tmp_path):
    run, _ = folder(tmp_path / "run"), folder(tmp_path / "other", config={"seed": 0})
    (tmp_path / "link.html").symlink_to(run / "metrics.jsonl")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(UserError, match="--out"):
        write_report([run], tmp_path / out)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_out_replaces_a_page_and_no_other_file(tmp_path):
    run, notes = folder(tmp_path / "run"), tmp_path / "notes.yaml"
    write_report([run], write_report([run], tmp_path / "page"))
    notes.write_text("mine")
    with pytest.raises(UserError, match="would be lost"):
        write_report([run], notes)
    assert notes.read_text() == "mine"


def test_a_write_that_fails_leaves_the_old_page_whole(tmp_path, monkeypatch):
    run = folder(tmp_path / "run")
    page = write_report([run], tmp_path / "new" / "page.html")
    page.write_text("old")

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UserError, match="No space left"):
        write_report([run], page)
    assert [path.read_text() for path in page.parent.iterdir()] == ["old"]


def test_damaged_lines_are_counted_and_half_a_last_line_is_not(tmp_path):
    run = folder(tmp_path / "run")
    lines = [
        b'\xef\xbb\xbf{"step": 2, "reward/mean": 9}',
        b'{"step": 2, "reward/mean": 0.25, "entropy": NaN, "grad_norm": 1e999, "note": "text", "list": [1]}',
        b'{"step": 1, "reward/mean": null, "entropy": 1.5, "mine": true}',
        b"\xff not json",
        b'{"reward/mean": 1}',
        b"",
        b'{"step": 3, "reward/me',
    ]
    (run / "metrics.jsonl").write_bytes(b"\n".join(lines))
    page = write_report([run])
    curves = {title: chart["lines"][0]["curve"] for title, chart in charts(page).items()}
    assert [(curve["x"], curve["y"]) for curve in curves.values()] == [([2], [0.25]), ([1], [1.5])]
    assert "metrics.jsonl has 2 lines" in markup(page)


def test_a_run_with_no_step_yet_says_so(tmp_path):
    (tmp_path / "run.json").write_text("{}")
    text = markup(write_report([tmp_path]))
    assert "No step has been logged" in text and "No warnings" not in text


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("sampling: {max_new_tokens: 7}", 7),
        ("sampling: {max_new_tokens: 7, newer: 1, top_p: wide}\nnewer: {a: 1}\nmodel: 3\n4: !!binary aGk=", 7),
        ("sampling: {max_new_tokens: 7}\nrewards: [{function: '<f, not stored>'}, 3]\nrollout: {engine: replay}", 7),
        ("sampling: {max_new_tokens: 7}\nrollout: {vllm: {api_key: '<secret, not stored>'}}", 7),
        ("[1, 2]", 256),
        ("a: [", 256),
    ],
)
def test_diagnostics_use_as_much_of_the_configuration_as_is_valid(text, limit, tmp_path):
    run = folder(tmp_path / "run", [{"step": 1, "completion/truncated": 1.0}])
    (run / "config.yaml").write_text(text)
    page = markup(write_report([run]))
    assert f"max_new_tokens (now {limit})" in page
    assert ("assume the default settings" in page) == (limit == 256)


def test_diagnostics_name_their_runs_and_tell_a_stalled_run_from_one_that_learned(tmp_path):
    full_run(tmp_path / "good", 100), full_run(tmp_path / "stuck", 100, lr=1e-3, reaches=0.4)
    folder(tmp_path / "brief", [{"step": step, "completion/truncated": float(step < 3)} for step in range(1, 30)])
    found = markup(write_report([tmp_path])).partition("</section>")[0].split("<article")[1:]
    expected = [
        ("Entropy has collapsed", "stuck", "What to change"),
        ("Most groups give no signal", "stuck", "What to change"),
        ("Most answers are cut off", "brief", "no longer occurs", "from 1 to 2"),
        ("The task has been learned", "good", "1 of 3 runs"),
    ]
    assert all(part in text for text, parts in zip(found[:4], expected, strict=True) for part in parts)


def test_the_empty_keys_of_a_reward_that_one_run_lacks_are_no_difference(tmp_path):
    reward = {"function": "r.py:f", "args": {}, "timeout": None}
    runs = [folder(tmp_path / str(n), config={"model": "m", "rewards": [reward] * n}) for n in (1, 2)]
    page = markup(write_report(runs, tmp_path / "page.html"))
    assert "rewards[1].function" in page and "rewards[1].args" not in page and "rewards[1].timeout" not in page
