import torch
import triton
from liger_kernel.ops import cross_entropy as liger

from race.case import Case, Kernel, Tensors, normal

IGNORE_INDEX = -100

# The other arguments of Liger's kernel, for a plain loss of each row and its gradient.
PLAIN: dict[str, object] = {
    **dict.fromkeys(["weight_ptr", "z_loss_ptr", "token_accuracy_ptr", "predicted_tokens_ptr"]),
    **dict.fromkeys(["token_accuracy_stride", "predicted_tokens_stride"], 0),
    **dict.fromkeys(["n_non_ignore", "sum_non_ignore_weight"], 1),
    **dict.fromkeys(["weight_sum", "lse_square_scale", "label_smoothing"], 0.0),
    **dict.fromkeys(["RETURN_Z_LOSS", "RETURN_TOKEN_ACCURACY", "RETURN_PREDICTED_TOKENS"], False),
    **dict.fromkeys(["HAS_WEIGHT", "HAS_SOFTCAPPING"], False),
    "HAS_GRADIENTS": True,
    "reduction": "none",
    "softcap": None,
}

# What its launcher calls those, and the kernel's variables that serve only them.
OTHER_NAMES = """weight return_z_loss return_token_accuracy return_predicted_tokens loss_dtype
z_loss z_loss_1d token_accuracy token_accuracy_1d predicted_tokens predicted_tokens_1d argmax_idx
eps scaled_x_sum lse softmax_X_y check_loss_dtype is_hip is_blackwell .contiguous"""


def inputs(rows: int, vocabulary: int) -> Tensors:
    targets = torch.randint(vocabulary, (rows,))
    targets[::16] = IGNORE_INDEX
    return normal(rows, vocabulary), targets


def reference(logits: torch.Tensor, targets: torch.Tensor) -> Tensors:
    leaf = logits.double().requires_grad_()
    loss = torch.nn.functional.cross_entropy(leaf, targets, reduction="none")
    return loss.detach(), *torch.autograd.grad(loss.sum(), leaf)


def ours(kernel: Kernel, logits: torch.Tensor, targets: torch.Tensor) -> Tensors:
    loss = torch.empty(len(logits))
    kernel(logits, targets, IGNORE_INDEX, loss)
    return loss, logits


def twin(logits: torch.Tensor, targets: torch.Tensor) -> Tensors:
    """Liger's launcher waits for the GPU, which a graph cannot. This has its block and warps."""
    rows, vocabulary = logits.shape
    loss = torch.zeros(rows)
    liger.liger_cross_entropy_kernel[(rows,)](
        X_ptr=logits,
        X_stride=logits.stride(0),
        Y_ptr=targets,
        Y_stride=1,
        loss_ptr=loss,
        loss_stride=1,
        n_cols=vocabulary,
        ignore_index=IGNORE_INDEX,
        BLOCK_SIZE=min(liger.MAX_FUSED_SIZE, triton.next_power_of_2(vocabulary)),
        num_warps=32,
        **PLAIN,
    )
    return loss, logits


CASE = Case(
    shapes=[
        {"rows": 8192, "vocabulary": 32000},
        {"rows": 4096, "vocabulary": 128256},
        {"rows": 2048, "vocabulary": 151936},
    ],
    small_shape={"rows": 5, "vocabulary": 20008},
    inputs=inputs,
    reference=reference,
    ours=ours,
    twin=twin,
    peer="Liger",
    twin_source=[liger.liger_cross_entropy_kernel, liger.cross_entropy_forward],
    lacks=PLAIN | dict.fromkeys(OTHER_NAMES.split()),
)
