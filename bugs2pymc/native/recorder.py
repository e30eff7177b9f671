"""The two C functions that adapt a density to nutpie.

nutpie calls `expand` once per draw. `record` implements it: it copies the draw to a caller-owned buffer and, at
`pause_iteration`, invokes the blocking `pause` callback. A chain therefore stops at exactly the requested draw count
and can resume, with no Python call per draw.
"""

import ctypes
from functools import cache

from bugs2pymc.native import jit
from bugs2pymc.native.cache import load_or_compile_library
from bugs2pymc.native.llvm import Function, Module, Value

PauseCallback = ctypes.CFUNCTYPE(None)
MIN_INITIAL_GRADIENT = 1e-8  # heuristic: a smaller initial gradient carries no information about the scale
MIN_WARMUP_GRADIENT = 1e-100  # nonzero for nutpie, with a square that does not underflow, but otherwise negligible


class Recorder(ctypes.Structure):
    _fields_ = (
        ("logp_grad", ctypes.c_void_p),
        ("user_data", ctypes.c_void_p),
        ("pause", PauseCallback),
        ("adaptation_user_data", ctypes.c_void_p),  # replaces `user_data` in the first `adaptation_count` iterations
        ("adaptation_count", ctypes.c_int64),
        ("cursor", ctypes.c_void_p),  # the destination of the next kept draw
        ("started_count", ctypes.c_int64),  # iterations that have reached `record`
        ("finished_count", ctypes.c_int64),  # iterations whose statistics nutpie has stored
        ("pause_iteration", ctypes.c_int64),
        ("next_kept_iteration", ctypes.c_int64),
        ("tune", ctypes.c_int64),
        ("thin", ctypes.c_int64),
        ("hit_wall", ctypes.c_int64),  # whether this iteration evaluated a non-finite log density or gradient
        ("gradient_count", ctypes.c_int64),
        ("is_closed", ctypes.c_int64),
    )


def _get_field_pointer(recorder: Value, name: str) -> Value:
    return recorder.offset_pointer(getattr(Recorder, name).offset, "i8")


def _emit_guarded_logp(module: Module) -> None:
    function = Function(module, "guarded_logp", ["i64", "ptr", "ptr", "ptr", "ptr"])
    size, x, gradient, logp, recorder = function.params
    is_closed = _get_field_pointer(recorder, "is_closed").load("i64").compare_not_equal(0)
    started_count = _get_field_pointer(recorder, "started_count").load("i64")
    is_adapting = started_count < _get_field_pointer(recorder, "adaptation_count").load("i64")
    status_code = function.emit_alloca("i64")
    status_code.store(size.coerce_operand(0))
    with function.emit_if(is_closed), function.emit_for(0, size) as k:  # end the trajectory quickly, without an error
        gradient[k], logp[0] = 1, 0
    with function.emit_if(~is_closed):
        target, user_data, adaptation_user_data = (
            _get_field_pointer(recorder, name).load("ptr")
            for name in ("logp_grad", "user_data", "adaptation_user_data")
        )
        user_data = is_adapting.select(adaptation_user_data, user_data)
        status_code.store(function.emit_call(target.name, [size, x, gradient, logp, user_data], "i64"))
        gradient_count = _get_field_pointer(recorder, "gradient_count")
        gradient_count.store(gradient_count.load("i64") + 1)
    with function.emit_if(status_code.load("i64").compare_not_equal(0)):
        _get_field_pointer(recorder, "hit_wall").store(size.coerce_operand(1))
    # During warmup, nutpie rejects a gradient of exactly 0, and takes its initial scales from the first gradient.
    with function.emit_if(is_adapting):
        min_magnitude, substitute = (
            started_count.compare_equal(0).select(MIN_INITIAL_GRADIENT, MIN_WARMUP_GRADIENT),
            started_count.compare_equal(0).select(1, MIN_WARMUP_GRADIENT),
        )
        with function.emit_for(0, size) as k:
            derivative = gradient[k]
            gradient[k] = (abs(derivative) < min_magnitude).select(substitute, derivative)
    function.finish_definition(status_code.load("i64"), is_exported=True)


def _emit_record(module: Module) -> None:
    function = Function(module, "record", ["i64", "i64", "ptr", "ptr", "ptr"])
    size, _, x, out, recorder = function.params

    def load_field(name: str, kind: str = "i64") -> Value:
        return _get_field_pointer(recorder, name).load(kind)

    iteration = load_field("started_count")
    _get_field_pointer(recorder, "finished_count").store(iteration)
    with function.emit_if(iteration >= load_field("pause_iteration")):
        function.emit_call(load_field("pause", "ptr").name, [])
    with function.emit_if(
        iteration.compare_equal(load_field("next_kept_iteration")) & load_field("is_closed").compare_equal(0)
    ):
        function.emit_memcpy(load_field("cursor", "ptr"), x, size)
        _get_field_pointer(recorder, "cursor").store(load_field("cursor", "ptr") + size)
        _get_field_pointer(recorder, "next_kept_iteration").store(iteration + load_field("thin"))
    out[0] = load_field("hit_wall").cast("sitofp", "double")
    _get_field_pointer(recorder, "hit_wall").store(size.coerce_operand(0))
    _get_field_pointer(recorder, "started_count").store(iteration + 1)
    function.finish_definition(size.coerce_operand(0), is_exported=True)


@cache
def load_library() -> jit.Library:
    """Compile `guarded_logp` and `record`, which take a `Recorder` as last argument. `record` outputs `hit_wall`."""
    module = Module()
    _emit_guarded_logp(module)
    _emit_record(module)
    return load_or_compile_library(module)
