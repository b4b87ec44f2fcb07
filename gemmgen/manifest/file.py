"""A manifest as JSON. Reading trusts nothing: a launcher may rely on whatever comes out."""

import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, get_args

from gemmgen.dtypes import DTYPES, INDEX_SIZES, SCALE_TYPES
from gemmgen.errors import ArtifactError
from gemmgen.language.schedule import Expr
from gemmgen.language.tree import ELEMENTS, OperandKind
from gemmgen.manifest.checksum import is_intact, with_checksum
from gemmgen.manifest.format import (
    FORMAT,
    FP32_SCALES,
    OLDEST_CUDA,
    OUTPUT_KINDS,
    SCALAR_TYPES,
    TENSOR_MAP_TYPES,
    Launch,
    Manifest,
    Matrix,
    Module,
    OperandEntry,
    Parameter,
    Requirement,
    TensorMap,
    Value,
    VariantEntry,
)
from gemmgen.manifest.nodes import JsonNode, print_json, read_json
from gemmgen.manifest.packed import plain_arrays
from gemmgen.manifest.record import FILE_NAME, BuildRecord
from gemmgen.manifest.signature import MATRICES, Signature, stored_signature
from gemmgen.quantized.formats import FORMATS
from gemmgen.quantized.packing import LAYOUT_VERSION, Quantization, legal_group_sizes
from gemmgen.targets import TARGETS

_KEYS = ("format", "generator", "build", *(each.name for each in dataclasses.fields(Manifest)))
_SIZES = frozenset({"m", "n", "k", "batch"})


def to_json(manifest: Manifest, record: BuildRecord | None = None) -> str:
    document = _document(manifest)
    if record:
        document["build"] = {key: value for key, value in vars(record).items() if value is not None}
    return print_json(with_checksum(document)) + "\n"


def _document(manifest: Manifest) -> dict[str, Any]:
    """A manifest has the oldest format that can describe it, so that older launchers still read it."""
    document = {"format": FORMAT, "generator": "gemmgen", **dataclasses.asdict(manifest)}
    if manifest.quantization:
        document["quantization"]["layout_version"] = LAYOUT_VERSION
        return document
    del document["quantization"], document["packer"]
    document["format"] = 3
    if manifest.gather or manifest.grouped == "k":
        return document
    del document["gather"], document["index_dtype"]
    document["format"] = 2
    if manifest.scale_dtypes == FP32_SCALES and not stored_signature(manifest).reduces:
        del document["scale_dtypes"]
        document["format"] = 1
    return document


def from_json(text: str | bytes, file: str) -> Manifest:
    return read(text, file)[0]


def read(text: str | bytes, file: str) -> tuple[Manifest, BuildRecord | None]:
    """`file` names the text in errors. Keys that this version does not know are ignored."""
    root = read_json(text, file)
    version = root["format"].integer(1)
    if version > FORMAT:
        raise ArtifactError(
            f"{file} has format {version}, and this gemmgen reads up to {FORMAT}; "
            "upgrade gemmgen, or build the schedule again"
        )
    manifest, record = _manifest(root), _record(root["build"]) if "build" in root.value else None
    if not is_intact(root.value, _KEYS):
        raise ArtifactError(f"{file} is damaged: its checksum does not match it; build the schedule again")
    return manifest, record


@dataclasses.dataclass(frozen=True)
class _Referents:
    """Holds what a variant may refer to."""

    variables: frozenset[str]
    scalars: Mapping[str, str]  # the type of each one's parameter
    module_count: int


