"""Stands in for SGLang's compiled kernels, which are published only for CUDA.

Every name imports. A Llama calls none, and one that qwen_kernels.py lacks raises when it is called.
"""

import importlib.machinery
import sys
import types

import qwen_kernels
import torch


class Kernels(types.ModuleType):
    __path__ = ()

    def __getattr__(self, name):
        # SGLang takes convert_weight_packed as the sign that the AMX kernels are there.
        if name.startswith("__") or name == "convert_weight_packed":
            raise AttributeError(name)

        def missing(*args, **kwargs):
            raise NotImplementedError(f"the rig has no stand-in for {self.__name__}.{name}")

        return getattr(qwen_kernels, name, missing)


class Submodules:
    def find_spec(self, name, path=None, target=None):
        # SGLang has its own fallback for scalar_type.
        if name.startswith("sgl_kernel.") and name != "sgl_kernel.scalar_type":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Kernels(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.append(Submodules())
sys.modules[__name__].__class__ = Kernels
torch.ops.sgl_kernel = Kernels("torch.ops.sgl_kernel")
