"""Why a call copies an operand first, in words that say how to avoid it."""

from collections.abc import Iterator

from gemmgen.language.schedule import Layout
from gemmgen.manifest.signature import stored_signature
from gemmgen.runtime.context import Context
from gemmgen.runtime.packing import Address, Evaluation
from gemmgen.runtime.problem import LAYOUT_NAMES, CallProblem
from gemmgen.runtime.strides import Strides, signature_strides
from gemmgen.toolchain.artifact import Artifact

_COST = "on every such call, which costs a copy"


def explain_repacks(
    artifact: Artifact, context: Context, problem: CallProblem, launch_count: int
) -> Iterator[str]:
    """Yields a warning for each cause that the caller could avoid, in a call that makes so many launches."""
    if launch_count <= 1:
        return
    manifest, signature = artifact.manifest, stored_signature(artifact.manifest)
    strides = signature_strides(manifest.name, signature, problem)
    # What would still be copied if every input were aligned is copied for its layout.
    pitch = -(-max(problem.m, problem.n, problem.k) // 16) * 16
    kept = ("out", "b") if problem.weight else ("out",)
    tidy = {
        name: each if name in kept else Strides(pitch, 1, pitch if each.batch_stride else 0)
        for name, each in strides.items()
    }
    addresses = {name: Address(index) for index, name in enumerate(strides)}
    aligned = Evaluation(artifact, context, problem, tidy, addresses)
    cause = "a grouped product reads it" if manifest.grouped else "the tensor cores read this type"
    way, wanted = (
        ("across", Layout("col", "row")) if signature.cut == "k" else ("along", Layout("row", "col"))
    )
    if manifest.schedule.get("precision") != "split":  # which copies both, whatever their layouts
        for spec in signature.with_role("factor"):
            name, layout = spec.name, getattr(wanted, spec.name)
            if spec.layout != layout and not aligned.get(f"{name}_aligned", True):
                cure = f"store {name} {LAYOUT_NAMES[layout]}"
                yield f"gemmgen repacks {name} {_COST}: {cause} only {way} K; {cure}"
    if launch_count > len(aligned.launches):
        yield (
            f"gemmgen repacks an operand {_COST}; give each matrix a unit stride, "
            "and a pointer and other strides that are multiples of 16 bytes"
        )
