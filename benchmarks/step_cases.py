"""What `steps.py` measures. A trial makes a step with a compiler, and checks it afterwards."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.agreement import disagreement, observe, prepared, step

Compiler = Callable[..., Any]  # takes a function or a module, and perhaps `fullgraph`


@dataclass(frozen=True)
class Setting:
    device: str
    is_shrunken: bool

    def model(self, name: str, training: bool) -> tuple[Any, dict[str, Tensor]]:
        source = "other_models" if name in OTHERS else "shrunken" if self.is_shrunken else "models"
        build = getattr(import_module(f"benchmarks.{source}"), name)  # which takes seconds
        return prepared(build, training, self.device, torch.bfloat16, dropout=True)


class ModelStep:
    """Where there is dropout, each run draws its own, and the check finds only gross errors."""

    def __init__(self, name: str, training: bool, setting: Setting) -> None:
        self.model, self.inputs = setting.model(name, training)
        self.training = training
        self.parameters = list(self.model.parameters()) if training else []

    def stepper(self, compile: Compiler) -> Callable[[], object]:
        self.compiled = compile(self.model)

        def run() -> None:
            step(self.compiled, self.inputs, self.training)
            self._drop_gradients()

        return run

    def _drop_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def mismatch(self) -> str | None:
        precise = observe(deepcopy(self.model).float(), self.inputs, self.training)
        eager = observe(deepcopy(self.model), self.inputs, self.training)
        wrong = disagreement(observe(self.compiled, self.inputs, self.training), eager, precise)
        self._drop_gradients()
        return wrong


def multiply_add(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    return x + y * z


class TinyCall:
    """So little work that the host's share is all of the time."""

    def __init__(self, setting: Setting) -> None:
        self.arguments = tuple(torch.randn(1024, device=setting.device) for _ in range(3))

    def stepper(self, compile: Compiler) -> Callable[[], object]:
        self.run = partial(compile(multiply_add), *self.arguments)
        return self.run

    def mismatch(self) -> str | None:
        precise = multiply_add(*(x.double() for x in self.arguments))
        values = (self.run(), multiply_add(*self.arguments), precise)
        return disagreement(*({"output": x} for x in values))


class Generation:
    """Greedy decoding with a static cache. transformers compiles the steps after the prompt's."""

    TOKENS = 64

    def __init__(self, setting: Setting) -> None:
        self.model, inputs = setting.model("llama", training=False)
        self.prompt = inputs["input_ids"][:1, :32]

    def stepper(self, compile: Compiler) -> Callable[[], object]:
        from transformers import CompileConfig

        self.config = CompileConfig()
        self.config._compile_all_devices = True
        compiled = compile(self.model.__call__)
        self.model.get_compiled_call = lambda config: compiled
        return self._generate

    def _generate(self, **settings: Any) -> Any:
        return self.model.generate(
            self.prompt,
            attention_mask=torch.ones_like(self.prompt),
            min_new_tokens=self.TOKENS,
            max_new_tokens=self.TOKENS,
            do_sample=False,
            pad_token_id=0,
            use_cache=True,
            cache_implementation="static",
            compile_config=self.config,
            **settings,
        )

    @torch.no_grad()
    def mismatch(self) -> str | None:
        """Compares logits on the generated text, since random weights make tokens nearly tie."""
        result = self._generate(output_logits=True, return_dict_in_generate=True)
        models = self.model, deepcopy(self.model).float()
        texts = [model(result.sequences[:, :-1]).logits[:, -self.TOKENS :] for model in models]
        actual = torch.stack(result.logits, dim=1)
        return disagreement(*({"logits": x.float()} for x in (actual, *texts)))


class Adapted(nn.Module):
    """A frozen linear layer plus a trained one of low rank."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False, device=base.weight.device)
        self.up = nn.Linear(rank, base.out_features, bias=False, device=base.weight.device)
        nn.init.normal_(self.up.weight, std=0.02)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + 2 * self.up(self.down(x))


class FineTuning:
    """A step is one update on each of several padded batches, of different lengths."""

    BATCHES = 4

    def __init__(self, setting: Setting) -> None:
        self.model, inputs = setting.model("llama", training=True)
        self.model.requires_grad_(False)
        for layer in self.model.model.layers:
            attention = layer.self_attn
            attention.q_proj = Adapted(attention.q_proj, 16)
            attention.v_proj = Adapted(attention.v_proj, 16)
        tokens = inputs["input_ids"]
        lengths = [tokens.size(1) * eighths // 8 for eighths in (7, 8, 4, 6)]
        self.batches = [_padded(tokens[:, :length]) for length in lengths]

    def stepper(self, compile: Compiler) -> Callable[[], object]:
        optimizer = torch.optim.AdamW(_trained(self.model), 1e-5, foreach=True)
        self.compiled = compile(self.model)
        update = compile(optimizer.step, fullgraph=False)  # PyTorch breaks the graph at its start

        def run() -> None:
            for batch in self.batches:
                _loss(self.compiled, batch).backward()
                update()
                optimizer.zero_grad()

        return run

    def mismatch(self) -> str | None:
        def gradients(model: Any, autocast: bool = True) -> dict[str, Tensor]:
            each = torch.autograd.grad(_loss(model, self.batches[2], autocast), _trained(model))
            return {"gradient": torch.cat([x.flatten() for x in each])}

        precise = gradients(deepcopy(self.model).float(), autocast=False)
        return disagreement(gradients(self.compiled), gradients(self.model), precise)


def _trained(model: nn.Module) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _padded(tokens: Tensor) -> dict[str, Tensor]:
    rows, length = tokens.shape
    ends = torch.linspace(length, length // 2, rows, device=tokens.device)
    mask = torch.arange(length, device=tokens.device) < ends[:, None]
    batch = {
        "input_ids": tokens * mask,
        "attention_mask": mask.long(),
        "labels": torch.where(mask, tokens, -100),
    }
    for tensor in batch.values():
        torch._dynamo.maybe_mark_dynamic(tensor, 1)
    return batch


def _loss(model: Callable, batch: dict[str, Tensor], autocast: bool = True) -> Tensor:
    with torch.autocast(batch["labels"].device.type, torch.bfloat16, enabled=autocast):
        return model(**batch).loss


@dataclass(frozen=True)
class Case:
    trial: Callable[[Setting], Any]
    mode: str = "default"
    is_model: bool = False  # a step of `models.py`, which is also run with a warm cache


def _models(names: str, training: bool) -> dict[str, Case]:
    return {
        name + "_training" * training: Case(partial(ModelStep, name, training), is_model=True)
        for name in names.split()
    }


# Those that take the longest start first.
OTHERS = _models(
    "swin efficientnet unet regnet segformer vae t5 qwen3 wav2vec2 dit whisper modernbert", False
)
CASES = {
    **_models("resnet50 llama gpt2 convnext gemma2", training=True),
    "fine_tuning": Case(FineTuning),
    **_models("gpt2 bert llama resnet50 vit bert_one_query", training=False),
    **_models("swin2sr gemma2 convnext deberta", training=False),
    "generate": Case(Generation, mode="reduce-overhead"),
    "tiny_call": Case(TinyCall),
    **OTHERS,
}
