import torch
from fla.ops.common import chunk_delta_h, chunk_o
from fla.ops.gated_delta_rule import chunk_fwd, chunk_fwd_intra
from fla.ops.utils import cumsum

from race.case import Case, Kernel, Tensors, normal

SIZE = 128


def inputs(batch: int, tokens: int, heads: int) -> Tensors:
    """Gates as Gated DeltaNet starts with them: each head forgets at a rate of its own."""
    q, k, v = (normal(batch, tokens, heads, SIZE) for _ in range(3))
    q, k = (torch.nn.functional.normalize(x.float(), dim=-1).bfloat16() for x in (q, k))
    steps = torch.nn.functional.softplus(normal(batch, tokens, heads, dtype=torch.float32))
    return q, k, v, -steps * torch.logspace(-3, 0, heads), normal(batch, tokens, heads).sigmoid()


def reference(*tensors: torch.Tensor) -> Tensors:
    """The recurrence, token by token."""
    batch, tokens, heads, _ = tensors[0].shape
    q, k, v, g, beta = (
        x.double().transpose(0, 1).reshape(tokens, batch * heads, 1, -1) for x in tensors
    )
    state = q.new_zeros(batch * heads, SIZE, SIZE)
    out = torch.empty_like(v)
    for query, key, value, decay, write, read in zip(
        q * SIZE**-0.5, k, v, g.exp(), (k * beta).mT, out, strict=True
    ):
        state *= decay
        state.addcmul_(write, torch.baddbmm(value, key, state, alpha=-1))
        torch.bmm(query, state, out=read)
    return out.view(tokens, batch, heads, SIZE).transpose(0, 1), state.view(batch, heads, SIZE, -1)


def ours(kernel: Kernel, *tensors: torch.Tensor) -> Tensors:
    out = torch.empty_like(tensors[2])
    state = out.new_empty(out.shape[0], out.shape[2], SIZE, SIZE, dtype=torch.float32)
    kernel(*(x.transpose(1, 2) for x in (*tensors, out)), state)
    return out, state


def twin(*tensors: torch.Tensor) -> Tensors:
    _, out, _, state, *_ = chunk_fwd.chunk_gated_delta_rule_fwd(*tensors, SIZE**-0.5, None, True)
    return out, state


CASE = Case(
    shapes=[
        {"batch": 1, "tokens": 8192, "heads": 32},
        {"batch": 4, "tokens": 4096, "heads": 16},
        {"batch": 8, "tokens": 2048, "heads": 32},
    ],
    small_shape={"batch": 1, "tokens": 150, "heads": 2},
    inputs=inputs,
    reference=reference,
    ours=ours,
    twin=twin,
    peer="fla",
    twin_source=[
        chunk_fwd.chunk_gated_delta_rule_fwd,
        cumsum.chunk_local_cumsum_scalar,
        cumsum.chunk_local_cumsum_scalar_kernel,
        chunk_fwd_intra.chunk_gated_delta_rule_fwd_intra,
        chunk_fwd_intra.chunk_gated_delta_rule_fwd_kernel_intra_sub_chunk,
        chunk_fwd_intra.chunk_gated_delta_rule_fwd_kernel_inter_solve,
        chunk_delta_h.chunk_gated_delta_rule_fwd_h,
        chunk_delta_h.chunk_gated_delta_rule_fwd_kernel_h_blockdim64,
        chunk_o.chunk_fwd_o,
        chunk_o.chunk_fwd_kernel_o,
    ],
    lacks={
        **dict.fromkeys(["cu_seqlens", "cu_seqlens_cpu", "chunk_indices", "chunk_offsets"]),
        **dict.fromkeys(["cp_context", "initial_state", "h0", "gk", "g_gamma", "A_log", "dt_bias"]),
        **dict.fromkeys(["b_h3", "b_h4", "o_k3", "o_k4", "m_k3", "m_k4"]),  # for wider heads
        **dict.fromkeys(["IS_VARLEN", "USE_GRAPH", "use_graph", "USE_INITIAL_STATE"], False),
        **dict.fromkeys(["USE_GK", "USE_G_GAMMA", "STATE_V_FIRST", "state_v_first"], False),
        **dict.fromkeys(["use_gate_in_kernel", "REVERSE", "reverse", "IS_INTEL"], False),
        **dict.fromkeys(["disable_recompute", "return_intermediate_states"], False),
    },
)
