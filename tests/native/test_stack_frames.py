"""Cross-compiles models and reads the assembly, because a missing stack probe fails only on Windows itself."""

import platform
import re

import llvmlite.binding as llvm
import numpy as np
import pytest

from bugs2pymc.native import jit
from bugs2pymc.native.compiler import compile_source
from tests.native.models import build_source

pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs LLVM's x86-64 back end")

WINDOWS_TRIPLE = "x86_64-pc-windows-msvc-elf"  # on Windows, llvmlite appends "-elf" for JIT compilation
CPU_FEATURES = {"haswell": "+avx2,+fma", "skylake-avx512": "+avx2,+fma,+avx512f"}
PAGE_BYTES = 4096
# The default stack size of a secondary thread. That of glibc is 2 MiB if RLIMIT_STACK is unlimited, and usually 8 MiB.
THREAD_STACK_BYTES = {"macOS": 512 * 1024, "Windows": 1024 * 1024, "Linux": 2048 * 1024}
COVARIATE_COUNT, ROW_COUNT = 40, 400
LOGISTIC_REGRESSION = f"""
predictor = sum(pm.Normal(f"beta{{k}}") * d[f"x{{k}}"] for k in range({COVARIATE_COUNT}))
pm.Bernoulli("outcome", logit_p=predictor, observed=d["y"])
"""


def compile_to_assembly(monkeypatch, triple, cpu):
    rng = np.random.default_rng(1)
    data = {f"x{k}": rng.normal(size=ROW_COUNT) for k in range(COVARIATE_COUNT)} | {"y": np.arange(ROW_COUNT) % 2}
    jit.get_host_target()  # initializes LLVM
    monkeypatch.setattr(jit, "get_host_target", lambda: (triple, cpu, CPU_FEATURES[cpu]))
    monkeypatch.setattr(llvm.TargetMachine, "emit_object", llvm.TargetMachine.emit_assembly)
    return compile_source(build_source(LOGISTIC_REGRESSION), data, (), (), ()).code


@pytest.mark.parametrize("cpu", CPU_FEATURES)
@pytest.mark.parametrize("is_optimized", [True, False])
def test_windows_frames_are_probed_and_fit_every_thread_stack(monkeypatch, cpu, is_optimized):
    if not is_optimized:
        monkeypatch.setattr(jit, "MAX_OPTIMIZED_MODULE_CHARS", 0)
    assembly = compile_to_assembly(monkeypatch, WINDOWS_TRIPLE, cpu)
    # The call is indirect, because ntdll.dll can be more than 2 GiB from the generated code.
    probe_pattern = rf"\$(\d+), %eax\s+movabsq\s+\${jit.STACK_PROBE_SYMBOL}, %r11\s+callq\s+\*%r11\s+subq\s+%rax, %rsp"
    probed_sizes = [int(size) for size in re.findall(probe_pattern, assembly)]
    unprobed_sizes = [int(size) for size in re.findall(r"subq\s+\$(\d+), %rsp", assembly)]
    assert probed_sizes
    assert len(probed_sizes) == assembly.count(jit.STACK_PROBE_SYMBOL)
    assert max(unprobed_sizes) < PAGE_BYTES
    # No function is recursive, so the sum bounds the stack depth. Half of the stack is left for the callers.
    assert sum(probed_sizes + unprobed_sizes) < min(THREAD_STACK_BYTES.values()) / 2
