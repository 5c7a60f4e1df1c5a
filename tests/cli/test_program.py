"""What every command shares: start-up, flags, output and exit statuses."""

import dataclasses
import inspect
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import demoreel as dr
from builders import toy_format
from builders.command_line import run
from demoreel.cli import arguments, commands, output
from demoreel.dataset.small_columns import SmallColumn
from demoreel.formats import opening, registry
from demoreel.runtime.progress import progress_bar

installed = toy_format.installed
COMMANDS = sorted(path.stem for path in Path(commands.__file__).parent.glob("[a-z]*.py"))
HOSTILE = "[/red]:smile:\x1b]0;title\x07\x9b2J\u202e\r\n"
HOSTILE_SHOWN = r"[/red]:smile:\x1b]0;title\x07\x9b2J\u202e\r\n"


@pytest.fixture
def path(tmp_path):
    toy_format.write(tmp_path / "a.toy")
    return tmp_path / "a.toy"


def python(*words, **options):
    return subprocess.run([sys.executable, *words], stderr=subprocess.PIPE, text=True, **options)


def test_help_lists_every_command_and_loads_no_heavy_library():
    done = python("-X", "importtime", "-m", "demoreel", "--help", stdout=subprocess.PIPE)
    assert done.returncode == 0
    assert [name for name in COMMANDS if f"\n  {name} " not in done.stdout] == []
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"numpy", "h5py", "pyarrow", "av", "PIL", "rich.console", "torch"}


def test_version_and_no_arguments():
    assert run("--version") == (0, f"demoreel {dr.__version__}\n", "")
    assert run() == run("--help")


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name):
    done = run(name, "--help")
    assert (done.status, done.out.split()[:3]) == (0, ["Usage:", "demoreel", name])
    flags = re.findall(r"(?m)^  (--[\w-]+)", done.out.partition("Options:")[2])
    assert len(flags) == len(set(flags)), "A format's flag has the name of one of the command's own."


def test_every_keyword_of_open_is_a_flag(path, monkeypatch):
    given, real_open = {}, opening.open
    monkeypatch.setattr(opening, "open", lambda path, **options: given.update(options) or real_open(path))
    flags = "--split val --format toy --fps 2.5 --channel-order bgr --flip both --checksums --episodes-from /"
    flags += " --align-to /joints --align-by nearest --align-tolerance 0.5 --absent-chunks fill"
    flags += " --layout-file /mine.toml"
    assert run("info", path, *flags.split(), "--task", "", "--length-from", "state").status == 0
    expected = {"split": "val", "format": "toy", "fps": 2.5, "task": "", "channel_order": "bgr", "flip": "both"}
    expected |= {"align_to": "/joints", "align_by": "nearest", "align_tolerance": 0.5, "absent_chunks": "fill"}
    assert given == {**expected, "checksums": True, "episodes": "/", "length_from": "state", "layout": "/mine.toml"}
    assert set(given) == {*inspect.signature(dr.open).parameters, *registry.flag_options()} - {"path", "options"}


def test_advice_is_reworded_for_a_shell():
    advice = "In a/split='x', pass episodes='runs/*', format=\"hdf5\" or checksums=True."
    reworded = "In a/split='x', pass --episodes-from 'runs/*', --format hdf5 or --checksums."
    assert arguments.keywords_as_flags(advice) == reworded


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("inof", "No such command"),
        ("info", "Missing argument"),
        ("info b.toy", "Did you mean 'a.toy'"),
        ("info a.toy --split test", "no split 'test'"),
        ("info a.toy --fps fast", "--fps"),
        ("info a.toy --fps nan", "positive number"),
        ("bench a.toy --field actoin", "Did you mean 'action'"),
        ("bench a.toy --size 0x4", "HEIGHTxWIDTH"),
        ("bench a.toy --batch-size 0", "at least 1"),
        ("bench a.toy --seconds inf", "positive number"),
        ("cache claer", "Did you mean 'clear'"),
        ("demo a.toy", "is a file"),
        ("demo a.toy/below", "Not a directory"),
    ],
)
def test_a_mistake_gives_a_message_and_status_2(path, monkeypatch, words, message):
    monkeypatch.chdir(path.parent)
    done = run(*words.split())
    assert (done.status, done.out) == (2, "")
    assert message in done.err


def test_ctrl_c_ends_quietly(path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(SmallColumn, "read", interrupt)
    assert run("bench", path) == (130, "", "Interrupted.\n")


def test_a_closed_pipe_ends_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    done = python("-m", "demoreel", "cache", stdout=writing)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, "")


def test_text_that_the_terminal_cannot_encode_is_escaped():
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    done = python("-m", "demoreel", "cache", "list", "caf\u00e9", stdout=subprocess.PIPE, env=environment)
    assert (done.returncode, done.stderr, r"caf\xe9" in done.stdout) == (0, "", True)


def test_a_warning_is_a_plain_line_on_stderr(path):
    toy_format.write(path, cut=[1])
    filters = list(warnings.filters)
    done = run("info", path, "--json")
    assert (done.status, done.json["episodes"]) == (0, 4)
    assert done.err.startswith(f"warning: {path} is only partly there.")
    assert done.err.splitlines()[1:] == [f"  {path}: 'camera' of episode run_1 is cut off: it has 1 of 3 steps."]
    assert warnings.filters == filters


def test_text_from_a_dataset_or_a_path_stays_text(tmp_path):
    path = tmp_path / "[bold]\x1b[2J.toy"
    toy_format.write(path, task=np.array([HOSTILE] * 19), **{HOSTILE: np.zeros(19)})
    shown, failed = run("info", path), run("info", tmp_path / HOSTILE)
    assert shown.out.count(HOSTILE_SHOWN) == 2
    assert HOSTILE_SHOWN in failed.err
    assert len(failed.err.splitlines()) == 1
    assert shown.out.replace("\n", "").isprintable()
    assert run("info", path, "--json").json["tasks"] == {HOSTILE: 4}


def test_json_is_strict_whatever_a_tool_returns():
    pair = dataclasses.make_dataclass("Pair", ["left", "right"])
    value = {1: pair(np.array([[np.nan, 1.5]], np.float32), (np.int8(3), -np.inf, np.longdouble(2))), "b": b"\xff"}
    assert output.jsonable(value) == {"1": {"left": [[None, 1.5]], "right": [3, None, 2.0]}, "b": r"\xff"}


def test_a_narrow_table_folds_and_loses_nothing(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    output.show_table(["key", "value"], [["q" * 50, "z" * 50]], indent=2)
    shown = capsys.readouterr().out
    assert (shown.count("q"), shown.count("z"), max(map(len, shown.splitlines()))) == (50, 50, 30)


def test_progress_is_drawn_only_on_a_terminals_stderr(capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    for is_terminal in (False, True):
        monkeypatch.setattr(sys.stderr, "isatty", lambda answer=is_terminal: answer)
        with progress_bar("[/red] frames", 4) as advance:
            advance(2)
        shown = capsys.readouterr()
        assert (shown.out, "[/red] frames" in shown.err, "50%" in shown.err) == ("", is_terminal, is_terminal)
