"""Says which of a library's products NAME_gemm can run, and with which of BLAS's arguments."""

from collections.abc import Sequence
from dataclasses import dataclass

from gemmgen.dtypes import DTYPES
from gemmgen.language.epilogue import parse_epilogue
from gemmgen.language.messages import abridged
from gemmgen.manifest.index import ProductEntry
from gemmgen.manifest.signature import MATRICES, Signature

TYPES = (*(name for name in DTYPES if name != "e8m0"), "tf32")
UPDATE = "alpha * acc + beta * c[m, n]"
_ARGUMENTS = {"acc": {*MATRICES}, parse_epilogue(UPDATE).text: {*MATRICES, "alpha", "beta", "c"}}

# BLAS numbers an invalid argument by its place in the call, and so do these statuses.
_ARGUMENT_STATUS = -50
_INVALID = {
    1: "transa must be N, T or C",
    2: "transb must be N, T or C",
    3: "m must not be negative",
    4: "n must not be negative",
    5: "k must not be negative",
    8: "lda must be at least 1, and at least m, or k if a is transposed",
    10: "ldb must be at least 1, and at least k, or n if b is transposed",
    13: "ldc must be at least 1, and at least m",
}
_FIRST_LACKING_STATUS = -40


@dataclass(frozen=True)
class BlasRoute:
    """Describes a product in BLAS's terms. A row-major one computes the transpose, so A and B swap."""

    product: ProductEntry
    signature: Signature
    is_swapped: bool
    is_update: bool  # it has alpha, beta and c
    transposes: tuple[bool, bool]
    types: tuple[str, str, str]
    sizes: tuple[int, int, int]  # that it was chosen for, or 0

    def __str__(self) -> str:
        letters = ", ".join("NT"[each] for each in self.transposes)
        return (
            f"{letters}; {', '.join(self.types)}{'' if self.is_update else '; only alpha = 1 and beta = 0'}"
        )


def _route(product: ProductEntry, signature: Signature) -> BlasRoute | None:
    arguments = {spec.name: spec for spec in signature.arguments}
    a, b, out = signature.a, signature.b, signature.out
    if (
        arguments.keys() != _ARGUMENTS.get(str(product.schedule["epilogue"]))
        or ("c" in arguments and arguments["c"].dtype != out.dtype)
        or signature.quantization
        or product.sizes.get("batch", 1) > 1
    ):
        return None
    m, n, k = (product.sizes.get(size, 0) for size in "mnk")
    if is_swapped := out.layout == "row":
        a, b, m, n = b, a, n, m
    a_type, b_type = ("tf32" if product.schedule["precision"] == "tf32" else x.dtype for x in (a, b))
    transposes = a.layout != out.layout, b.layout != out.layout
    types = a_type, b_type, out.dtype
    return BlasRoute(product, signature, is_swapped, "c" in arguments, transposes, types, (m, n, k))


def list_routes(products: Sequence[ProductEntry], signatures: Sequence[Signature]) -> list[BlasRoute]:
    """The plain products come first. A lower precision serves only the types that the full one does not."""
    routes = [route for pair in zip(products, signatures, strict=True) if (route := _route(*pair))]
    full = {each.types for each in routes if each.product.schedule["precision"] == "full"}
    kept = [x for x in routes if x.product.schedule["precision"] == "full" or x.types not in full]
    return sorted(kept, key=lambda route: route.is_update)


def blas_statuses(routes: Sequence[BlasRoute]) -> dict[str, tuple[int, str]]:
    """Returns the number and the message of each status that only NAME_gemm gives."""
    held = abridged(list(dict.fromkeys("{} x {} -> {}".format(*route.types) for route in routes)))
    messages = {"error_lacks_types": f"the library has no product of these types for this GPU; it has {held}"}
    for transa, transb in ("nn", "nt", "tn", "tt"):
        a, b = ("col" if each == "n" else "row" for each in (transa, transb))
        messages[f"error_lacks_{transa}{transb}"] = (
            f"the library has no product of these types with transa = {transa.upper()} and transb = "
            f"{transb.upper()}; add one with layout: {{a: {a}, b: {b}, out: col}}"
        )
    messages["error_lacks_scalars"] = (
        f"the library has this product only for alpha = 1 and beta = 0; add one with epilogue: {UPDATE}"
    )
    lacking = {name: (_FIRST_LACKING_STATUS - i, text) for i, (name, text) in enumerate(messages.items())}
    return lacking | {
        f"error_argument_{text.split()[0]}": (_ARGUMENT_STATUS - place, text)
        for place, text in _INVALID.items()
    }
