"""The members of NAME_args, for one Signature or for all those of a library."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from gemmgen.codegen.c_text import c_names
from gemmgen.manifest.signature import ArgumentSpec, Signature

# What a caller's elements are in C, or in CUDA's own headers.
C_TYPES = {
    "fp16": "__half",
    "bf16": "__nv_bfloat16",
    "fp32": "float",
    "fp64": "double",
    "e4m3": "__nv_fp8_e4m3",
    "e5m2": "__nv_fp8_e5m2",
    "e8m0": "__nv_fp8_e8m0",
    "int8": "int8_t",
    "int32": "int32_t",
    "int64": "int64_t",
}


@dataclass(frozen=True)
class StructMember:
    identifier: str
    kind: str
    spec: ArgumentSpec  # the first of the arguments that it carries

    @property
    def path(self) -> str:
        return f"operands.{self.identifier}" if self.spec.in_epilogue else self.identifier


def kind_of(spec: ArgumentSpec) -> str:
    """Returns a scalar's C type, "pointer" for an array with no strides, or the suffix of a struct's name."""
    if spec.role == "scalar":
        return C_TYPES[spec.dtype]
    return "pointer" if spec.is_bare else spec.role if spec.role in ("output", "scales") else "input"


class Members:
    """Arguments of one name and kind share a member. Where a name has several kinds, each is a suffix."""

    def __init__(self, signatures: Iterable[Signature]) -> None:
        specs: dict[tuple[str, str], ArgumentSpec] = {}
        for spec in (spec for signature in signatures for spec in signature.arguments):
            specs.setdefault((spec.variable, kind_of(spec)), spec)
        kinds = Counter(variable for variable, _ in specs)
        labels = {}
        taken = {spec.label for spec in specs.values()}
        for (variable, kind), spec in specs.items():
            label = spec.label
            if kinds[variable] > 1:
                label += f"_{kind}"
                while label in taken:
                    label += "_"
                taken.add(label)
            labels[variable, kind] = label
        safe = c_names(labels[key] for key, spec in specs.items() if spec.in_epilogue)
        self._members = {
            key: StructMember(safe[labels[key]] if spec.in_epilogue else labels[key], key[1], spec)
            for key, spec in specs.items()
        }

    @property
    def all(self) -> list[StructMember]:
        return list(self._members.values())

    def of(self, spec: ArgumentSpec) -> StructMember:
        return self._members[spec.variable, kind_of(spec)]

    def paths(self, signature: Signature) -> dict[str, str]:
        """Says where in NAME_args each argument is, by its name."""
        return {spec.name: self.of(spec).path for spec in signature.arguments}
