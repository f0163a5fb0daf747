"""Training steps in PyTorch: without noise, with our method written by hand, and in two Bayesian libraries."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from benchmarks.speed.workloads import Workload

TRAIN_SIZE = 10_000


class HandWritten(torch.nn.Module):
    """Capped weights with per-example noise, as a PyTorch user would write them."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer, self.prior_scale = layer, 1 / math.sqrt(layer.weight[0].numel())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        layer = self.layer
        weight, bias = (
            p * (self.prior_scale / (p.square().mean() + 1e-12).sqrt()).clamp(max=1) for p in (layer.weight, layer.bias)
        )
        energy = x.square().sum(1, keepdim=True)
        if x.ndim == 2:
            mean = functional.linear(x, weight, bias)
        else:
            mean = functional.conv2d(x, weight, bias, layer.stride, 1)
            energy = functional.avg_pool2d(energy, 3, layer.stride, 1, divisor_override=1)
        return mean + self.prior_scale * (energy + 1).sqrt() * torch.randn_like(mean)


def _layer(library: str, inputs: int, outputs: int, stride: int | None) -> Any:
    sizes = (inputs, outputs) if stride is None else (inputs, outputs, 3, stride, 1)
    kind = "Linear" if stride is None else "Conv2d"
    if library == "torchbnn":
        import torchbnn

        return getattr(torchbnn, f"Bayes{kind}")(0, 0.1, *sizes)
    if library in ("Reparameterization", "Flipout"):
        from bayesian_torch import layers

        layer = getattr(layers, kind + library)(*sizes)
        layer.dnn_to_bnn_flag = True  # The forward pass then returns only the outputs.
        return layer
    layer = getattr(torch.nn, kind)(*sizes)
    return HandWritten(layer) if library == "hand" else layer


def network(workload: Workload, library: str) -> tuple[Any, Any]:
    """Returns a function to the outputs and the latent's KL, and its layers."""
    layers: Any = torch.nn.ModuleList()

    def forward(x: torch.Tensor) -> tuple[torch.Tensor, Any]:
        kl, used = 0.0, 0
        for kind, *sizes in workload.layers:
            if kind == "latent":
                mean, log_variance = x.chunk(2, -1)
                kl = (mean**2 + log_variance.expm1() - log_variance).sum(-1).mean() / 2
                x = mean + (log_variance / 2).exp() * torch.randn_like(mean)
            elif kind == "flatten":
                x = x.flatten(1)
            else:
                if used == len(layers):
                    layers.append(_layer(library, x.shape[1], sizes[0], sizes[1] if kind == "conv" else None))
                x, used = layers[used](x), used + 1
                x = x.relu() if sizes[1] else x
        return x, kl

    forward(_inputs(workload, 2))
    # torchbnn cannot take its KL of weights in the faster layout.
    return forward, layers if library == "torchbnn" else layers.to(memory_format=torch.channels_last)


def torch_step(workload: Workload, library: str) -> Callable[[], Any]:
    forward, layers = network(workload, library)
    optimizer = torch.optim.Adam(layers.parameters(), fused=True)
    x, y = _inputs(workload, workload.batch_size), torch.from_numpy(workload.data()[1]).long()

    def weights_kl() -> Any:
        if library == "torchbnn":
            import torchbnn

            return torchbnn.BKLLoss(reduction="sum")(layers)
        return sum(layer.kl_loss() for layer in layers if hasattr(layer, "kl_loss"))

    def step() -> float:
        optimizer.zero_grad()
        outputs, kl = forward(x)
        fit = (
            (functional.softplus(outputs) - x * outputs).sum(-1).mean()
            if workload.is_vae
            else functional.cross_entropy(outputs, y)
        )
        (loss := fit + kl + weights_kl() / TRAIN_SIZE).backward()
        optimizer.step()
        return loss.item()

    return step


def torch_prediction(workload: Workload, examples: int, library: str) -> Callable[[], Any]:
    forward, x = network(workload, library)[0], _inputs(workload, examples)
    return torch.no_grad()(lambda: torch.stack([forward(x)[0].softmax(-1) for _ in range(32)]).mean(0))


def _inputs(workload: Workload, examples: int) -> torch.Tensor:
    x = torch.from_numpy(workload.data(examples)[0])
    return x.permute(0, 3, 1, 2) if x.ndim == 4 else x  # Stays channels-last in memory, the faster layout.
