"""A library's NAME.h and NAME.c, printed from its index and its manifests with the launcher's templates."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gemmgen.codegen import blas
from gemmgen.codegen.c_arguments import Members
from gemmgen.codegen.c_planning import Needs, launches_of, print_when, render_planner, render_reader
from gemmgen.codegen.c_text import wrap
from gemmgen.codegen.environment import render
from gemmgen.codegen.host import launcher_context, status_messages
from gemmgen.language.messages import abridged, listed
from gemmgen.manifest.format import Launch, Manifest
from gemmgen.manifest.index import LibraryIndex, ProductEntry
from gemmgen.manifest.signature import Signature, stored_signature
from gemmgen.targets import TARGETS

_NO_PRODUCT, _FIRST_CHIP_STATUS = -12, -20


def render_library(
    index: LibraryIndex, manifests: Sequence[Manifest], cubins: Sequence[Sequence[bytes]]
) -> tuple[str, str]:
    """Returns the header and the source. Each manifest has one variant, and `cubins` has its modules'."""
    name, handle, needs = index.name, f"{index.name}_library", Needs()
    signatures = [stored_signature(manifests[_any_kernel(product)]) for product in index.products]
    members = Members(signatures)
    readers = {each: f"read_problem_{number}" for number, each in enumerate(dict.fromkeys(signatures))}
    modules = {cubin: number for number, cubin in enumerate(dict.fromkeys(x for own in cubins for x in own))}
    functions: dict[str, Launch] = {}
    kernels = [
        _kernel(number, manifest, [modules[cubin] for cubin in own], functions, members, needs)
        for number, (manifest, own) in enumerate(zip(manifests, cubins, strict=True))
    ]
    chips = {arch: _chip([each for each in manifests if each.arch == arch]) for arch in index.arches}
    routes = blas.list_routes(index.products, signatures)
    statuses = _statuses(index) | (blas.blas_statuses(routes) if routes else {})
    wrong_gpu = f"gemmgen has no kernels for this kind of GPU; the library is for {listed(chips, 'and')}"
    messages = status_messages(name, "library", wrong_gpu, max(chip["cuda"] for chip in chips.values()))
    context = {
        "name": name,
        "handle": handle,
        "members": members,
        "readers": [
            render_reader(x, each, members.paths(each), needs, name, handle) for each, x in readers.items()
        ],
        "products": [
            _product(product, signature, list(chips), needs) | {"reader": readers[signature]}
            for product, signature in zip(index.products, signatures, strict=True)
        ],
        "kernels": kernels,
        "functions": functions,
        "chips": chips,
        "targets": list(TARGETS.values())[::-1],
        "routes": routes,
        "blas_types": blas.TYPES,
        "update_members": {
            members.of(x).path: x for route in routes for x in route.signature.arguments if x.in_epilogue
        },
        "further_statuses": {status: number for status, (number, _) in statuses.items()},
        "messages": messages | {status: message for status, (_, message) in statuses.items()},
        "has_fp32_scales": False,
    }
    context |= launcher_context(manifests, members, needs, list(modules))
    return wrap(render("host/library/header.h.j2", **context)), wrap(
        render("host/library/library.c.j2", **context)
    )


def _any_kernel(product: ProductEntry) -> int:
    return product.kernels_on(next(iter(product.chips)))[0]


def _kernel(
    number: int,
    manifest: Manifest,
    modules: Sequence[int],
    functions: dict[str, Launch],
    members: Members,
    needs: Needs,
) -> dict[str, Any]:
    """Adds the kernel's functions to the library's, each with its module's number in the library."""
    first, prefix, planner = len(functions), f"{number}_", f"plan_kernel_{number}"
    for symbol, launch in launches_of(manifest).items():
        functions[prefix + symbol] = replace(launch, module=modules[launch.module])
    paths = members.paths(stored_signature(manifest))
    return {
        "planner": planner,
        "text": render_planner(planner, manifest, 0, paths, needs, prefix),
        "functions": (first, len(functions)),
        "arch": manifest.arch,
        "schedule": manifest.schedule,
    }


def _chip(manifests: Sequence[Manifest]) -> dict[str, int]:
    """Returns what the kernels of one chip need from a GPU and its driver."""
    return {
        "cuda": max(module.cuda for manifest in manifests for module in manifest.modules),
        "shared_bytes": max(x.shared_bytes for manifest in manifests for x in launches_of(manifest).values()),
    }


def _product(
    product: ProductEntry, signature: Signature, arches: Sequence[str], needs: Needs
) -> dict[str, Any]:
    choosers = []
    for arch in arches:
        if branches := product.chips.get(arch):
            choosers.append({"branches": [(print_when(each.when, needs), each) for each in branches]})
        else:
            message = f"the library has no kernels of the product {product.name} for {arch}"
            choosers.append(
                {"branches": [], "refusal": needs.refusals.setdefault(message, len(needs.refusals))}
            )
    epilogue = product.schedule["epilogue"]
    return {
        **vars(product),
        "signature": signature,
        "epilogue": epilogue if isinstance(epilogue, dict) else {"out": epilogue},
        "choosers": dict(zip(arches, choosers, strict=True)),
    }


def _statuses(index: LibraryIndex) -> dict[str, tuple[int, str]]:
    """Returns the number and the message of each status that says what a library lacks."""
    names, held = abridged([product.name for product in index.products]), listed(index.arches, "and")
    statuses = {
        "error_no_product": (_NO_PRODUCT, f"the library has no product of that number; it has {names}")
    }
    for place, arch in enumerate(TARGETS):
        message = f"this GPU needs kernels for {arch}, and the library is for {held}; add {arch} to --arch"
        statuses[f"error_lacks_{arch}"] = _FIRST_CHIP_STATUS - place, message
    return statuses
