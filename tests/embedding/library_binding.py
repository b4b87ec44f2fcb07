"""A generated C library, called through ctypes."""

import ctypes
from ctypes import byref, c_char, c_double, c_float, c_int64, c_size_t, c_void_p
from pathlib import Path

from gemmgen.codegen.blas import TYPES
from gemmgen.codegen.c_arguments import Members
from gemmgen.manifest.signature import stored_signature
from gemmgen.toolchain.library import LibraryFolder
from tests.embedding import tools
from tests.embedding.binding import CArray, CInterface, CScales, struct_of

_KINDS = {"float": c_float, "double": c_double, "pointer": c_void_p, "scales": CScales}


class CLibrary(CInterface):
    """The functions of a library's NAME.h."""

    def __init__(self, folder: Path, *flags: str) -> None:
        self.folder, self.stored = folder, LibraryFolder(folder)
        path = tools.link(folder.with_suffix(".so"), "-shared", "-fPIC", *flags, tools.launcher_of(folder))
        super().__init__(ctypes.CDLL(str(path)), self.stored.index.name)
        self.manifests = {
            each.name: self.stored.kernel(each.kernels_on(next(iter(each.chips)))[0]).manifest
            for each in self.stored.index.products
        }
        signatures = [stored_signature(manifest) for manifest in self.manifests.values()]
        self.members = Members(signatures)
        fields = {False: [], True: []}
        for member in self.members.all:
            fields[member.spec.in_epilogue].append((member.identifier, _KINDS.get(member.kind, CArray)))
        sizes = [(size, c_int64) for size in max((each.sizes for each in signatures), key=len)]
        self.args_type = struct_of([*sizes, *fields[False], ("operands", struct_of(fields[True]))])

    def __getitem__(self, name: str) -> "CProduct":
        return CProduct(self, name)

    def _blas(self, transposes, sizes, alpha, a, b, beta, c):
        """Each matrix is an address, a type and a leading dimension."""
        a, b, c = ((c_void_p(address), TYPES.index(dtype), c_int64(ld)) for address, dtype, ld in (a, b, c))
        letters = (c_char(letter.encode()) for letter in transposes)
        return self.handle, *letters, *map(c_int64, sizes), c_double(alpha), *a, *b, c_double(beta), *c

    def gemm_workspace_size(self, *arguments) -> int:
        size = c_size_t(1)
        self.call("gemm_workspace_size", *self._blas(*arguments), byref(size))
        return size.value

    def gemm(self, *arguments, workspace: int = 0, size: int = 0) -> None:
        self.call("gemm", *self._blas(*arguments), c_void_p(workspace), c_size_t(size), c_void_p(0))


class CProduct:
    """One product, with the methods of a single kernel's `Launcher`."""

    def __init__(self, library: CLibrary, name: str) -> None:
        self._library, self.manifest = library, library.manifests[name]
        self.number = list(library.manifests).index(name)
        self.workspace_init = library.workspace_init

    def args(self, **fields):
        args, specs = self._library.args_type(), stored_signature(self.manifest).arguments
        members = {spec.label: self._library.members.of(spec) for spec in specs}
        for name, value in fields.items():
            member = members.get(name)
            owner = args.operands if member and member.spec.in_epilogue else args
            setattr(owner, member.identifier if member else name, value)
        return args

    def workspace_size(self, args) -> int:
        size = c_size_t()
        self._library.call("workspace_size", self._library.handle, self.number, byref(args), byref(size))
        return size.value

    def launch(self, args, workspace: int = 0, size: int = 0, stream: int = 0) -> None:
        rest = c_void_p(workspace), c_size_t(size), c_void_p(stream)
        self._library.call("launch", self._library.handle, self.number, byref(args), *rest)
