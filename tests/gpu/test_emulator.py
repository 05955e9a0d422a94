"""Plants each fault that the emulator is there to catch."""

import numpy as np
import pytest

import opdeck
from opdeck.testing.emulator.launcher import counting_loads

pytestmark = pytest.mark.usefixtures("emulator", "catalogues")


def kernel(body, parameters=""):
    return (
        f"__global__ void k(const float* x, float* y{parameters}) "
        f"{{\nconst int t = threadIdx.x;\n{body}\n}}"
    )


REVERSE = "__shared__ float s[64]; s[t] = x[t]; {barrier} y[t] = s[63 - t];"


def test_threads_exchange_values_across_a_barrier(launch):
    x, y = launch(kernel(REVERSE.format(barrier="__syncthreads();")))
    np.testing.assert_array_equal(y, x[::-1])


def test_warps_and_blocks_sum(launch):
    x, y = launch(kernel("y[t] = block_sum(x[t]) - __shfl_sync(ALL_LANES, x[t], 1);"))
    np.testing.assert_allclose(y, x.sum() - np.repeat(x[1::32], 32), atol=1e-5)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y[t + 1] = x[t];", "thread 63: out of bounds: it writes byte 256 of argument 1"),
        ("y[t] = x[t - 1];", "thread 0: out of bounds: it reads byte -4 of argument 0"),
        ("__shared__ float s[63]; s[t] = 1; y[t] = s[t];", "an index past the end"),
        (REVERSE.format(barrier=""), "shared memory that its block has not yet written"),
        (
            REVERSE.format(barrier="__syncthreads();") + "s[t] = 0;",
            "shared memory that another thread (reads|writes), with no barrier between",
        ),
        ("y[t / 2] = x[t];", "writes element 0 of argument 1, which another thread writes"),
        ("const_cast<float*>(x)[t] = 0;", "writes const argument 0"),
        ("if (t < 40) __syncthreads();", "deadlock"),
        ("if (t % 2) y[t] = __shfl_xor_sync(ALL_LANES, x[t], 1);", "deadlock"),
        ("y[t] = reinterpret_cast<const float4*>(x + 1)[t / 8].x;", "misaligned"),
        ("y[t] = t * 1000000000;", "planted.cu:4: integer overflow"),
        ("atomicAdd(y, x[t]);", "the bits change when blocks and threads run"),
    ],
)
def test_a_planted_fault_is_caught(launch, body, message):
    with pytest.raises(opdeck.MismatchError, match=message):
        launch(kernel(body))


def test_no_barrier_orders_two_blocks(launch):
    with pytest.raises(opdeck.MismatchError, match=r"block 1, thread 0: race"):
        launch(kernel("__syncthreads(); y[t] = x[t];"), blocks=2)


def test_a_block_cannot_see_the_last_ones_shared_memory(launch):
    body = "__shared__ float s; if (blockIdx.x == 0) s = x[0]; y[blockIdx.x] = s + t;"
    with pytest.raises(opdeck.MismatchError, match=r"block 1, .* not yet written"):
        launch(kernel(body), blocks=2, threads=1)


def test_atomics_whose_order_does_not_matter_pass(launch):
    _, y = launch(kernel("atomicAdd(y, 1.0f);"), blocks=3)
    assert y[0] == 3 * 64


SCALE = kernel("y[t] = x[t] * factor;", ", float factor")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x, y: (x, y, 0.25), "2 is a scalar of float64, but the kernel takes float32"),
        (lambda x, y: (x, y, np.int32(1)), "2 is a scalar of int32, but the kernel takes float32"),
        (lambda x, y: (x, y, x), "2 is an array of float32, but the kernel takes float32"),
        (lambda x, y: (x.astype(float), y, x[0]), "0 is an array of float64, but .* to float32"),
        (lambda x, y: (x, y), "takes 3 arguments, but got 2"),
    ],
)
def test_arguments_must_be_what_the_kernel_declares(launch, arguments, message):
    with pytest.raises(opdeck.MismatchError, match=message):
        launch(SCALE, arguments)


def test_scalars_and_structs_arrive(launch):
    source = "struct S { index_t a; double b; index_t c[2]; };\n" + kernel(
        "y[t] = x[t] * f + (s.a + s.b + s.c[0] * s.c[1] + n + on + !none);",
        ", float f, S s, index_t n, bool on, const int* none",
    )
    x, y = launch(source, lambda x, y: (x, y, np.float32(2), (1, 0.5, (2, 3)), -4, True, None))
    np.testing.assert_allclose(y, 2 * x + 5.5, rtol=1e-6)


def test_a_list_of_arrays_arrives_as_a_table_of_pointers(launch):
    source = kernel("y[t] = rows[t / 32][t % 32];", ", const float* const* rows")

    def halves(x, y):
        return x, y, [x[32:].copy(), x[:32].copy()]

    x, y = launch(source, halves)
    np.testing.assert_array_equal(y, np.roll(x, 32))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (lambda x: [x[:63].copy()], "thread 63: out of bounds: it reads byte 252 of argument 2"),
        (lambda x: [np.float64(x)], r"argument 2\[0\] is an array of float64"),
        (lambda x: x, "argument 2 is no list"),
    ],
)
def test_the_arrays_of_a_list_are_judged_like_any_other(launch, rows, message):
    source = kernel("y[t] = rows[0][t];", ", const float* const* rows")
    with pytest.raises(opdeck.MismatchError, match=message):
        launch(source, lambda x, y: (x, y, rows(x)))


def test_kernels_that_share_an_inline_function_each_have_its_shared_memory(launch):
    source = """template <typename R> __device__ inline R reversed(R value) {
        __shared__ R s[64];
        s[threadIdx.x] = value;
        __syncthreads();
        return s[63 - threadIdx.x];
    }"""
    for factor in (2, 3):
        x, y = launch(source + kernel(f"y[t] = {factor} * reversed(x[t]);"))
        np.testing.assert_array_equal(y, factor * x[::-1])


def test_a_strided_array_is_refused(launch):
    with pytest.raises(ValueError, match="argument 0 is not C-contiguous"):
        launch(SCALE, lambda x, y: (x[::2], y, x[0]))


def test_an_empty_grid_runs_nothing(launch):
    assert not launch(kernel("y[t] = 1 + x[t];"), blocks=0)[1].any()


def test_a_compile_error_names_its_line(launch):
    with pytest.raises(opdeck.DispatchError, match=r"planted\.cu:4"):
        launch(kernel("nonsense;"))


@pytest.mark.parametrize(("stride", "sectors"), [(1, 4), (2, 8), (8, 32)])
def test_a_warps_load_is_counted_in_sectors(launch, stride, sectors):
    with counting_loads() as loads:
        launch(kernel(f"y[t] = x[{stride} * t];"), threads=32, size=256)
    assert (loads.count, loads.sectors) == (1, sectors)
