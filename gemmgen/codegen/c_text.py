"""Names and text that are safe to print in C and C++."""

import re
from collections.abc import Collection, Iterable

from gemmgen.language.names import KEYWORDS

_WIDTH = 110

# The lower-case macros of compilers and of the C and POSIX libraries, and a keyword of C++26.
_RESERVED = re.compile(
    r"""
    complex|errno|h_addr|h_errno|i386|imaginary|linux|math_errhandling|noreturn|s6_addr|sched_priority
    |sa_handler|sa_sigaction|si_(addr|band|fd|int|pid|ptr|status|uid|value)|st_[acm]time|stderr|stdin|stdout|unix
    |contract_assert
    # The shapes of nearly all other macros: EOF, PRId64, cuMemAlloc, cudaStreamDefault.
    |([A-Z]|cu[A-Z]|cuda[A-Z]).*
    """,
    re.VERBOSE,
)


def c_names(names: Iterable[str], taken: Collection[str] = ()) -> dict[str, str]:
    """Gives each name a distinct C identifier: itself, unless it could be a keyword or a macro."""
    names = list(names)
    chosen: dict[str, str] = {}
    for name in names:
        identifier = name
        if name.startswith("_"):
            # No suffix is safe on these: `__LINE_` and `_SIZE_T` would become macros.
            identifier = "operand" + name
        elif name in KEYWORDS.split() or _RESERVED.fullmatch(name) or name in taken:
            identifier += "_"
        while identifier != name and (identifier in names or identifier in chosen.values()):
            identifier += "_"
        chosen[name] = identifier
    return chosen


def c_string(text: str) -> str:
    """Returns a literal. A question mark is escaped since two would open a trigraph."""
    escaped = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
        for byte in text.encode(errors="replace")
    )
    return '"' + "".join(escaped) + '"'


def c_braces(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def c_comment(text: str) -> str:
    """Returns text that cannot leave the one-line comment that it is put in."""
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", re.sub(r"[^ -~]", " ", text))


def wrap(source: str) -> str:
    """Breaks long statements, whose length no template can know. Strings and comments stay whole."""
    lines = []
    for line in source.split("\n"):
        margin, depth = len(line) - len(line.lstrip()) + 4, 0
        while len(line) > _WIDTH and (place := _best_break(line)):
            lines.append(line[:place])
            depth += _depth(line[:place])
            line = " " * (margin + 4 * min(depth, 4)) + line[place + 1 :]
        lines.append(line)
    return "\n".join(lines)


def _best_break(line: str) -> int | None:
    """Finds the last of the least nested places that leave a fair share on the line."""
    code = re.split(r'"|/\*|^ \*|^#', line)[0]
    places = [
        found.start()
        for found in re.finditer(r"(?<=,) | (?=(&&|\|\||[?:+]) )", code)
        if _WIDTH // 3 < found.start() <= _WIDTH
    ]
    return max(places, key=lambda place: (-_depth(code[:place]), place), default=None)


def _depth(code: str) -> int:
    return code.count("(") - code.count(")")
