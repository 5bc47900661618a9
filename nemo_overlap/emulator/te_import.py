"""Has `import transformer_engine` give its real Python over our stand-ins for its native code.

Megatron chooses its layers and kernels as it is imported, so this must come before it. It imports nothing heavy itself.
"""

import contextlib
import enum
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

_NATIVE = "transformer_engine_torch"
_APEX = "fused_weight_gradient_mlp_cuda"
_APEX_FUNCTIONS = ("wgrad_gemm_accum_fp32", "wgrad_gemm_accum_fp16")
# Where these are installed, Megatron would call their kernels in place of the ones that we stand in for.
_HIDDEN = ("apex", "amp_C", "transformer_engine.jax")
_NAMED_ENUMS = (
    *("NVTE_QKV_Layout", "NVTE_QKV_Format", "NVTE_Bias_Type", "NVTE_Mask_Type", "NVTE_Softmax_Type"),
    *("CommOverlapType", "Float8BlockScaleTensorFormat"),
)
_DTYPES = "Byte Int16 Int32 Int64 Float32 Float16 BFloat16 Float8E4M3 Float8E5M2 Float8E8M0 Float4E2M1"
_BACKENDS = ("NVTE_No_Backend", "NVTE_F16_max512_seqlen", "NVTE_F16_arbitrary_seqlen", "NVTE_FP8")


def intercept(source: Path) -> None:
    """Has later imports load Transformer Engine from `source`, the folder that `find_source` gives."""
    if str(source) not in sys.path:
        sys.path.insert(0, str(source))  # so that the metadata gives its version, and not an installed one's
    sys.meta_path.insert(0, _Importer(source))
    sys.modules.update(dict.fromkeys(_HIDDEN))  # type: ignore[arg-type]


def is_intercepted() -> bool:
    return any(isinstance(finder, _Importer) for finder in sys.meta_path)


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, source: Path) -> None:
        self._package = source / "transformer_engine"

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name == "megatron":  # it binds torch.compile before it gets to TE
            importlib.import_module("transformer_engine")
        if name == "transformer_engine":
            return importlib.util.spec_from_file_location(
                name, self._package / "__init__.py", loader=self, submodule_search_locations=[str(self._package)]
            )
        return importlib.machinery.ModuleSpec(name, self) if name in (_NATIVE, _APEX) else None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == _APEX:
            vars(module).update({name: _native_function(name) for name in _APEX_FUNCTIONS})
        elif module.__name__ == _NATIVE:
            python = "".join(path.read_text(encoding="utf-8") for path in (self._package / "pytorch").rglob("*.py"))
            vars(module).update(_native_names(python))
        else:
            _load_package(module)


def _load_package(package: ModuleType) -> None:
    import torch._dynamo  # these two would take the mocks below for the real packages
    import torch.onnx

    from nemo_overlap.emulator.memory import fuse

    torch.compiler.set_stance("force_eager")  # compiling for the CPU would take minutes
    torch.compile = fuse
    os.environ["NVTE_PROJECT_BUILDING"] = "1"  # TE's own switch for not loading its CUDA libraries
    common: Any = importlib.import_module("transformer_engine.common")
    common.load_framework_extension = lambda framework: None
    with _without_compilers():
        importlib.machinery.SourceFileLoader(package.__name__, str(package.__file__)).exec_module(package)
        importlib.import_module("transformer_engine.pytorch")  # the package swallows an ImportError


@contextlib.contextmanager
def _without_compilers() -> Iterator[None]:
    triton = MagicMock(
        __version__="3.5.0",
        jit=_TritonKernel,
        autotune=lambda **_: lambda kernel: kernel,
        cdiv=lambda size, block: -(-size // block),
        next_power_of_2=lambda number: 1 << (number - 1).bit_length(),
    )
    mocks = {"triton": triton, "triton.language": triton.language, "triton.language.standard": MagicMock()}
    mocks["onnxscript"] = MagicMock()
    real = {name: sys.modules[name] for name in mocks if name in sys.modules}
    sys.modules.update(mocks)
    try:
        yield
    finally:
        for name in mocks:
            del sys.modules[name]
        sys.modules.update(real)


class _TritonKernel:
    def __init__(self, function: Any) -> None:
        self._name = function.__name__

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return _native_function(self._name)


def _native_function(name: str) -> Callable[..., Any]:
    """Returns a function that calls the stand-in of this name.

    The stand-in is looked up at each call, because the stand-ins import the package that imports this.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        from nemo_overlap.emulator.native import call_native

        return call_native(name, args, kwargs)

    call.__name__ = name
    return call


def _native_names(python: str) -> dict[str, Any]:
    """Returns every name of the native module that TE's `python` uses, whether we have a stand-in for it or not."""
    functions = re.findall(r"\btex\.([a-z]\w+)", python) + re.findall(r"\bmulti_tensor_\w+", python)
    names: dict[str, Any] = {name: _native_function(name) for name in (*functions, "get_cudnn_version")}
    for name in ("CommOverlap", "CommOverlapP2P", "CommOverlapHelper"):  # classes, because annotations name them
        create = _native_function(name)
        names[name] = type(name, (), {"__new__": lambda cls, *args, _create=create, **kwargs: _create(*args, **kwargs)})
    names["FP8TensorMeta"] = type("FP8TensorMeta", (), {})

    members = {name: sorted(set(re.findall(rf"\b{name}\.([A-Z]\w+)", python))) for name in _NAMED_ENUMS}
    members |= {
        "DType": [f"k{name}" for name in _DTYPES.split()],
        "FP8FwdTensors": [f"GEMM{n}_{part}" for n in (1, 2, 3) for part in ("INPUT", "WEIGHT", "OUTPUT")],
        "FP8BwdTensors": [f"GRAD_{part}{n}" for n in (1, 2, 3) for part in ("OUTPUT", "INPUT")],
        "NVTE_Fused_Attn_Backend": list(_BACKENDS),
    }
    make_enum: Any = enum.IntEnum
    for name, values in members.items():
        start = -1 if name == "NVTE_Fused_Attn_Backend" else 0
        names[name] = make_enum(name, values, module=_NATIVE, start=start)
    return names
