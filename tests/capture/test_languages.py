"""The readers of host code run everywhere. The tests with the real compilers skip where those are absent."""

from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from support import needs_nvcc

from fenceproof.capture import spool
from fenceproof.capture.languages.cute_host import launches_in
from fenceproof.capture.languages.cute_names import Operand, constants_of, parameter_names, shared_parts
from fenceproof.capture.languages.tilelang import launch_of, with_parts
from fenceproof.capture.tensor_maps import encoded
from fenceproof.launch.host import HostLaunch
from fenceproof.launch.types import SharedPart, TensorMap

# Rank 2, float32, a 64-byte swizzle, and a box of 16 by 8. The bytes of shared memory are stored twice.
HOST = f"""llvm.func @host(%arg0: i64) -> i32 {{
%head = llvm.mlir.constant({1 << 4 | 7 << 7 | 2 << 13} : i64) : i64
%first = llvm.mlir.constant({15 << 56} : i64) : i64
%c7 = llvm.mlir.constant(7 : i64) : i64
%c1 = llvm.mlir.constant(1 : i32) : i32
%c32 = llvm.mlir.constant(32 : i64) : i64
%c512 = llvm.mlir.constant(512 : i64) : i64
%map = llvm.alloca %c32 x i64 : (i32) -> !llvm.ptr
%stride = llvm.shl %arg0, %c32 : i64
%both = llvm.or %stride, %head : i64
%w1 = llvm.getelementptr %map[0, 1] : (!llvm.ptr) -> !llvm.ptr
llvm.store %both, %w1 : i64, !llvm.ptr
%w6 = llvm.getelementptr %map[0, 6] : (!llvm.ptr) -> !llvm.ptr
llvm.store %first, %w6 : i64, !llvm.ptr
%w7 = llvm.getelementptr %map[0, 7] : (!llvm.ptr) -> !llvm.ptr
llvm.store %c7, %w7 : i64, !llvm.ptr
%bits = llvm.load %map : !llvm.ptr -> !llvm.struct<(array<16 x i64>)>
%atom = llvm.insertvalue %bits, %poison[0] : !llvm.struct<(struct<(array<16 x i64>)>)>
%slot = llvm.alloca %c1 x !llvm.struct<(struct<(array<16 x i64>)>)> : (i32) -> !llvm.ptr
llvm.store %atom, %slot : !llvm.struct<(struct<(array<16 x i64>)>)>, !llvm.ptr
%args = llvm.alloca %c32 x !llvm.ptr : (i32) -> !llvm.ptr
%second = llvm.getelementptr %args[%c1] : (!llvm.ptr, i32) -> !llvm.ptr, !llvm.ptr
llvm.store %slot, %second : !llvm.ptr, !llvm.ptr
%config = llvm.alloca %c1 x !llvm.struct<()> : (i32) -> !llvm.ptr
%shared = llvm.getelementptr %config[0, 2] : (!llvm.ptr) -> !llvm.ptr
llvm.store %c7, %shared : i64, !llvm.ptr
llvm.store %c512, %shared : i64, !llvm.ptr
%c4 = llvm.mlir.constant(4 : i32) : i32
%list = llvm.alloca %c1 x !llvm.array<16 x struct<()>> : (i32) -> !llvm.ptr
%field = llvm.getelementptr %config[0, 4] : (!llvm.ptr) -> !llvm.ptr
llvm.store %list, %field : !llvm.ptr, !llvm.ptr
%attributes = llvm.load %field : !llvm.ptr -> !llvm.ptr
%attribute = llvm.getelementptr %attributes[%free] : (!llvm.ptr, i32) -> !llvm.ptr
%id = llvm.getelementptr %attribute[0, 0] : (!llvm.ptr) -> !llvm.ptr
llvm.store %c4, %id : i32, !llvm.ptr
%x = llvm.getelementptr %attribute[0, 2, 0] : (!llvm.ptr) -> !llvm.ptr
%y = llvm.getelementptr %attribute[0, 2, 1] : (!llvm.ptr) -> !llvm.ptr
%z = llvm.getelementptr %attribute[0, 2, 2] : (!llvm.ptr) -> !llvm.ptr
llvm.store %c1, %x : i32, !llvm.ptr
llvm.store %c4, %y : i32, !llvm.ptr
llvm.store %c1, %z : i32, !llvm.ptr
%symbol = llvm.mlir.addressof @kernels_tile_0 : !llvm.ptr
%kernel = llvm.load %symbol : !llvm.ptr -> !llvm.ptr
%status = llvm.call @_cudaLaunchKernelEx(%config, %kernel, %args) : (!llvm.ptr, !llvm.ptr, !llvm.ptr) -> i32
}}"""


