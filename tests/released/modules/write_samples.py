"""Writes the samples in this folder. Run it on version 0.1.0 and torch 2.11, the oldest supported,
with TRITON_INTERPRET=1, so that the exported graphs hold the kernels' operator.
"""

from pathlib import Path

import timm.layers
import torch
from torch import nn

import actfuse

HERE = Path(__file__).parent
X = torch.linspace(-2, 2, 48).view(2, 3, 8).sin()


class HalfBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(8, eps=0.1), actfuse.FusedMlp(8, 16, "swish_beta")
        self.scale = nn.Parameter(torch.rand(8))

    def forward(self, x):
        return self.mlp.residual(x, self.norm, self.scale)


def fused(module):
    assert actfuse.fuse(module).fused
    return module


def main():
    torch.manual_seed(0)
    modules = {
        "fused_mlp": actfuse.FusedMlp(8, 16, "prelu"),
        "gated_formula": actfuse.FusedMlp(8, 16, "x tanh(a x); a = 0.5", gated=True),
        "activation_layer": actfuse.ActivationLayer("swish_beta"),
        "timm_mlp": fused(timm.layers.Mlp(8, 16, act_layer=nn.Mish)),
        "timm_swiglu": fused(timm.layers.SwiGLU(8, 16)),
        "sequential": fused(
            nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.LeakyReLU(0.2), nn.Linear(16, 8))
        ),
        "encoder_layer": fused(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)),
    }
    torch.save(modules, HERE / "modules.pt")
    outputs = {name: module(X).detach() for name, module in modules.items()}

    programs = {
        "mlp": (modules["gated_formula"], None),
        "norm_mlp": (HalfBlock(), None),
        # Tiles that no GPU is offered, as if the kernels had changed since.
        "epilogue": (modules["fused_mlp"], "epilogue:16x16x16w1s1 epilogue:16x16x16w1s1"),
    }
    for name, (module, plan) in programs.items():
        with actfuse.force_path(plan):
            program = torch.export.export(module, (X,))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds this machine's paths
        torch.export.save(program, HERE / f"{name}.pt2")
        x = X.clone().requires_grad_()
        y = module(x)
        outputs[f"{name}.pt2"] = y.detach(), torch.autograd.grad(y.square().sum(), x)[0]
    torch.save({"x": X, "outputs": outputs}, HERE / "expected.pt")


if __name__ == "__main__":
    main()
