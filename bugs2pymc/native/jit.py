"""Compiles LLVM IR to object code for the host CPU, and loads object code."""

import ctypes
import importlib
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

import llvmlite.binding as llvm

from bugs2pymc.native.llvm import Module

# Heuristic: above this many characters of IR, compile time outweighs run time, so optimization is disabled.
MAX_OPTIMIZED_MODULE_CHARS = 1_500_000
SCIPY_MODULES = {
    "special": "scipy.special.cython_special",
    "lapack": "scipy.linalg.cython_lapack",
    "blas": "scipy.linalg.cython_blas",
}
# Windows commits a thread's stack one page at a time, so LLVM calls this function before it allocates a larger frame.
STACK_PROBE_SYMBOL = "__chkstk"

_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@cache
def get_host_target() -> tuple[str, str, str]:
    """Return the target triple, the CPU name and the CPU features."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = ""
    with suppress(RuntimeError):  # on some systems LLVM knows the features only from the CPU's name
        features = llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def get_lane_count() -> int:
    """Return the doubles per loop iteration: one vector register, or two registers where each holds only 2."""
    return 8 if "+avx512f" in get_host_target()[2] else 4


def _create_target_machine(optimization_level: int) -> llvm.TargetMachine:
    triple, cpu, features = get_host_target()
    relocation = "static" if triple.startswith("x86") else "default"
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, optimization_level, relocation, codemodel="jitdefault", jit=True)


def compile_module(module: Module) -> bytes:
    """Return object code. The IR is already vectorized and free of common subexpressions, so only SROA runs."""
    text = module.to_text()
    machine = _create_target_machine(0 if len(text) > MAX_OPTIMIZED_MODULE_CHARS else 1)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as llvm_module:
        llvm_module.triple, llvm_module.data_layout = machine.triple, str(machine.target_data)
        llvm_module.verify()
        with llvm.create_new_module_pass_manager() as passes:
            passes.add_sroa_pass()
            with llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=0)) as builder:
                passes.run(llvm_module, builder)
        return machine.emit_object(llvm_module)


@cache
def resolve_symbol(symbol: str) -> int | None:
    """Return the address of `lapack.NAME`, `blas.NAME` or `special.NAME.ARITY` (on doubles) in SciPy, or None."""
    library, name, *arity = symbol.split(".")
    for key, capsule in importlib.import_module(SCIPY_MODULES[library]).__pyx_capi__.items():
        if key.endswith(name) and re.fullmatch(rf"(__pyx_fuse_[\d_]+)?{name}", key):
            signature = _get_capsule_name(capsule)
            if not arity or signature.decode().startswith(f"double ({'double, ' * int(arity[0])}int "):
                return _get_capsule_pointer(capsule, signature)
    return None


class Library:
    """Loaded object code. Its addresses are valid for the lifetime of this object."""

    def __init__(self, code: bytes, imports: Iterable[str] = ()) -> None:
        for symbol in imports:
            llvm.add_symbol(symbol, resolve_symbol(symbol))
        if sys.platform == "win32":
            stack_probe = ctypes.CDLL("ntdll")[STACK_PROBE_SYMBOL]
            llvm.add_symbol(STACK_PROBE_SYMBOL, ctypes.cast(stack_probe, ctypes.c_void_p).value)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_target_machine(0))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def get_address(self, name: str) -> int:
        return self._engine.get_function_address(name)