def _manifest(root: JsonNode) -> Manifest:
    operands = _operands(root["operands"])
    modules = tuple(map(_module, root["modules"].items(1)))
    root["modules"].distinct([module.cubin for module in modules])
    variants = root["variants"].items(1)
    variants[-1]["when"].choice([1])
    outputs = [each.name for each in operands if each.kind in OUTPUT_KINDS]
    reduces = any(OUTPUT_KINDS.get(each.kind, ELEMENTS) != ELEMENTS for each in operands)
    root["format"].integer(2 if reduces else 1)
    if not reduces or any(item.value == "out" for item in root["outputs"].items()):
        outputs.insert(0, "out")
    order = [item.choice(outputs) for item in root["outputs"].items(len(outputs), len(outputs))]
    root["outputs"].distinct(order)
    flags = {name: root[name].boolean() for name in ("gated", "block_scaled")} | _groups_and_gather(root)
    stored: dict[str, Any] = {name: _matrix(root[name]) for name in MATRICES}
    stored |= {"operands": operands, "outputs": tuple(order), "scale_dtypes": FP32_SCALES, **flags}
    if root["format"].value >= 2:
        stored["scale_dtypes"] = tuple(item.choice(SCALE_TYPES) for item in root["scale_dtypes"].items(2, 2))
    stored["quantization"] = _quantization(root["quantization"]) if root["format"].value >= 4 else None
    signature = Signature(**stored)
    parts = "", ".ld", ".step", ".batch_stride"
    variables = {array.variable + part for array in signature.arrays.values() for part in parts}
    variables |= {f"resident.{symbol}" for symbol in _symbols(variants)}
    scalars = {each.variable: SCALAR_TYPES[each.dtype] for each in signature.with_role("scalar")}
    variables |= {*signature.sizes, "sm_count", "workspace"}
    scope = _Referents(frozenset(variables), scalars, len(modules))
    if signature.quantization:
        known = frozenset({"n", "k", "batch", "sm_count", "packed", *plain_arrays(signature.quantization)})
        stored["packer"] = _launch(root["packer"], _Referents(known, {}, len(modules)))
    return Manifest(
        name=root["name"].text(),
        arch=root["arch"].choice(TARGETS),
        schedule=root["schedule"].mapping(),
        modules=modules,
        variants=tuple(_variant(variant, scope) for variant in variants),
        **stored,
    )


def _groups_and_gather(root: JsonNode) -> dict[str, Any]:
    if root["format"].value < 3:
        return {"grouped": root["grouped"].boolean(), "gather": None, "index_dtype": "int32"}
    grouped, gather = root["grouped"], root["gather"]
    return {
        "grouped": grouped.expect(type(grouped.value) is bool or grouped.value == "k", 'true, false or "k"'),
        "gather": gather.expect(gather.value in (None, "a", "b"), '"a", "b" or null'),
        "index_dtype": root["index_dtype"].choice(INDEX_SIZES),
    }


def _quantization(node: JsonNode) -> Quantization:
    node["layout_version"].choice([LAYOUT_VERSION])
    format = FORMATS[node["format"].choice(FORMATS)]
    sizes = legal_group_sizes(format)
    scale_dtype = node["scale_dtype"].choice(format.stored_scale_types)
    return Quantization(
        format.name, node["group_size"].choice(sizes), scale_dtype, node["zero_points"].boolean()
    )


def _matrix(node: JsonNode) -> Matrix:
    return Matrix(node["dtype"].choice(DTYPES), node["layout"].choice(("row", "col")))


def _module(node: JsonNode) -> Module:
    return Module(
        node["cubin"].text(r"[A-Za-z0-9_]+\.cubin", "the plain name of a .cubin file"),
        node["sha256"].text("[0-9a-f]{64}", "64 hexadecimal digits"),
        node["cuda"].integer(OLDEST_CUDA, 999) if "cuda" in node.mapping() else OLDEST_CUDA,
    )


def _record(node: JsonNode) -> BuildRecord:
    def digests(files: JsonNode) -> dict[str, str]:
        if not all(re.fullmatch(FILE_NAME, name) for name in files.mapping()):
            files.refuse("must have plain file names as its keys")
        return {name: files[name].text("[0-9a-f]{64}", "64 hexadecimal digits") for name in files.mapping()}

    stem = node["named_after"].text("(?s).+", "text") if "named_after" in node.mapping() else None
    return BuildRecord(digests(node["generated"]), digests(node["compiled"]), stem)


