import math

import pytest

from rollgrad.errors import UserError
from rollgrad.text_files import json_lines, read_lines


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_lines_do_not_depend_on_how_the_file_was_saved(tmp_path, encoding, ending):
    (path := tmp_path / "f").write_bytes(ending.join(["one", "", "café\u2028😀"]).encode(encoding))
    assert list(read_lines(path, "k")) == [(1, "one\n"), (2, "\n"), (3, "café\u2028😀")]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "UTF-32BE"])
@pytest.mark.parametrize("text", ["一级,prompt", "😀,prompt"])
def test_a_named_byte_order_holds_where_the_first_bytes_suggest_another(tmp_path, encoding, text):
    (path := tmp_path / "f").write_bytes(text.encode(encoding))
    assert list(read_lines(path, "k", encoding=encoding)) == [(1, text)]


def test_json_lines_skips_blank_lines_and_reads_nan(tmp_path):
    (path := tmp_path / "f").write_text('{"a": 1}\n \n\ufeff{"a": NaN}\n', "utf-8")
    first, second = json_lines(path, "k")
    assert first == (1, {"a": 1})
    assert second[0] == 3 and math.isnan(second[1]["a"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"a": 1', "is not valid JSON"),
        (b"[1]", r"holds \[1\]"),
        (b'{"a": 1, "b": 2, "a": 3}', ".*the key 'a' comes twice"),
        (b'{"a": "caf\xe9"}', "is not utf-8"),
        (b"\x00\x01", "holds binary data"),
        pytest.param(b"[" * 100_000, "is nested too deeply", id="deep"),
        pytest.param(b" " * 200_001, "is over the limit", id="long"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (path := tmp_path / "f").write_bytes(b"{}\n" + line + b"\n{}")
    with pytest.raises(UserError, match=f"rollout.path: .* line 2 {message}"):
        list(json_lines(path, "rollout.path", limit=200_000))


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    with pytest.raises(UserError, match="there is no file"):
        list(read_lines(tmp_path / "f", "k"))
    with pytest.raises(UserError, match="it is a folder"):
        list(read_lines(tmp_path, "k"))
