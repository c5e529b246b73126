"""Inserts a pass of your own, which trades the last bits of `exp` for speed."""

import torch
from torch_mlir import ir

import pipeline


@pipeline.register_pass(after="import")
def approximate_exp(module: ir.Module) -> None:
    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name == "graph.pointwise" and op.attributes["fn"].value == "exp":
            op.attributes["fn"] = ir.StringAttr.get("fast_exp")
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)


def gaussian(x: torch.Tensor) -> torch.Tensor:
    return torch.exp(-x * x)


x = torch.randn(1000, device="cuda" if torch.cuda.is_available() else "cpu")
program = pipeline.export(gaussian, (x,))
for stage in ("import", "approximate_exp"):
    print(f"fast_exp after {stage}:", "fast_exp" in program.ir(after=stage))
torch.testing.assert_close(program(x), gaussian(x))
