"""A library's NAME.h and NAME.c, printed from its index and its manifests with the launcher's templates."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gemmgen.codegen import blas
from gemmgen.codegen.c_arguments import Members
from gemmgen.codegen.c_planning import (
    Needs,
    launches_of,
    print_when,
    render_packer,
    render_planner,
    render_reader,
)
from gemmgen.codegen.c_text import wrap
from gemmgen.codegen.environment import render
from gemmgen.codegen.host import launcher_context, status_messages
from gemmgen.language.messages import abridged, listed
from gemmgen.manifest.format import Launch, Manifest
from gemmgen.manifest.index import LibraryIndex, ProductEntry
from gemmgen.manifest.signature import Signature, stored_signature
from gemmgen.targets import TARGETS

_NO_PRODUCT, _NOT_QUANTIZED, _FIRST_CHIP_STATUS = -12, -13, -20


def render_library(
    index: LibraryIndex, manifests: Sequence[Manifest], cubins: Sequence[Sequence[bytes]]
) -> tuple[str, str]:
    """Returns the header and the source. Each manifest has one variant, and `cubins` has its modules'."""
    context = _LibraryPrinter(index, manifests, cubins).context()
    header, source = (render(f"host/library/{file}.j2", **context) for file in ("header.h", "library.c"))
    return wrap(header), wrap(source)


class _LibraryPrinter:
    """Numbers what a library's kernels share, and prints the functions of each."""

    def __init__(
        self, index: LibraryIndex, manifests: Sequence[Manifest], cubins: Sequence[Sequence[bytes]]
    ) -> None:
        self._index, self._manifests, self._cubins = index, manifests, cubins
        self._signatures = [stored_signature(manifests[each.first_kernel]) for each in index.products]
        self._members, self._needs = Members(self._signatures), Needs()
        self._readers = {x: f"read_problem_{i}" for i, x in enumerate(dict.fromkeys(self._signatures))}
        self._modules = {x: i for i, x in enumerate(dict.fromkeys(x for own in cubins for x in own))}
        self._functions: dict[str, Launch] = {}  # each with its module's number in the library

    def context(self) -> dict[str, Any]:
        index, members, needs = self._index, self._members, self._needs
        name, handle = index.name, f"{index.name}_library"
        readers = [
            render_reader(function, signature, members.paths(signature), needs, name, handle)
            for signature, function in self._readers.items()
        ]
        products = list(map(self._product, index.products, self._signatures))
        packers = {number for product in products for number in product["packers"].values()}
        kernels = [self._kernel(number, number in packers) for number in range(len(self._manifests))]
        chips = {arch: _chip([x for x in self._manifests if x.arch == arch]) for arch in index.arches}
        routes = blas.list_routes(index.products, self._signatures)
        statuses = _statuses(index) | (blas.blas_statuses(routes) if routes else {})
        wrong_gpu = f"gemmgen has no kernels for this kind of GPU; the library is for {listed(chips, 'and')}"
        messages = status_messages(name, "library", wrong_gpu, max(chip["cuda"] for chip in chips.values()))
        return {
            **launcher_context(self._manifests, members, needs, list(self._modules)),
            "name": name,
            "handle": handle,
            "members": members,
            "has_fp32_scales": False,  # products may differ in the types of their scales
            "readers": readers,
            "products": products,
            "kernels": kernels,
            "functions": self._functions,
            "has_packers": bool(packers),
            "chips": chips,
            "targets": list(TARGETS.values())[::-1],
            "routes": routes,
            "blas_types": blas.TYPES,
            "update_members": {
                members.of(x).path: x for route in routes for x in route.signature.arguments if x.in_epilogue
            },
            "further_statuses": {status: number for status, (number, _) in statuses.items()},
            "messages": messages | {status: message for status, (_, message) in statuses.items()},
        }

    def _kernel(self, number: int, packs: bool) -> dict[str, Any]:
        manifest, first, needs = self._manifests[number], len(self._functions), self._needs
        prefix, planner = f"{number}_", f"plan_kernel_{number}"
        for launch in [*launches_of(manifest).values(), *filter(None, [manifest.packer] * packs)]:
            module = self._modules[self._cubins[number][launch.module]]
            self._functions[prefix + launch.symbol] = replace(launch, module=module)
        paths = self._members.paths(stored_signature(manifest))
        return {
            "planner": planner,
            "text": render_planner(planner, manifest, 0, paths, needs, prefix),
            "packer": packs and render_packer(manifest, needs, self._index.name, prefix, f"_{number}"),
            "functions": (first, len(self._functions)),
            "arch": manifest.arch,
            "schedule": manifest.schedule,
        }

    def _product(self, product: ProductEntry, signature: Signature) -> dict[str, Any]:
        epilogue = product.schedule["epilogue"]
        return {
            **vars(product),
            "signature": signature,
            "reader": self._readers[signature],
            "epilogue": epilogue if isinstance(epilogue, dict) else {"out": epilogue},
            "choosers": {arch: self._chooser(product, arch) for arch in self._index.arches},
            "packers": {
                arch: product.kernels_on(arch)[0] for arch in product.chips if signature.quantization
            },
        }

    def _chooser(self, product: ProductEntry, arch: str) -> dict[str, Any]:
        if branches := product.chips.get(arch):
            return {"branches": [(print_when(each.when, self._needs), each) for each in branches]}
        message = f"the library has no kernels of the product {product.name} for {arch}"
        return {"branches": [], "refusal": self._needs.refusal(message)}


def _chip(manifests: Sequence[Manifest]) -> dict[str, int]:
    """Returns what the kernels of one chip need from a GPU and its driver."""
    return {
        "cuda": max(module.cuda for manifest in manifests for module in manifest.modules),
        "shared_bytes": max(x.shared_bytes for manifest in manifests for x in launches_of(manifest).values()),
    }


def _statuses(index: LibraryIndex) -> dict[str, tuple[int, str]]:
    """Returns the number and the message of each status that says what a library lacks."""
    names, held = abridged([product.name for product in index.products]), listed(index.arches, "and")
    statuses = {
        "error_no_product": (_NO_PRODUCT, f"the library has no product of that number; it has {names}"),
        "error_not_quantized": (_NOT_QUANTIZED, "this product has no quantized weight to pack"),
    }
    for place, arch in enumerate(TARGETS):
        message = f"this GPU needs kernels for {arch}, and the library is for {held}; add {arch} to --arch"
        statuses[f"error_lacks_{arch}"] = _FIRST_CHIP_STATUS - place, message
    return statuses
