"""The projection head of DINO (Caron et al., 2021)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class DinoHead(nn.Module):
    """Three layers with GELU between them, then the cosine with each of `outputs` prototypes.

    That last step is a weight-normalised layer without bias whose gain is fixed at 1.
    """

    def __init__(
        self, in_features: int, *, hidden: int = 512, bottleneck: int = 256, outputs: int = 1024
    ) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(in_features, hidden),
            nn.GELU(),
            nn.Linear(hidden, hidden),
            nn.GELU(),
            nn.Linear(hidden, bottleneck),
        )
        for layer in self.mlp:
            if isinstance(layer, nn.Linear):
                nn.init.trunc_normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)
        bound = bottleneck**-0.5
        self.prototypes = nn.Parameter(torch.empty(outputs, bottleneck).uniform_(-bound, bound))

    def forward(self, features: Tensor) -> Tensor:
        # In fp16 the norm's epsilon would round to zero, and a zero vector give NaN.
        direction = F.normalize(self.mlp(features).float(), dim=-1)
        return F.linear(direction, F.normalize(self.prototypes, dim=-1))
