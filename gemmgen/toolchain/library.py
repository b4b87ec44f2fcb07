"""A built library as a folder: an index, NAME.h and NAME.c, and the kernels' manifests and cubins."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gemmgen.codegen.library import render_library
from gemmgen.errors import ArtifactError, UsageError
from gemmgen.manifest import file as manifest_file
from gemmgen.manifest.index import (
    DIGEST,
    DIGEST_LENGTH,
    INDEX_FILE,
    KERNEL_FOLDER,
    LibraryIndex,
    ProductEntry,
    index_to_json,
    read_index,
)
from gemmgen.manifest.record import text_digest
from gemmgen.toolchain.artifact import Artifact, read_cubin, reading
from gemmgen.toolchain.folder import is_built_file, open_folder

_KERNEL_FILE = re.compile(rf"{DIGEST}\.(json|cubin)")


def is_library(folder: str | os.PathLike[str]) -> bool:
    return os.path.exists(Path(folder, INDEX_FILE))


def write_library(
    name: str, products: Sequence[ProductEntry], kernels: Sequence[Artifact], parent_dir: Path
) -> Path:
    """Writes `parent_dir/NAME/`, replacing an earlier library there and leaving other files alone."""
    path = parent_dir / name
    if is_built_file(path / f"{name}.json"):
        raise UsageError(f"{path} holds a single kernel; move it, or give the library another name")
    stems, stored = _kernel_files(kernels)
    index = LibraryIndex(name, stems, tuple(products))
    header, source = render_library(index, [each.manifest for each in kernels], [x.cubins for x in kernels])
    launcher = {f"{name}.h": header.encode(), f"{name}.c": source.encode()}
    index = replace(index, generated={file: text_digest(content) for file, content in launcher.items()})
    with open_folder(path, INDEX_FILE) as folder:
        with suppress(ArtifactError):
            folder.vouch_for(LibraryFolder(path).index.generated)
        earlier = [file for file in path.glob(f"{KERNEL_FOLDER}/*") if _KERNEL_FILE.fullmatch(file.name)]
        for file in earlier:  # one that differs from its replacement is damaged, and holds nobody's work
            if file.name in stored and file.read_bytes() != stored[file.name]:
                file.unlink()
        files = {f"{KERNEL_FOLDER}/{file}": content for file, content in stored.items()}
        folder.install(files | launcher | {INDEX_FILE: index_to_json(index).encode()}, set())
        for file in earlier:
            if file.name not in stored:
                file.unlink()
    return path


def _kernel_files(kernels: Sequence[Artifact]) -> tuple[tuple[str, ...], dict[str, bytes]]:
    """Returns each manifest's stem, and all the files. Kernels that have the same cubin share its file."""
    stems, files = list[str](), dict[str, bytes]()
    for kernel in kernels:
        modules = [replace(x, cubin=f"{x.sha256[:DIGEST_LENGTH]}.cubin") for x in kernel.manifest.modules]
        files |= {module.cubin: cubin for module, cubin in zip(modules, kernel.cubins, strict=True)}
        text = manifest_file.to_json(replace(kernel.manifest, modules=tuple(modules))).encode()
        stems.append(_stem_of(text))
        files[f"{stems[-1]}.json"] = text
    return tuple(stems), files


def _stem_of(manifest_text: bytes) -> str:
    return str(json.loads(manifest_text).get("checksum"))[:DIGEST_LENGTH]


class LibraryFolder:
    """Reads a library's index at once, and each of its kernels when that is first asked for."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.path = Path(folder)
        if not is_library(folder):
            cause = f"it has no {INDEX_FILE}" if self.path.is_dir() else "there is no such folder"
            cause = "it is a file, and a library is a folder" if self.path.is_file() else cause
            raise ArtifactError(
                f"{self.path} is not a library: {cause}; `gemmgen build --library` writes one"
            )
        with reading(self.path):
            self.index = read_index((self.path / INDEX_FILE).read_bytes(), str(self.path / INDEX_FILE))
        self._kernel_folder = self.path.absolute() / KERNEL_FOLDER  # the program may change directory
        self._kernels: dict[int, Artifact] = {}

    def kernel(self, number: int) -> Artifact:
        if number not in self._kernels:
            self._kernels.setdefault(number, self._read_kernel(self.index.kernels[number]))
        return self._kernels[number]

    def _read_kernel(self, stem: str) -> Artifact:
        path = self._kernel_folder / f"{stem}.json"
        with reading(self.path):
            text = path.read_bytes()
            manifest = manifest_file.from_json(text, str(path))
            if _stem_of(text) != stem:
                raise ArtifactError(
                    f"{path} is not the manifest that the index names; build the library again"
                )
            return Artifact(manifest, tuple(read_cubin(path.parent, module) for module in manifest.modules))
