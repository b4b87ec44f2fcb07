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
from gemmgen.errors import UnavailableError, UsageError
from gemmgen.toolchain import cute
from gemmgen.toolchain.worker import Worker
from tests.docs.pages import INLINE, ROOT, Snippet, each_page

_ENDS = {"&&", "||", ";", "|", ">", ">>"}
# For a file that the reader is to have written. This one compiles quickly.
_OWN_SCHEDULE = "dtype: bf16\ntile: 128x32x64\nalignment: 16\n"
_RECORDING = 'm,n,k,fields\n16,64,64,"{tile: 128x32x64, alignment: 16}"\n'  # stands for calls.csv
# The figures that change with NVRTC's version.
_COMPILED_FIGURE = re.compile(r"[\d,]+(?= registers| at launch| B of spills)")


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


def run_gemmgen(arguments, unwritten, snippet):
    """Returns what the command printed, or None if it needs a GPU.

    `unwritten` has the arguments of the commands that were stopped, whose outputs are missing.
    """
    for word in arguments:
        if re.fullmatch(r"\w+\.yaml", word) and not Path(word).exists():
            Path(word).write_text(_OWN_SCHEDULE)
        if word == "calls.csv":
            Path(word).write_text(_RECORDING)
    if any(word.endswith(".json") and word in unwritten for word in arguments):
        parse(arguments)
        return None
    try:
        result = CliRunner().invoke(main, arguments)
    except NeedsGpu:
        unwritten.update(arguments)
        return None
    text = " ".join(arguments)
    may_lack = arguments[0] == "info" or "native" in text or "wrote only the source" in result.output
    allowed = (0, UnavailableError.exit_status) if may_lack else (0,)
    if snippet.shows_error:
        allowed = (UsageError.exit_status,)
    assert result.exit_code in allowed, f"{snippet.place}: gemmgen {text}\n{result.output}"
    return result.output if result.exit_code != UnavailableError.exit_status else None


def check_output(snippet, printed):
    """The lines that the page shows must have been printed, in that order. It may leave lines out."""
    remaining = iter(_COMPILED_FIGURE.sub("N", printed).splitlines())
    for line in snippet.output.splitlines():
        found = line == "..." or _COMPILED_FIGURE.sub("N", line) in remaining
        assert found, f"{snippet.place}: the page shows\n{line}\nbut the output is now\n{printed}"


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
        outputs = []
        for words in commands(snippet):
            if words[0] == "gemmgen":
                outputs.append(run_gemmgen(words[1:], unwritten, snippet))
            else:
                check_other(words, snippet.place)
                outputs.append(None)
        if None not in outputs:
            check_output(snippet, "".join(outputs))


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
    page.save_files(folder)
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


def test_stale_output_is_found(folder):
    with pytest.raises(AssertionError, match="the page shows"):
        run_blocks([Snippet("sh", "gemmgen --version", "here", "gemmgen 0.0\n")])


def test_output_may_differ_only_in_cut_lines_and_compiled_figures():
    printed = "first\nsecond\nkernel: 168 registers, 1,024 B of shared memory, 0 B of spills\n"
    shown = "first\n...\nkernel: 96 registers, 1,024 B of shared memory, 8 B of spills\n"
    check_output(Snippet("sh", "", "here", shown), printed)
    for stale in (shown.replace("1,024", "2,048"), "second\nfirst\n"):
        with pytest.raises(AssertionError, match="the page shows"):
            check_output(Snippet("sh", "", "here", stale), printed)


@pytest.mark.parametrize("text", ["gemmgen bnech", "gemmgen bench --suit decode"])
def test_a_wrong_mention_is_found(text):
    with pytest.raises(AssertionError, match=r"no command|No such option"):
        check_mentions([Snippet(INLINE, text, "here")])
