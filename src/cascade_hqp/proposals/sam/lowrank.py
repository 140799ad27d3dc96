"""The mask decoder's image tokens for many prompts, without a copy of the image for each.

A prompt has only seven tokens, so an attention layer adds at most heads x 7 directions to the image.
Token `n` under prompt `p` is therefore exactly

    scale[p, n] * base[n] + weights[p, :, n] @ directions[p]

and both layer norm and every linear layer keep that form. What concerns `base` is computed once an image.
Several images of one shape may share a batch: the `prompts` dimension then has the same number for each, in order.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn


@dataclass
class SharedImageTokens:
    """What an image's prompts share at one depth: float32 `(images, tokens, C)` values and `(tokens, C)` positions."""

    base: Tensor
    positions: Tensor
    _results: dict[nn.Module, Any] = field(default_factory=dict)

    def get_or_compute(self, module: nn.Module, compute: Callable[[], Any]) -> Any:
        """Return `module`'s prompt-independent result for these images, computing it on first use."""
        if module not in self._results:
            self._results[module] = compute()
        return self._results[module]


@dataclass(frozen=True)
class ImageTokens:
    """`scale` is `(prompts, 1, tokens)`, `weights` `(prompts, rank, tokens)`, `directions` `(prompts, rank, C)`."""

    shared: SharedImageTokens
    scale: Tensor
    weights: Tensor
    directions: Tensor

    @classmethod
    def from_shared(cls, shared: SharedImageTokens, like: Tensor) -> Self:
        """Return the image as it is, for as many prompts as `like` has and in its float type."""
        prompts = len(like)
        _, tokens, channels = shared.base.shape
        scale = like.new_ones(prompts, 1, tokens)
        return cls(shared, scale, like.new_zeros(prompts, 0, tokens), like.new_zeros(prompts, 0, channels))

    def __getitem__(self, prompts: Tensor | slice) -> Self:
        parts = (self.select_prompts(part, prompts) for part in (self.scale, self.weights, self.directions))
        return type(self)(self.shared, *parts)

    def select_prompts(self, values: Tensor, prompts: Tensor | slice) -> Tensor:
        """Return the rows of `(prompts, ...)` `values` at the same indices within each image."""
        return self._split_by_image(values)[:, prompts].flatten(0, 1)

    def compute_scores(self, linear: nn.Linear, probes: Tensor, *, as_keys: bool) -> Tensor:
        """Dot `(heads, prompts, count, size)` probes with `linear(tokens + positions)`, head by head.

        With `as_keys`, what all image tokens have in common is left out. A softmax over them ignores it, and
        in SAM it lifts scores to 12,000, where half precision can't tell one token from the next.

        Returns:
            `(prompts, heads, count, tokens)`.
        """
        heads, prompts, count, size = probes.shape
        shared = self.shared
        rank = self.weights.shape[1]

        def project_shared_tokens() -> list[Tensor]:
            matrix = linear.weight.float().T
            base = shared.base @ matrix
            fixed = (shared.positions @ matrix + linear.bias)[None]
            fixed = fixed if rank else fixed + base
            fixed = fixed - fixed.mean(1, keepdim=True) if as_keys else fixed
            by_head = (part.unflatten(2, (heads, size)).permute(2, 0, 3, 1) for part in (base, fixed))
            return [part.to(probes.dtype).contiguous() for part in by_head]

        def multiply_probes(matrices: Tensor) -> Tensor:
            """`matrices` is `(heads, images, size, n)`, with one image if all images share it."""
            products = probes.view(heads, matrices.shape[1], -1, size) @ matrices
            return products.view(heads, prompts, count, -1).transpose(0, 1)

        base, fixed = shared.get_or_compute(linear, project_shared_tokens)
        if not rank:
            return multiply_probes(fixed).contiguous()
        varying = slice(-1 if as_keys else None)  # The last direction is the norm's bias.
        pulled_back = multiply_probes(linear.weight.view(heads, 1, size, -1)).flatten(1, 2)
        scores = (pulled_back @ self.directions[:, varying].mT @ self.weights[:, varying]).unflatten(
            1, (heads, count)
        )
        return scores.addcmul_(multiply_probes(base), self.scale[:, None]).add_(multiply_probes(fixed))

    def average_values(self, linear: nn.Linear, attention: Tensor) -> Tensor:
        """Average `linear(tokens)` under `(prompts, heads, count, tokens)` attention, head by head.

        Returns:
            `(prompts, count, heads * size)`.
        """
        prompts, heads, count, tokens = attention.shape
        matrices = linear.weight.unflatten(0, (heads, -1)).mT
        shared = self.shared
        base = shared.get_or_compute(linear, lambda: shared.base.to(matrices.dtype) @ matrices[:, None])
        scaled = attention.new_empty(heads, prompts, count, tokens)
        torch.mul(attention, self.scale[:, None], out=scaled.transpose(0, 1))
        average = (scaled.view(heads, len(shared.base), -1, tokens) @ base).flatten(1, 2)
        if self.weights.shape[1]:
            prompt_term = attention.flatten(1, 2) @ self.weights.mT @ self.directions
            average += prompt_term.unflatten(1, (heads, count)).transpose(0, 1).flatten(1, 2) @ matrices
        return average.unflatten(1, (prompts, count)).permute(1, 2, 0, 3).flatten(2) + linear.bias

    def add_and_normalize(self, weights: Tensor, directions: Tensor, norm: nn.LayerNorm) -> Self:
        """Return `norm(tokens + weights.mT @ directions)`."""
        shared = self.shared

        def center_shared_tokens() -> tuple[Tensor, Tensor, SharedImageTokens]:
            base = shared.base - shared.base.mean(-1, keepdim=True)
            return (
                2 * base.mT.to(weights.dtype),
                base.square().sum(-1)[:, None, None],
                SharedImageTokens(base * norm.weight, shared.positions),
            )

        twice_base, base_squared_norms, normalized = shared.get_or_compute(norm, center_shared_tokens)
        weights = torch.cat([self.weights, weights], dim=1)
        directions = torch.cat([self.directions, directions], dim=1)
        directions -= directions.mean(-1, keepdim=True)
        # |s b + V'a|^2 = s^2 |b|^2 + a . (2 s V b + V V' a)
        cross_term = (self._split_by_image(directions).flatten(1, 2) @ twice_base).view_as(weights)
        inner = (directions @ directions.mT @ weights).addcmul_(cross_term, self.scale)
        base_term = (self._split_by_image(self.scale).float().square() * base_squared_norms).flatten(0, 1)
        squared_norms = inner.mul_(weights).sum(1, keepdim=True) + base_term
        inverse_std = (squared_norms.clamp(min=0) / directions.shape[-1] + norm.eps).rsqrt().to(weights.dtype)
        # The bias is one more direction, which every token has with weight 1.
        weights = torch.cat([weights.mul_(inverse_std), torch.ones_like(inverse_std)], dim=1)
        directions = torch.cat([directions * norm.weight, norm.bias.expand(len(weights), 1, -1)], dim=1)
        return type(self)(normalized, self.scale * inverse_std, weights, directions)

    def project_tokens(self, module: nn.Module, matrix: Tensor, bias: Tensor) -> Tensor:
        """Return `tokens @ matrix + bias` in full, `(prompts, tokens, size)`, for normalized tokens."""
        directions = self.directions @ matrix
        directions[:, -1] += bias
        base = self.shared.get_or_compute(module, lambda: self.shared.base.to(matrix.dtype) @ matrix)
        projected = self.weights.mT @ directions
        self._split_by_image(projected).addcmul_(self._split_by_image(self.scale.mT), base[:, None])
        return projected

    def _split_by_image(self, values: Tensor) -> Tensor:
        """View `(prompts, ...)` as `(images, prompts of one image, ...)`."""
        return values.unflatten(0, (len(self.shared.base), -1))
