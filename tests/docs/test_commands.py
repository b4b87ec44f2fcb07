"""The manual's commands. A page's run in order in an empty folder, each until it would need a GPU."""

import importlib.util
import re
import shlex
import subprocess
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from gemmgen.cli.main import main
from gemmgen.errors import UnavailableError
from gemmgen.toolchain import cute
from gemmgen.toolchain.worker import Worker
from tests.docs.pages import INLINE, ROOT, Snippet, each_page

_ENDS = {"&&", "||", ";", "|", ">", ">>"}
# For a file that the reader is to have written. This one compiles quickly.
_OWN_SCHEDULE = "dtype: bf16\ntile: 128x32x64\nalignment: 16\n"
_RECORDING = 'm,n,k,fields\n16,64,64,"{tile: 128x32x64, alignment: 16}"\n'  # stands for calls.csv


class NeedsGpu(BaseException):
    """Every command that runs kernels checks its arguments, and then calls a worker."""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    def stop(*_, **__):
        raise NeedsGpu

    monkeypatch.setattr(Worker, "call", stop)
    # The DSL takes seconds for each kernel, and has its own tests. Without it, a build stops at the source.
    monkeypatch.setattr(cute, "installed_version", lambda: None)
    monkeypatch.chdir(tmp_path)
    for name in ("schedules", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    return tmp_path


def commands(snippet):
    """The words of each, from the program's bare name on."""
    for line in snippet.text.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words = []
        for word in (*lexer, ";"):
            if word not in _ENDS:
                if words or not re.match(r"\w+=", word):
                    words.append(word if words else Path(word).name)
            elif words:
                yield words[2:] if words[1:3] == ["-m", "gemmgen"] else words
                words = []


def parse(arguments):
    if arguments and not arguments[0].startswith("-"):
        name, *rest = arguments
        assert name in main.commands, f"there is no command {name}"
        main.commands[name].make_context(name, rest)


def run_gemmgen(arguments, unwritten, place):
    """`unwritten` has the arguments of the commands that were stopped, whose outputs are missing."""
    for word in arguments:
        if re.fullmatch(r"\w+\.yaml", word) and not Path(word).exists():
            Path(word).write_text(_OWN_SCHEDULE)
        if word == "calls.csv":
            Path(word).write_text(_RECORDING)
    if any(word.endswith(".json") and word in unwritten for word in arguments):
        return parse(arguments)
    try:
        result = CliRunner().invoke(main, arguments)
    except NeedsGpu:
        return unwritten.update(arguments)
    text = " ".join(arguments)
    may_lack = arguments[0] == "info" or "native" in text or "wrote only the source" in result.output
    allowed = (0, UnavailableError.exit_status) if may_lack else (0,)
    assert result.exit_code in allowed, f"{place}: gemmgen {text}\n{result.output}"


def check_other(words, place):
    """These install, or take minutes, or need a GPU. What they name in this project must exist."""
    extras = re.search(r"optional-dependencies\]\n(.*?)\n\[", (ROOT / "pyproject.toml").read_text(), re.S)[1]
    for before, word in zip([None, *words], words, strict=False):
        if named := re.fullmatch(r"(?:\.|gemmgen)\[(.*)\]", word):
            for extra in named[1].split(","):
                assert f"\n{extra} = [" in f"\n{extras}", f"{place}: there is no extra {extra}"
        elif before == "-m" and words[0].startswith("python"):
            assert importlib.util.find_spec(word), f"{place}: there is no module {word}"
        elif word.startswith(("tests/", "examples/", "benchmarks/", "schedules/")):
            assert (ROOT / word).exists(), f"{place}: there is no {word}"


def run_blocks(snippets):
    unwritten = set()
    for snippet in snippets:
        syntax = subprocess.run(["sh", "-n"], input=snippet.text, capture_output=True, text=True)
        assert syntax.returncode == 0, f"{snippet.place}: {syntax.stderr}"
        for words in commands(snippet):
            if words[0] == "gemmgen":
                run_gemmgen(words[1:], unwritten, snippet.place)
            else:
                check_other(words, snippet.place)


def check_mentions(snippets):
    """A sentence may name a command or an option without all that it needs."""
    for snippet in snippets:
        if re.match(r"(\w+=\S* )*(gemmgen|python3?|pip|pytest) ", snippet.text):
            for words in commands(snippet):
                try:
                    parse(words[1:]) if words[0] == "gemmgen" else check_other(words, snippet.place)
                except (click.MissingParameter, click.BadOptionUsage, click.exceptions.Exit):
                    pass
                except click.UsageError as error:
                    raise AssertionError(f"{snippet.place}: {error.format_message()}") from None


@each_page("sh")
def test_blocks(page, folder):
    run_blocks(page.code("sh"))


@each_page()
def test_commands_within_sentences(page):
    check_mentions(page.code(INLINE))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("python3 -m venv .venv && .venv/bin/gemmgen build mlp_upp", "no such file"),
        ("A=1 python -m gemmgen explain decode \\\n  --set stagse=3  # a comment", "unknown field"),
        ("gemmgen bench --suite decod", "decod"),
        ("gemmgen tune --shape 8x8 -o mine.yaml", "needs M, N and K"),
        ("pip install '.[dev,cuet]'", "no extra cuet"),
        ("python -m benchmarks.gone", "no module"),
        ("pytest tests/gone", "no tests/gone"),
    ],
)
def test_a_wrong_command_is_found(folder, text, message):
    with pytest.raises(AssertionError, match=message):
        run_blocks([Snippet("sh", text, "here")])


@pytest.mark.parametrize("text", ["gemmgen bnech", "gemmgen bench --suit decode"])
def test_a_wrong_mention_is_found(text):
    with pytest.raises(AssertionError, match=r"no command|No such option"):
        check_mentions([Snippet(INLINE, text, "here")])
