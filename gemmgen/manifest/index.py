"""A library's index, which says which manifest runs each product at each size on each chip."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from itertools import pairwise
from typing import Any

from gemmgen.errors import ArtifactError
from gemmgen.language.schedule import Expr
from gemmgen.manifest.checksum import is_intact, with_checksum
from gemmgen.manifest.expressions import evaluate
from gemmgen.manifest.nodes import JsonNode, print_json, read_json
from gemmgen.manifest.record import FILE_NAME
from gemmgen.targets import TARGETS

FORMAT = 1
INDEX_FILE = "gemmgen-library.json"  # no kernel's manifest has this name, which is not an identifier
KERNEL_FOLDER = "kernels"
DIGEST_LENGTH = 16  # of the files in that folder, which are named by their contents
DIGEST = f"[0-9a-f]{{{DIGEST_LENGTH}}}"
SIZES = ("m", "n", "k", "batch")


@dataclass(frozen=True)
class Ranges:
    """Chooses a kernel by one size, for the problems that meet a condition."""

    when: Expr
    size: str
    limits: tuple[int, ...]  # rising
    kernels: tuple[int, ...]  # for the sizes up to each limit, and then for all larger ones


@dataclass(frozen=True)
class ProductEntry:
    name: str
    schedule: dict[str, Any]  # the fields that say what it computes, in a schedule file's form
    sizes: dict[str, int]  # that its kernels were chosen for. They compute any others too
    chips: dict[str, tuple[Ranges, ...]]  # the first whose `when` holds decides, and the last always does

    @property
    def first_kernel(self) -> int:
        """All its kernels take the same arguments, so this one can speak for them."""
        return next(iter(self.chips.values()))[0].kernels[0]

    def kernel_for(self, arch: str, sizes: Mapping[str, int]) -> int:
        ranges = next(each for each in self.chips[arch] if evaluate(each.when, sizes))
        return ranges.kernels[bisect_left(ranges.limits, sizes[ranges.size])]

    def kernels_on(self, arch: str) -> list[int]:
        return sorted({kernel for ranges in self.chips.get(arch, ()) for kernel in ranges.kernels})


@dataclass(frozen=True)
class LibraryIndex:
    name: str
    kernels: tuple[str, ...]  # the start of each manifest's checksum, which is also its file's stem
    products: tuple[ProductEntry, ...]
    generated: dict[str, str] = field(default_factory=dict)  # the digests of NAME.h and NAME.c

    @property
    def arches(self) -> list[str]:
        """Lists the oldest first, and last any that only a later gemmgen knows."""
        held = [arch for product in self.products for arch in product.chips]
        return list(dict.fromkeys([*(arch for arch in TARGETS if arch in held), *held]))


_KEYS = ("format", "generator", *(each.name for each in fields(LibraryIndex)))


def index_to_json(index: LibraryIndex) -> str:
    return print_json(with_checksum({"format": FORMAT, "generator": "gemmgen", **asdict(index)})) + "\n"


def read_index(text: str | bytes, file: str) -> LibraryIndex:
    """`file` names the text in errors. Keys that this version does not know are ignored."""
    root = read_json(text, file)
    if (version := root["format"].integer(1)) > FORMAT:
        raise ArtifactError(
            f"{file} has format {version}, and this gemmgen reads up to {FORMAT}; "
            "upgrade gemmgen, or build the library again"
        )
    kernels = tuple(item.text(DIGEST, "a manifest's digest") for item in root["kernels"].items(1))
    products = tuple(_product(item, len(kernels)) for item in root["products"].items(1))
    root["products"].distinct([product.name for product in products])
    generated = {
        name: root["generated"][name].text(FILE_NAME, "text") for name in root["generated"].mapping()
    }
    if not is_intact(root.value, _KEYS):
        raise ArtifactError(f"{file} is damaged: its checksum does not match it; build the library again")
    return LibraryIndex(root["name"].text(), kernels, products, generated)


def _product(node: JsonNode, kernel_count: int) -> ProductEntry:
    chips = {}
    for arch in node["chips"].expect(node["chips"].mapping(), "an object with at least one arch"):
        items = node["chips"][arch].items(1)
        items[-1]["when"].choice([1])
        chips[arch] = tuple(_ranges(item, kernel_count) for item in items)
    sizes = {size: node["sizes"][size].integer(1) for size in SIZES if size in node["sizes"].mapping()}
    return ProductEntry(node["name"].text(), node["schedule"].mapping(), sizes, chips)


def _ranges(node: JsonNode, kernel_count: int) -> Ranges:
    limits, kernels = _integers(node["limits"]), _integers(node["kernels"])
    node["limits"].expect(all(low < high for low, high in pairwise(limits)), "rising")
    holds = len(kernels) == len(limits) + 1 and min(kernels) >= 0 and max(kernels) < kernel_count
    node["kernels"].expect(holds, "one kernel's number for each range")
    return Ranges(node["when"].expression(SIZES), node["size"].choice(SIZES), limits, kernels)


def _integers(node: JsonNode) -> tuple[int, ...]:
    """A server reads thousands of these before its first call, so they are checked together."""
    holds = isinstance(node.value, list) and set(map(type, node.value)) <= {int}
    return tuple(node.expect(holds, "a list of integers"))