def test_cute_host_code_gives_what_is_constant():
    ((name, launch),) = launches_in(HOST, ["other_1", "tile_0"]).items()
    assert (name, launch.block, launch.cluster, launch.dynamic_shared) == ("tile_0", None, (1, 4, 1), 512)
    assert launches_in(HOST.replace("%c4, %id", "%c7, %id"), ["tile_0"])["tile_0"].cluster is None
    assert launch.tensor_maps == {(1, 0): TensorMap((16, 8), 4, 64)}


@pytest.mark.parametrize(("old", "new"), [("%arg0, %c32", "%arg0, %c7"), ("%c7, %w7", "%arg0, %w7")])
def test_cute_map_that_depends_on_an_argument_is_left_out(old, new):
    assert launches_in(HOST.replace(old, new), ["tile_0"])["tile_0"].tensor_maps == {}


def test_cute_kernel_with_two_different_launches_gets_neither():
    assert launches_in(HOST + HOST, ["tile_0"])
    assert not launches_in(HOST + HOST.replace("(512 ", "(256 "), ["tile_0"])


def test_cute_parameter_is_named_where_only_one_operand_can_be_it():
    types = {
        "x": '!cute.memref<f32, gmem, "(?):(1)">', "tile": '!cute.layout<"(8,8):(1,8)">',
        "atom": "!cute_nvgpu.atom.non_exec_tiled_tma_load<sm_90>", "scale": "f32", "rows": "i32", "columns": "i32",
    }  # fmt: skip

    def names(*more):
        declared = [".align 8 .b8 a[16]", ".align 64 .b8 b[128]", ".f32 c", *more]
        ptx = f".entry k({', '.join(f'.param {text}' for text in declared)})"
        return parameter_names(ptx, "k", [Operand(*pair) for pair in types.items()])

    assert names(".u32 d", ".u32 e") == ("x", "atom", "scale", "rows", "columns")
    assert names(".u32 d") == ("x", "atom", "scale", "")
    assert names(".u64 d") == ()


def test_cute_fields_are_named_if_their_struct_comes_first():
    fields = 'alloca() {smem.partition_id = 1 : i32, smem.struct_fields = ["full:16:0", "none:0:16", "sQ:64:128"]}\n'
    plain = "alloca() {smem.partition_id = 1 : i32}\n"

    def parts(body):
        return shared_parts(f"lir.func @k() {{\n{body}}}\nlir.func @other() {{\n{fields}}}", "k")

    assert parts(fields + plain) == (SharedPart("full", 0, 16), SharedPart("sQ", 128, 64))
    assert parts(plain + fields) == parts(fields + plain.replace("= 1", "= 0")) == parts("") == ()


def test_cute_variants_are_told_apart_by_the_constants_that_differ():
    def entry(function, causal):
        settings = SimpleNamespace(causal=causal, tile=(64, 8), dtype=float, helper=object())
        metadata = {"function": function, "constants": constants_of("self", settings) | constants_of("stages", 2)}
        return {"file": "k.ptx", "text": f"{function}{causal}", "metadata": metadata, "assumptions": []}

    assert entry("f", True)["metadata"]["constants"].keys() == {"causal", "tile", "dtype", "stages"}
    sources, _ = spool.unpack([entry("f", True), entry("f", False), entry("g", True)])
    expected = [("it is compiled with causal=True",), ("it is compiled with causal=False",), ()]
    assert [source.assumptions for source in sources] == expected


def test_tilelang_buffers_reach_up_to_the_next():
    starts = {"a": 0, "b": 256, "late": 0}
    body = "".join(f"void* {name} = ((void*)((char*)buf_dyn_shmem + {at}));\n" for name, at in starts.items())
    source = f"__global__ void k(int);\n__global__ void k(int) {{{body}}}\n__global__ void other() {{}}"
    launch = HostLaunch(dynamic_shared=1024)
    assert with_parts(launch, source, "k").shared_parts == (SharedPart("a", 0, 256), SharedPart("b", 256, 768))
    assert with_parts(launch, source, "other").shared_parts == ()


