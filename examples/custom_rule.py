"""Gives an op of your own a rule, so that it fuses with its neighbours."""

import torch

import pipeline


@torch.library.custom_op("example::softcap", mutates_args=())
def softcap(x: torch.Tensor, cap: float) -> torch.Tensor:
    """Stands for an op that the compiler cannot see into, such as one written in C++."""
    return torch.tanh(x / cap) * cap


softcap.register_fake(lambda x, cap: torch.empty_like(x))


def model(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return softcap(x + bias, 30.0).softmax(-1)


device = "cuda" if torch.cuda.is_available() else "cpu"
args = torch.randn(8, 256, device=device), torch.randn(256, device=device)
print("kernels without the rule:", len(pipeline.export(model, args).kernels))


@pipeline.register_rule(softcap)
def softcap_rule(x: torch.Tensor, cap: float) -> torch.Tensor:
    return torch.tanh(x / cap) * cap


print("kernels with the rule:", len(pipeline.export(model, args).kernels))
torch.testing.assert_close(pipeline.compile(model, fullgraph=True)(*args), model(*args))
