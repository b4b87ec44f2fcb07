"""The C launcher, NAME.h and NAME.c, printed from a manifest alone."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

from gemmgen.codegen.c_arguments import C_TYPES, Members, kind_of
from gemmgen.codegen.c_expressions import RESULT_BITS, SIZE_BITS
from gemmgen.codegen.c_planning import (
    Needs,
    launches_of,
    print_when,
    render_packer,
    render_planner,
    render_reader,
)
from gemmgen.codegen.c_text import c_braces, c_comment, c_string, wrap
from gemmgen.codegen.environment import render
from gemmgen.manifest.format import (
    COUNTER_BYTES,
    FP32_SCALES,
    PLAIN_SHARED_BYTES,
    SCALE_BLOCK,
    WORKSPACE_ALIGNMENT,
    Manifest,
    VariantEntry,
)
from gemmgen.manifest.signature import stored_signature
from gemmgen.targets import TARGETS, Target

# What every header and launcher may refer to.
FACTS: Mapping[str, Any] = {
    "c_types": C_TYPES,
    "majors": {"row": "row-major", "col": "column-major"},
    "scale_block": SCALE_BLOCK,
    "workspace_alignment": WORKSPACE_ALIGNMENT,
    "plain_shared_bytes": PLAIN_SHARED_BYTES,
    "counter_bytes": COUNTER_BYTES,
    "size_bits": SIZE_BITS,
    "result_bits": RESULT_BITS,
    "kind_of": kind_of,
    "comment": c_comment,
    "string": c_string,
    "braces": c_braces,
}


def render_header(manifest: Manifest) -> str:
    epilogue, signature = manifest.schedule.get("epilogue", "acc"), stored_signature(manifest)
    members = Members([signature])
    operands = [each for each in signature.arguments if each.in_epilogue]
    text = render(
        "host/header.h.j2",
        **FACTS,
        **{name: getattr(manifest, name) for name in ("name", "arch", "gated", "block_scaled", "grouped")},
        reduces=signature.reduces,
        cut=signature.cut,
        quantization=signature.quantization,
        gathered=signature.gather and signature.arrays[signature.gather],
        arrays=signature.arrays.values(),
        operands=operands,
        identifiers={each.name: members.of(each).identifier for each in operands},
        has_fp32_scales=signature.scale_dtypes == FP32_SCALES,
        epilogue=epilogue if isinstance(epilogue, dict) else {"out": epilogue},
        further_statuses={},
    )
    return wrap(text)


def render_launcher(manifest: Manifest, cubins: Sequence[bytes]) -> str:
    name, signature, target = manifest.name, stored_signature(manifest), TARGETS[manifest.arch]
    members, needs, handle = Members([signature]), Needs(), f"{name}_kernel"
    paths = members.paths(signature)
    reader = render_reader("read_problem", signature, paths, needs, name, handle)
    variants = []
    for index, variant in enumerate(manifest.variants):
        function = "plan_base" if variant is manifest.variants[-1] else f"plan_variant_{index + 1}"
        text = render_planner(function, manifest, index, paths, needs)
        variants.append({"function": function, "text": text, "when": print_when(variant.when, needs)})
    cuda, packer = max(module.cuda for module in manifest.modules), render_packer(manifest, needs, name)
    text = render(
        "host/launcher.c.j2",
        **launcher_context([manifest], members, needs, cubins),
        name=name,
        handle=handle,
        reader=reader,
        variants=variants,
        packer=packer,
        functions=launches_of(manifest) | {each.symbol: each for each in [manifest.packer] if each},
        target=target,
        cuda=cuda,
        messages=status_messages(name, "kernel", _wrong_gpu(target), cuda),
    )
    return wrap(text)


def launcher_context(
    manifests: Sequence[Manifest], members: Members, needs: Needs, cubins: Sequence[bytes]
) -> dict[str, Any]:
    """Returns what the shared templates need, for a file that launches these manifests."""
    variants = [variant for manifest in manifests for variant in manifest.variants]
    launches = [launch for variant in variants for launch in variant.launches]
    launches += [manifest.packer for manifest in manifests if manifest.packer]
    return {
        **FACTS,
        "sizes": list(dict.fromkeys(size for each in manifests for size in stored_signature(each).sizes)),
        "fields": members.all,
        "block_scaled": any(member.kind == "scales" for member in members.all),
        "refusals": needs.refusals,
        "calls": needs.calls,
        "most_launches": max(len(variant.launches) for variant in variants),
        "most_parameters": max(len(launch.parameters) for launch in launches),
        "most_maps": max(map(_map_count, variants)),
        "cubins": [_rows_of_words(cubin) for cubin in cubins],
    }


def status_messages(name: str, noun: str, wrong_gpu: str, cuda: int) -> dict[str, str]:
    """`noun` is what NAME_load gives, and `cuda` is the major version that the driver must have."""
    rebuild = f", or build the {noun} with gemmgen's cu12 extra and GEMMGEN_NVRTC=12" * (cuda > 12)
    return {
        "ok": "no error",
        "error_null": "a pointer argument is null",
        "error_host_memory": "out of host memory",
        "error_no_context": "no CUDA context is current; call cudaSetDevice or cuCtxSetCurrent first",
        "error_wrong_context": (
            f"the current CUDA context is not the one that the {noun} was loaded into, "
            "or that one has been destroyed or reset"
        ),
        "error_wrong_gpu": wrong_gpu,
        "error_old_driver": f"the driver is older than CUDA {cuda}; update it{rebuild}",
        "error_shared_memory": (
            "this GPU has too little shared memory for the kernel; build it for this GPU's own arch"
        ),
        "error_negative_size": "m, n, k and batch must not be negative",
        "error_too_large": "a size, stride or address is too large",
        "error_small_workspace": f"the workspace is null, or smaller than {name}_workspace_size says",
        "error_misaligned_workspace": f"the workspace must be aligned to {WORKSPACE_ALIGNMENT} bytes",
    }


def _wrong_gpu(target: Target) -> str:
    major, minor = target.capability
    later = f" or a later {major}.x" * (not target.is_exact)
    tegra = ", and no Tegra chip" * bool(target.tegra_minors)
    return f"this GPU cannot run the kernel, which needs compute capability {major}.{minor}{later}{tegra}"


def _map_count(variant: VariantEntry) -> int:
    return sum(each.type == "tensor_map" for launch in variant.launches for each in launch.parameters)


def _rows_of_words(cubin: bytes) -> list[str]:
    padded = cubin + bytes(-len(cubin) % 8)
    words = [f"0x{word:016x}" for (word,) in struct.iter_unpack("<Q", padded)]
    return [", ".join(words[start : start + 5]) for start in range(0, len(words), 5)]
