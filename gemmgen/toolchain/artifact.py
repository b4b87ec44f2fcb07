"""A built kernel, in memory and as a folder."""

import hashlib
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from gemmgen.codegen.host import render_header, render_launcher
from gemmgen.codegen.source import Source
from gemmgen.errors import ArtifactError, UsageError
from gemmgen.manifest import file as manifest_file
from gemmgen.manifest.format import Manifest, Module
from gemmgen.manifest.index import INDEX_FILE
from gemmgen.manifest.record import BuildRecord, text_digest
from gemmgen.toolchain.folder import BuiltFolder, is_manifest, open_folder, recompile_command
from gemmgen.toolchain.report import KernelReport


@dataclass(frozen=True)
class Artifact:
    """A kernel's manifest and cubins. Only a fresh build also has sources, reports and warnings."""

    manifest: Manifest
    cubins: tuple[bytes, ...] = field(repr=False)  # in the order of the manifest's modules
    sources: tuple[Source, ...] = field(default=(), repr=False)  # in the same order
    reports: tuple[KernelReport, ...] = ()
    warnings: tuple[str, ...] = ()


def write_artifact(
    artifact: Artifact,
    parent_dir: str | os.PathLike[str],
    force: bool = False,
    named_after: str | None = None,
) -> Path:
    """Writes `parent_dir/NAME/`, replacing an earlier build there and leaving other files alone.

    Only `force` replaces an edited source, or the build of a schedule file that has the name by accident.
    """
    name = artifact.manifest.name
    sources = {file: text.encode() for source in artifact.sources for file, text in source.files.items()}
    digests = {file: text_digest(content) for file, content in sources.items()}
    files = sources | output_files(artifact, BuildRecord(digests, digests, named_after), f"{name}.json")
    with _claim(Path(parent_dir) / name, force, named_after) as folder:
        folder.install(files, folder.module_files() - files.keys(), force)
    return folder.path


def write_sources(
    sources: dict[str, str], path: Path, force: bool = False, named_after: str | None = None
) -> Path:
    """Writes the sources of a build that could not compile, and keeps the rest of an earlier build."""
    with _claim(path, force, named_after) as folder:
        folder.install({name: source.encode() for name, source in sources.items()}, set(), force)
    return path


def output_files(artifact: Artifact, record: BuildRecord, manifest_name: str) -> dict[str, bytes]:
    """Returns all but the sources, by file name. The manifest comes last, because it vouches for the rest."""
    manifest = artifact.manifest
    cubins = {module.cubin: cubin for module, cubin in zip(manifest.modules, artifact.cubins, strict=True)}
    launcher = {
        f"{manifest.name}.h": render_header(manifest).encode(),
        f"{manifest.name}.c": render_launcher(manifest, artifact.cubins).encode(),
    }
    digests = {name: text_digest(content) for name, content in launcher.items()}
    record = replace(record, generated=record.generated | digests)
    return cubins | launcher | {manifest_name: manifest_file.to_json(manifest, record).encode()}


def read_artifact(folder: str | os.PathLike[str]) -> Artifact:
    """Reads a built folder, which may have been renamed, and checks all that a launch depends on."""
    path, manifest, record = read_manifest(Path(folder))
    with reading(path.parent):
        cubins = tuple(read_cubin(path.parent, module) for module in manifest.modules)
    if record:
        _warn_of_edits(path.parent, record)
    else:
        _check_symbols(path, manifest, cubins)
    return Artifact(manifest, cubins)


def read_manifest(folder: Path) -> tuple[Path, Manifest, BuildRecord | None]:
    with reading(folder):
        path = find_manifest(folder)
        return path, *manifest_file.read(path.read_bytes(), str(path))


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ArtifactError(f"cannot read {error.filename or folder}: {error.strerror}") from error


@contextmanager
def _claim(path: Path, force: bool, named_after: str | None) -> Iterator[BuiltFolder]:
    if os.path.exists(path / INDEX_FILE):
        raise UsageError(f"{path} holds a library; move it, or give the kernel another name")
    with open_folder(path, f"{path.name}.json") as folder:
        if folder.record and folder.record.named_after != named_after and not force:
            stems = [folder.record.named_after, named_after]
            first, second = (f"the file named {stem!r}" if stem else "another schedule" for stem in stems)
            raise UsageError(
                f"{path} was built from {first}, and {second} gets the same name, since a name is a "
                "C identifier; give each a `name` of its own, build into another folder, or add --force"
            )
        yield folder


def _warn_of_edits(folder: Path, record: BuildRecord) -> None:
    """A launch needs no source, so one that is absent or unreadable is no fault."""
    for name, digest in record.compiled.items():
        with suppress(OSError):
            if text_digest((folder / name).read_bytes()) != digest:
                warnings.warn(
                    f"{folder / name} has been edited since it was compiled, so the old kernel runs; "
                    f"compile it with `{recompile_command(folder)}`",
                    stacklevel=4,
                )


def _check_symbols(path: Path, manifest: Manifest, cubins: tuple[bytes, ...]) -> None:
    """Finds some of the damage to a manifest that is too old to have a checksum."""
    for launch in (launch for variant in manifest.variants for launch in variant.launches):
        if launch.symbol.encode() not in cubins[launch.module]:
            cubin = manifest.modules[launch.module].cubin
            raise ArtifactError(f"{path} is damaged: it launches {launch.symbol}, which {cubin} lacks")


def find_manifest(folder: Path) -> Path:
    if not folder.is_dir():
        raise ArtifactError(f"{folder} is not a folder; give one that `gemmgen build` wrote")
    if (folder / INDEX_FILE).exists():
        raise ArtifactError(f"{folder} is a library, and this needs a single kernel's folder or a schedule")
    named = folder / f"{folder.resolve().name}.json"
    if named.is_file():
        return named
    found = sorted(path for path in folder.glob("*.json") if path.is_file())
    if len(found) > 1:
        found = [path for path in found if is_manifest(path)]
    if len(found) != 1:
        amount = "several manifests" if found else "no manifest"
        raise ArtifactError(f"{folder} holds {amount}; `gemmgen build` writes one, DIR/NAME/NAME.json")
    return found[0]


def read_cubin(folder: Path, module: Module) -> bytes:
    path = folder / module.cubin
    if not path.is_file():
        raise ArtifactError(f"{path} is missing; build the schedule again")
    cubin = path.read_bytes()
    if hashlib.sha256(cubin).hexdigest() != module.sha256:
        raise ArtifactError(f"{path} is damaged: its checksum is not the manifest's; build it again")
    return cubin
