"""Compiles every Triton kernel that two layers launch, for one GPU architecture and without a GPU.

Usage: compile_kernels.py CAPABILITY SHARED_BYTES. Prints each kernel's name and shared memory as JSON.
"""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from nnunet_ext.acceleration.ops.cuda.convolution import Geometry
from nnunet_ext.acceleration.ops.triton import convolution, launching, norm, space_to_depth, texture, weight_gradient

POINTER_TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32"}


def compile_launches(capability, shared_bytes):
    results = []

    def compile_launch(kernel, *arguments, grid, warmup, **options):
        signature, constants, attributes = {}, {}, {}
        for parameter, value in zip(kernel.params, arguments, strict=True):
            if parameter.is_constexpr or (type(value) is int and value == 1 and not parameter.do_not_specialize):
                signature[parameter.name], constants[parameter.name] = "constexpr", value
                continue
            is_tensor = isinstance(value, torch.Tensor)
            signature[parameter.name] = (
                POINTER_TYPES[value.dtype] if is_tensor else {int: "i32", float: "fp32"}[type(value)]
            )
            if is_tensor or (type(value) is int and value % 16 == 0 and not parameter.do_not_specialize):
                attributes[(parameter.num,)] = [["tt.divisibility", 16]]
        source = ASTSource(kernel, signature, constants, attributes)
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        results.append([kernel.__name__, compiled.metadata.shared, "mma" in compiled.asm["ptx"]])

    properties = SimpleNamespace(shared_memory_per_block_optin=shared_bytes, multi_processor_count=100)
    with (
        mock.patch.object(triton.JITFunction, "run", compile_launch),
        mock.patch.object(launching, "get_device_properties", lambda x: properties),
    ):
        launch_kernels()
    return results


def launch_kernels():
    def create(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    for input_count, output_count, groups in (32, 32, 1), (64, 128, 2):
        x, weight = create(2, 16, 16, 16, groups * input_count), create(groups * output_count, 3, 3, 3, input_count)
        geometry = Geometry(padding=(1, 1, 1), groups=groups)
        for kernel in convolution.find_convolution_kernels(x, weight, geometry).values():
            kernel(x, weight, geometry)
        for kernel in weight_gradient.find_gradient_kernels(x, weight, geometry).values():
            kernel(create(2, 16, 16, 16, len(weight)), x, weight, geometry)
    x, affine = create(2, 16, 16, 16, 32), create(32, dtype=torch.float32)
    statistics = norm.run_pass(x, affine, affine, 1e-5, norm.Activation(0.01, False), None)[1]
    norm.run_pass(x, affine, affine, 1e-5, norm.Activation(0.0, True), (x, statistics))
    blocks, pairs = create(2, 4, 4, 4, 32, 64), [create(2, 4, 4, 4, 32, 2, 64)] * 2
    for pack in False, True:
        space_to_depth.copy_blocks(x, blocks, (4, 4, 4), (0, 0, 0), pack=pack)
    coefficients, layout = create(8, 2, 32, 4, dtype=torch.float32), texture.BlockLayout((4, 4, 4), (16, 15, 16))
    for mode in texture.MOMENTS, texture.ACTIVE_SUMS, texture.GRADIENT_SUMS:
        texture.compute_sums(mode, pairs, coefficients, layout, blocks)
    texture.mix_pairs(pairs, coefficients)
    texture.compute_pair_gradients(pairs, blocks, coefficients, layout)


if __name__ == "__main__":
    print(json.dumps(compile_launches(*map(int, sys.argv[1:]))))
