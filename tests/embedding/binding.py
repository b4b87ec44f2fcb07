"""Generated C launchers, called through ctypes."""

import ctypes
from ctypes import byref, c_char_p, c_double, c_float, c_int64, c_size_t, c_void_p
from pathlib import Path

from gemmgen.manifest.signature import stored_signature
from gemmgen.toolchain.artifact import read_artifact
from tests.embedding import tools


class Refused(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class CArray(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("ld", c_int64), ("batch_stride", c_int64))


class CScales(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *((name, c_int64) for name in ("row_stride", "column_stride", "batch_stride")),
    )


def struct_of(fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})


class CInterface:
    """The functions that every NAME.h has. A status other than 0 is raised."""

    def __init__(self, library: ctypes.CDLL, name: str) -> None:
        self.library, self._name, self.handle = library, name, c_void_p()

    def function(self, name: str):
        return getattr(self.library, f"{self._name}_{name}")

    def call(self, function: str, *arguments) -> None:
        if status := self.function(function)(*arguments):
            raise Refused(status, self.error_string(status))

    def error_string(self, status: int) -> str:
        function = self.function("error_string")
        function.restype = c_char_p
        return function(status).decode()

    def load(self):
        self.call("load", byref(self.handle))
        return self

    def unload(self) -> None:
        self.call("unload", self.handle)
        self.handle = c_void_p()

    def workspace_init(self, workspace: int, size: int, stream: int = 0) -> None:
        self.call("workspace_init", self.handle, c_void_p(workspace), c_size_t(size), c_void_p(stream))


class Launcher(CInterface):
    """The functions of a single kernel's NAME.h."""

    def __init__(self, library: ctypes.CDLL, folder: Path) -> None:
        self.folder, self.manifest = folder, read_artifact(folder).manifest
        super().__init__(library, self.manifest.name)
        scalars = {"fp32": c_float, "fp64": c_double}
        operands = [
            (each.name, scalars[each.dtype] if each.kind == "scalar" else CArray)
            for each in self.manifest.operands
        ]
        self._args = struct_of(
            [(name, c_int64) for name in stored_signature(self.manifest).sizes]
            + [(name, CArray) for name in ("a", "b", "out") if name != "out" or name in self.manifest.outputs]
            + [(name, CScales) for name in ("a_scales", "b_scales") if self.manifest.block_scaled]
            + [("offsets", c_void_p)] * bool(self.manifest.grouped)
            + [("index", c_void_p)] * bool(self.manifest.gather)
            + [("operands", struct_of(operands))]
        )

    def args(self, **fields):
        args = self._args()
        for name, value in fields.items():
            setattr(args if hasattr(args, name) else args.operands, name, value)
        return args

    def workspace_size(self, args) -> int:
        size = c_size_t()
        self.call("workspace_size", self.handle, byref(args), byref(size))
        return size.value

    def launch(self, args, workspace: int = 0, size: int = 0, stream: int = 0) -> None:
        self.call("launch", self.handle, byref(args), c_void_p(workspace), c_size_t(size), c_void_p(stream))


def link_launchers(schedules, scratch: Path, *flags: str) -> list[Launcher]:
    """Builds the schedules and links all their launchers into one library."""
    folders = [tools.export(schedule, scratch) for schedule in schedules]
    path = tools.link(scratch / "launchers.so", "-shared", "-fPIC", *flags, *map(tools.launcher_of, folders))
    library = ctypes.CDLL(str(path))
    return [Launcher(library, folder) for folder in folders]