def test_tilelang_function_gives_what_is_constant():
    rows = object()
    extents = {"threadIdx.x": SimpleNamespace(value=64), "blockIdx.x": 4, "blockIdx.y": rows}
    function = SimpleNamespace(
        attrs={"thread_extent": extents, "cluster_dims": [2, 1, 1], "dyn_shared_memory_buf": 1024},
        params=[SimpleNamespace(name=name) for name in ("out", "tiles")],
    )
    arguments = ["create_tiled", "tiles", 6, 2, object(), 256, rows, 2, 512, 64, 8, 1, 1, 0, 3, 2, 0]
    launch = launch_of(function, {"tiles": arguments})
    assert (launch.block, launch.cluster, launch.grid, launch.dynamic_shared) == ((64, 1, 1), (2, 1, 1), None, 1024)
    assert (launch.names, launch.tensor_maps) == (("out", "tiles"), {(1, 0): TensorMap((64, 8), 2, 128)})


def test_maps_of_narrow_elements_and_maps_that_a_spec_cannot_describe():
    assert encoded(13, [128, 8], [1, 1], 0, 2) == TensorMap((64, 8), 1, 64)
    assert encoded(15, [128, 8], [1, 1], 0, 3, [256, 8]) == TensorMap((128, 8), 1, 128, (256, 8), 6)
    assert {encoded(6, [8], [2], 0, 0), encoded(6, [8], [1], 1, 0), encoded(6, [8], [1], 0, 4)} == {None}


@pytest.mark.skipif(not find_spec("cutlass"), reason="CuTe DSL is not installed")
def test_cute_kernel_is_recorded_with_no_gpu(pytester):
    script = pytester.makepyfile("""
        import cutlass, cutlass.cute as cute, fenceproof

        @cute.kernel
        def swap(out: cute.Tensor, wait: cutlass.Constexpr):
            words = cute.make_tensor(cute.arch.get_dyn_smem(cutlass.Int32), 64)
            thread = cute.arch.thread_idx()[0]
            words[thread] = thread
            if cutlass.const_expr(wait):
                cute.arch.barrier()
            out[thread] = words[63 - thread]

        @cute.jit
        def host(out: cute.Tensor):
            swap(out, True).launch(grid=(1, 1, 1), block=(64, 1, 1), smem=256)
            swap(out, False).launch(grid=(1, 1, 1), block=(64, 1, 1), smem=256)
            swap(out, True).launch(grid=(1, 1, 1), block=(64, 1, 1), smem=128)

        with fenceproof.record("sm_90") as kernels:
            cute.compile(host, cute.runtime.make_fake_compact_tensor(cutlass.Int32, (64,)))
        print(sorted([f.kind for f in kernel.findings] for kernel in fenceproof.verify(kernels, advice=False).kernels))
    """)
    assert pytester.runpython(script).outlines[-1:] == ["[[], ['data-race'], ['out-of-bounds']]"]


@needs_nvcc
@pytest.mark.skipif(not find_spec("tilelang"), reason="TileLang is not installed")
def test_tilelang_kernel_is_recorded_with_no_gpu(pytester, monkeypatch):
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(pytester.path / "cache"))
    script = pytester.makepyfile("""
        import fenceproof, tilelang, tilelang.language as T

        @T.prim_func
        def move(source: T.Tensor((512, 128), "float16"), target: T.Tensor((512, 64), "float16")):
            with T.Kernel(1, threads=128):
                tile = T.alloc_shared((64, 64), "float16")
                for step in T.Pipelined(8, num_stages=2):
                    T.copy(source[step * 64, 0], tile)
                    for i, j in T.Parallel(64, 64):
                        target[step * 64 + i, j] = tile[j, i]

        with fenceproof.record("sm_90") as kernels:
            tilelang.compile(move)
        print(fenceproof.verify(kernels))
    """)
    pytester.runpython(script).stdout.fnmatch_lines_random(
        ["move_kernel: *", "*TileLang's host code gives the tensor map*"]
    )