def _operands(node: JsonNode) -> tuple[OperandEntry, ...]:
    node.distinct([item["name"].text() for item in node.items()])
    scalars = [item["name"].text() for item in node.items() if item["kind"].value == "scalar"]
    return tuple(
        OperandEntry(
            name=item["name"].text(),
            kind=item["kind"].choice((*get_args(OperandKind), *OUTPUT_KINDS)),
            dtype=item["dtype"].choice(SCALAR_TYPES if item["kind"].value == "scalar" else DTYPES),
            batched=item["batched"].boolean(),
            unless_zero=tuple(name.choice(scalars) for name in item["unless_zero"].items()),
        )
        for item in node.items()
    )


def _symbols(variants: list[JsonNode]) -> Iterator[str]:
    first: dict[str, JsonNode] = {}
    for variant in variants:
        for launch in variant["launches"].items():
            symbol = launch["symbol"].text()
            for key in ("module", "block", "cluster", "shared_bytes"):
                if launch[key].value != first.setdefault(symbol, launch)[key].value:
                    launch[key].refuse(f"differs from that of an earlier launch of {symbol}")
            yield symbol


def _variant(node: JsonNode, scope: _Referents) -> VariantEntry:
    values = []
    for item in node["values"].items():
        name = item["name"].text("[a-z_][a-z0-9_]*", "a lower-case C identifier")
        item["name"].expect(name not in scope.variables, "a new name")
        values.append(Value(name, item["value"].expression(scope.variables)))
        scope = dataclasses.replace(scope, variables=scope.variables | {name})
    return VariantEntry(
        when=node["when"].expression(_SIZES),
        values=tuple(values),
        requires=tuple(
            Requirement(
                item["holds"].expression(scope.variables), item["message"].text(".+", "a line of text")
            )
            for item in node["requires"].items()
        ),
        workspace=node["workspace"].expression(scope.variables - {"workspace"}),
        launches=tuple(_launch(item, scope) for item in node["launches"].items(1)),
    )


def _launch(node: JsonNode, scope: _Referents) -> Launch:
    return Launch(
        when=node["when"].expression(scope.variables),
        module=node["module"].integer(0, scope.module_count - 1),
        symbol=node["symbol"].text(),
        grid=node["grid"].triple(lambda size: size.expression(scope.variables)),
        block=node["block"].triple(lambda size: size.integer(1, 1024)),
        cluster=node["cluster"].triple(lambda size: size.integer(1, 16)),
        shared_bytes=node["shared_bytes"].integer(0),
        programmatic=node["programmatic"].boolean(),
        parameters=tuple(_parameter(item, scope) for item in node["parameters"].items(1)),
    )


def _parameter(node: JsonNode, scope: _Referents) -> Parameter:
    kind: Any = node["type"].choice(("i32", "i64", "pointer", *SCALAR_TYPES.values(), "tensor_map"))
    value: Expr | TensorMap
    if kind == "tensor_map":
        value = _tensor_map(node["value"], scope.variables)
    elif kind in SCALAR_TYPES.values():
        value = node["value"].choice([name for name, carrier in scope.scalars.items() if carrier == kind])
    else:
        value = node["value"].expression(scope.variables)
    return Parameter(node["name"].text(), kind, value)


def _tensor_map(node: JsonNode, variables: Collection[str]) -> TensorMap:
    rank = len(node["sizes"].items(1, 5))
    return TensorMap(
        when=node["when"].expression(variables),
        dtype=node["dtype"].choice(TENSOR_MAP_TYPES),
        address=node["address"].expression(variables),
        sizes=tuple(size.expression(variables) for size in node["sizes"].items()),
        strides=tuple(stride.expression(variables) for stride in node["strides"].items(rank - 1, rank - 1)),
        box=tuple(
            size.integer(1, 256) if isinstance(size.value, int) else size.expression(variables)
            for size in node["box"].items(rank, rank)
        ),
        swizzle=node["swizzle"].choice((0, 32, 64, 128)),
        l2_promotion=node["l2_promotion"].choice((0, 64, 128, 256)),
    )
