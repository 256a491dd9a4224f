"""Streams, graphs and workspaces on a real GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from test_torch import assert_equal

import cubist

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.torch, pytest.mark.gpu]

DELAY = 200_000_000  # clock cycles, which outlast the calls that follow


def operands(m: int = 16, n: int = 256, k: int = 16384) -> tuple[torch.Tensor, torch.Tensor]:
    """Small whole numbers, whose product is exact. The long K is split through a workspace."""
    a, b = (torch.randint(-2, 3, (rows, k), device="cuda").bfloat16() for rows in (m, n))
    return a, b.T


def product(a: torch.Tensor, b: torch.Tensor, **options: object) -> torch.Tensor:
    return cubist.matmul(a, b, out_dtype=torch.float32, **options)


@pytest.mark.parametrize("way", ["current", "object", "handle"])
def test_a_call_is_ordered_on_its_stream(way: str) -> None:
    a, b = operands()
    late, stream = torch.zeros_like(a), torch.cuda.Stream()
    given = {"current": None, "object": stream, "handle": stream.cuda_stream}[way]
    product(a, b, stream=stream)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(DELAY)
        late.copy_(a)
    with torch.cuda.stream(stream if way == "current" else torch.cuda.default_stream()):
        out = product(late, b, stream=given)
    assert not stream.query(), "the call waited"
    stream.synchronize()
    assert_equal(out.double(), a.double() @ b.double())


def test_cupys_current_stream_is_used() -> None:
    cupy = pytest.importorskip("cupy")
    x, stream = cupy.zeros((4, 64), "f"), torch.cuda.Stream()
    cubist.sum(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(DELAY)
    own = cupy.cuda.ExternalStream(stream.cuda_stream)
    with own:
        x.fill(1)
        current = cubist.sum(x)
    given = cubist.sum(x, stream=own)
    stream.synchronize()
    assert current.tolist() == given.tolist() == [64] * 4


def test_another_librarys_pending_work_is_waited_for() -> None:
    cupy = pytest.importorskip("cupy")
    a, b = cupy.ones((8, 8), "f"), torch.zeros(8, 8, device="cuda")
    cubist.matmul(a, b)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY)
        b.fill_(1)
        assert cubist.matmul(a, b).tolist() == [[8] * 8] * 8


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_graph_replays_on_new_values(is_warm: bool, trained: cubist.Kernels) -> None:
    a, b = operands(n=256 if is_warm else 384)

    def step() -> torch.Tensor:
        out = product(a, b).flatten()
        cubes = torch.empty_like(out)
        trained.cube(out.clamp(-9, 9), cubes, 2.0)
        return cubes

    if is_warm:
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()
    for _ in range(2):
        a.copy_(operands()[0])
        torch.cuda.empty_cache()
        others = [torch.full((1 << 18,), 7, device="cuda") for _ in range(8)]
        graph.replay()
        assert_equal(out.double(), 2 * (a.double() @ b.double()).flatten().clamp(-9, 9) ** 3)
        assert all((other == 7).all() for other in others)


def test_threads_share_a_stream_but_no_workspace() -> None:
    def count_right(pair: tuple[torch.Tensor, torch.Tensor]) -> int:
        exact = (pair[0].double() @ pair[1].double()).float()
        return sum(torch.equal(out, exact) for out in [product(*pair) for _ in range(200)])

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count_right, [operands() for _ in range(4)])) == [200] * 4


def test_torch_compile_records_a_graph() -> None:
    step = torch.compile(lambda a, b: product(a, b) + 1, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        a, b = operands()
        assert_equal(step(a, b).double(), a.double() @ b.double() + 1)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_the_host_and_a_gpu_do_not_mix() -> None:
    a, b = operands(k=64)
    with pytest.raises(cubist.InputError, match="'b': it is on the host, but 'a' is on GPU 0"):
        cubist.matmul(a, b.cpu())
    assert not cubist.softmax(a.cpu().pin_memory()).is_cuda


def test_a_call_runs_on_its_tensors_gpu() -> None:
    if torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    a, b = (x.to("cuda:1") for x in operands())
    assert_equal(product(a, b).double(), a.double() @ b.double())
    assert torch.cuda.current_device() == 0
