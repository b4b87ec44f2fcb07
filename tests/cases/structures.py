"""A schedule for each way that a kernel synchronizes, and the means to write more."""

from typing import Any

from tests.cases.epilogues import FORMULAS
from tests.cases.pairs import INPUTS


def structure(epilogue: str, tile: str, specialization: str, scheduler: str, **more: Any) -> dict[str, Any]:
    fields = {"tile": tile, "warp_specialization": specialization, "scheduler": scheduler}
    text = FORMULAS[epilogue].written(more.get("grouped", False))
    return {"dtype": "bf16", "epilogue": text, "swap_ab": False, "cluster": "1x1"} | fields | more


def typed(name: str, **stored: str) -> dict[str, Any]:
    """The fields for one of `pairs.INPUTS`."""
    a, b, acc, precision, _ = INPUTS[name]
    scaling = {"scaling": "block"} if name == "block_fp8" else {}
    return {"dtype": {"a": a, "b": b, "acc": acc, **stored}, "precision": precision, **scaling}


_ACROSS_K = {"a": "col", "b": "row", "out": "row"}
_ALONG_K = {"a": "row", "b": "col", "out": "row"}

STRUCTURES = {
    "held_results": structure("bias", "128x256x64", "cooperative", "persistent"),
    "multicast": structure("residual", "128x256x64", "cooperative", "persistent", cluster="2x2"),
    "pingpong": structure("residual", "128x192x64", "pingpong", "persistent", cluster="1x2"),
    "balanced": structure("bias", "128x208x64", "pingpong", "balanced", cluster="2x1"),
    "unspecialized": structure("scales", "128x128x64", "none", "data_parallel", cluster="2x1"),
    "split_in_cluster": structure("bias", "16x64x128", "cooperative", "split_k", split_k=4, swap_ab=True),
    "split_in_workspace": structure("plain", "64x128x64", "pingpong", "split_k", split_k=4),
    "stream_k": structure("mixed", "128x128x64", "cooperative", "stream_k", cluster="2x1"),
    "summing_kernel": structure("bias", "32x64x16", "none", "stream_k", mma="mma_sync", warps="1x1"),
    "short_tile": structure("plain", "16x48x256", "cooperative", "data_parallel", swap_ab=True),
    "promotion": structure("scales", "128x128x128", "cooperative", "persistent", **typed("e4m3")),
    "transposing_repack": structure(
        "plain", "128x128x128", "cooperative", "persistent", **typed("int8"), layout=_ACROSS_K
    ),
    "transposed_in_registers": structure(
        "bias", "256x128x32", "cooperative", "balanced", **typed("tf32"), layout=_ACROSS_K, swap_ab=True
    ),
    "short_transposed_tile": structure(
        "plain", "48x64x96", "pingpong", "persistent", **typed("tf32"), layout=_ACROSS_K, cluster="1x2"
    ),
    "splitting_repack": structure("bias", "128x128x32", "cooperative", "persistent", **typed("split")),
    "gated": structure("gated_outputs", "128x256x64", "cooperative", "persistent", cluster="2x1"),
    "block_scales": structure("bias", "128x128x128", "cooperative", "persistent", **typed("block_fp8")),
    "looking_ahead": structure(
        "bias", "128x256x128", "cooperative", "persistent", **typed("block_fp8"), cluster="2x1", grouped=True
    ),
    "staged_gated_scales": structure(
        "gated", "128x256x128", "cooperative", "split_k", **typed("block_fp8"), split_k=2
    ),
    "staged_straddling_scales": structure(
        "plain", "112x224x128", "cooperative", "persistent", **typed("block_fp8"), cluster="1x2"
    ),
    "looking_ahead_in_turn": structure(
        "plain", "128x96x128", "pingpong", "stream_k", **typed("block_fp8"), stages=3
    ),
    "looking_ahead_unspecialized": structure(
        "gated",
        "80x256x128",
        "none",
        "split_k",
        **typed("block_fp8"),
        split_k=2,
        swap_ab=True,
        warps="1x8",
        stages=3,
    ),
    "groups": structure(
        "gated_biases", "128x128x64", "cooperative", "persistent", grouped=True, cluster="1x2"
    ),
    "groups_in_turn": structure(
        "columns", "128x128x64", "pingpong", "persistent", grouped=True, cluster="2x1", max_sms=2
    ),
    "gathered_rows": structure(
        "gated_outputs", "128x256x64", "cooperative", "persistent", gather="a", grouped=True
    ),
    "gathered_k": structure(
        "mixed",
        "128x128x64",
        "pingpong",
        "persistent",
        gather="b",
        grouped="k",
        layout=_ACROSS_K,
        cluster="1x2",
    ),
    "groups_along_k": structure(
        "mixed", "128x256x64", "cooperative", "persistent", grouped="k", layout=_ACROSS_K, cluster="2x1"
    ),
    "mma_sync_on_tma": structure(
        "residual", "64x64x16", "cooperative", "persistent", **typed("fp64"), cluster="2x1"
    ),
    "simt_on_tma": structure("residual", "64x64x16", "cooperative", "split_k", **typed("fp32"), split_k=2),
    "transposed_in_stage": structure(
        "bias", "64x128x32", "cooperative", "stream_k", **typed("fp32"), layout=_ALONG_K, thread_tile="8x8"
    ),
    "lanes_along_k": structure(
        "bias", "8x32x128", "cooperative", "persistent", **typed("fp32"), layout=_ALONG_K, swap_ab=True
    ),
    "lanes_along_k_in_16_bits": structure(
        "plain", "16x8x256", "cooperative", "stream_k", mma="simt", layout=_ALONG_K
    ),
    "lanes_across_lines": structure(
        "plain", "16x8x128", "none", "stream_k", **typed("fp32"), layout=_ACROSS_K, arch="sm_80"
    ),
    "copy_ring": structure("residual", "64x128x32", "none", "stream_k", arch="sm_80", stages=3),
    "copy_ring_looking_ahead": structure(
        "bias", "128x64x32", "none", "persistent", arch="sm_80", warps="2x1"
    ),
    "fp64_looking_ahead": structure(
        "plain", "64x128x16", "cooperative", "stream_k", **typed("fp64"), cluster="2x1", warps="2x2", stages=3
    ),
    "narrow_loads": structure("bias", "32x32x32", "none", "stream_k", mma="mma_sync", load_bytes=[2, 8]),
    "single_stage": structure(
        "bias", "64x64x16", "none", "persistent", **typed("tf32"), arch="sm_86", stages=1
    ),
    "plain_loads": structure(
        "bias", "64x64x8", "none", "persistent", **typed("fp32"), arch="sm_75", stages=2
    ),
    "own_block_tables": structure("blocks_of_16", "128x128x64", "cooperative", "persistent"),
    "shared_block_tables": structure(
        "chained_blocks", "64x128x64", "cooperative", "persistent", swap_ab=True
    ),
    "block_tables_in_turn": structure("gated_blocks", "64x128x64", "pingpong", "persistent", swap_ab=True),
    "finishers": structure("positions", "128x128x64", "cooperative", "stream_k"),
}
