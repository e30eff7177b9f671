"""Compiles kernel functions with Numba. Each is compiled and cached separately, and serves all models."""

import ctypes
import sys
import threading
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic, overload, register_jitable

from bugs2pymc.sampling.steps import primitives

# Kernels allocate nothing. Without reference counts and Python wrappers they compile in half the time.
JIT_OPTIONS: Any = {"error_model": "numpy", "_nrt": False}
_compilation_lock = threading.Lock()  # without it, every chain's thread would miss the cache and compile the driver


def _define_call_primitive(stub: Callable, return_type: Any) -> None:
    @intrinsic
    def call_address(typing_context: Any, address: Any, arguments: Any) -> Any:
        def emit_call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = [builder.extract_value(args[1], i) for i in range(len(arguments))]
            result_type = ir.VoidType() if return_type is numba.void else context.get_value_type(return_type)
            function_type = ir.FunctionType(result_type, [value.type for value in values])
            result = builder.call(builder.inttoptr(args[0], function_type.as_pointer()), values)
            return context.get_dummy_value() if return_type is numba.void else result

        return return_type(address, arguments), emit_call

    overload(stub, JIT_OPTIONS)(lambda address, arguments: lambda address, arguments: call_address(address, arguments))  # type: ignore[call-arg]


@intrinsic
def _load_float(typing_context: Any, address: Any) -> Any:
    def emit_load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], ir.DoubleType().as_pointer()))

    return numba.float64(address), emit_load


_define_call_primitive(primitives.call_void_function, numba.void)
_define_call_primitive(primitives.call_float_function, numba.float64)
overload(primitives.load_float, JIT_OPTIONS)(lambda address: lambda address: _load_float(address))  # type: ignore[call-arg]
_register_function = cache(register_jitable(no_cfunc_wrapper=True, **JIT_OPTIONS))


class CompiledCall:
    """The call `function(states[0], *arrays)` as a C function at `address`, whose argument is `argument_address`."""

    def __init__(self, function: Callable[..., None], states: np.ndarray, *arrays: np.ndarray) -> None:
        self._arrays = arrays = (states, *arrays)
        assert all(array.flags.c_contiguous for array in arrays)
        array_types = tuple(numba.types.Array(numba.from_dtype(array.dtype), array.ndim, "C") for array in arrays)
        with _compilation_lock:
            self.address: int = _compile_function(function, array_types).address
        # Numba's layout of an array, `arystruct_t`, with null pointers for its owners.
        fields = [
            (0, 0, array.size, array.itemsize, array.ctypes.data, *array.shape, *array.strides) for array in arrays
        ]
        self._argument = np.concatenate(fields, dtype=np.int64)
        self.argument_address: int = self._argument.ctypes.data

    def __call__(self) -> None:
        """Run the function without the GIL."""
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)(self.argument_address)


@cache
def _compile_function(function: Callable[..., None], array_types: tuple) -> Any:
    for jit_function in primitives.JIT_FUNCTIONS:
        _register_function(jit_function)

    def call_kernel(argument: Any) -> None:
        arrays = argument[0]
        function(arrays[0][0], *arrays[1:])

    # Numba names its cache files after the function, and itself notices only edits of this file.
    call_kernel.__qualname__ = f"{function.__name__}_{compute_fingerprint(function):08x}"
    signature = numba.void(numba.types.CPointer(numba.types.Tuple(array_types)))
    try:
        return numba.cfunc(signature, cache=True, **JIT_OPTIONS)(call_kernel)
    except RuntimeError:  # neither the installation nor the user's cache directory is writable
        return numba.cfunc(signature, **JIT_OPTIONS)(call_kernel)


def compute_fingerprint(function: Callable[..., None]) -> int:
    """Hash the source and the numeric constants of the module of `function`, and of all that it can call."""
    module_names, fingerprint = [function.__module__], 0
    for module_name in module_names:
        namespace = vars(sys.modules[module_name])
        constants = [(name, value) for name, value in namespace.items() if isinstance(value, int | float)]
        fingerprint = zlib.crc32(Path(namespace["__file__"]).read_bytes() + repr(constants).encode(), fingerprint)
        callee_modules = {
            callee.__module__
            for callee in primitives.JIT_FUNCTIONS
            if any(callee is value for value in namespace.values())
        }
        module_names += sorted(callee_modules - set(module_names))
    return fingerprint
