"""The ELBO of `ml.model`, for `pyro.infer.SVI`."""

from collections.abc import Callable
from typing import Any, Literal

import pyro
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ..engine.sampler import latent_sites
from ..process.model import ALPHA
from ..utils.errors import MistakeError, whole_number
from .bound_model import BoundModel
from .distributions import Discrete, Gaussian
from .user_guides import OwnParameters, require_density

Guide = Callable[[int], Any]
Gradient = Literal["score", "pathwise", "exact"]


class _Detached(Messenger):
    """A score-function gradient flows through a draw's density, and not through the draw."""

    def _pyro_post_sample(self, msg: Any) -> None:
        msg["value"] = msg["value"].detach()


class ELBO(pyro.infer.ELBO):
    """The ELBO of `ml.model(problem, algorithm, objective=...)` under a guide that samples α's sites only.

    Pyro's own ELBOs do not suit: a stopping time has no gradient to reparameterise, and θ and η must not be learned.
    `SVI.step(n)` runs each of `num_particles` draws of α on the same n problems. `gradient` is one of

    - "score": E[(w − b)·∇ ln ρ(α)], where w = ln π(α) + factor − ln ρ(α), and b is the other particles' mean w;
    - "pathwise": through one draw, for a smooth estimate of the stopping time on running trajectories;
    - "exact": a sum over all values of a guide that is one discrete site, each on all the problems.

    By default it is exact where it can be, pathwise above 64 parameters, and otherwise by the score function.
    `vectorize_particles` runs the guide once inside a plate, so its sites must have no other batch dimension.
    """

    def __init__(
        self, num_particles: int = 16, gradient: Gradient | None = None, vectorize_particles: bool = False
    ) -> None:
        if gradient not in (None, "score", "pathwise", "exact"):
            raise ValueError(f"gradient must be 'score', 'pathwise', 'exact' or None, not {gradient!r}")
        super().__init__(whole_number("num_particles", num_particles, 2), 0, vectorize_particles=vectorize_particles)
        self.gradient = gradient

    def _get_trace(self, model: BoundModel, guide: Guide, args: Any, kwargs: Any) -> dict[str, Any]:
        """The sites of one run of the guide."""
        sites = latent_sites(poutine.trace(OwnParameters()(guide)).get_trace(*args, **kwargs))
        require_density(guide, sites, {ALPHA + name: site for name, site in model.kernel.alpha.sites.items()})
        return sites

    def differentiable_loss(self, model: BoundModel, guide: Guide, n: int = 32) -> Tensor:
        """Minus the ELBO, with the chosen estimate of its gradient."""
        if not isinstance(model, BoundModel):
            raise MistakeError("ml.ELBO needs the model itself, made by ml.model(problem, algorithm, objective=...)")
        n, sites = whole_number("n", n, 1), self._get_trace(model, guide, [n], {})
        distributions = [site["fn"] for site in sites.values()]
        is_finite = [each.has_enumerate_support and not each.batch_shape for each in distributions] == [True]
        if (gradient := self.gradient) is None:
            has_paths = all(each.has_rsample for each in distributions) and model.suits_pathwise_gradients
            gradient = "exact" if is_finite else "pathwise" if has_paths else "score"
        if gradient == "exact" and not is_finite:
            raise MistakeError("an exact gradient needs a guide that is one discrete site with finitely many values")
        if gradient == "exact":
            return -self._exact(model, *sites.items())
        return -(self._pathwise(model, sites) if gradient == "pathwise" else self._score(model, guide, n))

    def loss(self, model: BoundModel, guide: Guide, n: int = 32) -> float:
        """An estimate of minus the ELBO from n problems, with no gradients."""
        with torch.no_grad():
            return float(self.differentiable_loss(model, guide, n))

    def loss_and_grads(self, model: BoundModel, guide: Guide, n: int = 32) -> float:
        """The same estimate, whose gradient is added to the guide's parameters. `pyro.infer.SVI` calls it."""
        loss = self.differentiable_loss(model, guide, n)
        if loss.requires_grad:
            loss.backward()
        return float(loss.detach())

    def _score(self, model: BoundModel, guide: Guide, n: int) -> Tensor:
        def particle(program: Guide) -> dict[str, Any]:
            with _Detached():
                return latent_sites(poutine.trace(program).get_trace(n))

        count, mirrored = self.num_particles, False
        if self.vectorize_particles:
            sites = particle(pyro.plate("particles", count)(guide))
            mirrored = count % 2 == 0 and count > 2 and len(sites) == 1 and _mirror(*sites.values())
            values, log_q = _values(sites), sum(site["fn"].log_prob(site["value"]) for site in sites.values())
        else:
            traces = [particle(guide) for _ in range(count)]
            values = {name: torch.stack([_values(sites)[name] for sites in traces]) for name in _values(traces[0])}
            log_q = torch.stack([_log_density(sites) for sites in traces])
        with torch.no_grad(), poutine.block():
            latents, log_prior = model.latents(values)
            weights = _finite(log_prior - log_q) + model.sampled_factors(latents, n)
        others = count - 1 - mirrored  # A particle's baseline must be independent of it.
        centred = weights - (weights.sum() - weights - mirrored * weights.roll(count // 2)) / others
        return _with_gradient_of((centred * log_q).mean(), weights.mean())

    def _pathwise(self, model: BoundModel, sites: dict[str, Any]) -> Tensor:
        with poutine.block():
            (z,), (log_prior,) = model.latents({name: value[None] for name, value in _values(sites).items()})
            return _finite(log_prior - _log_density(sites)) + model.smooth_factor(z)

    def _exact(self, model: BoundModel, site: tuple[str, Any]) -> Tensor:
        name, distribution = site[0].removeprefix(ALPHA), site[1]["fn"]
        log_q = distribution.log_prob(values := distribution.enumerate_support())
        with torch.no_grad(), poutine.block():
            latents, log_prior = model.latents({name: values})
            weights = _finite(log_prior - log_q) + model.exact_factors(latents)
        elbo = weights @ log_q.exp().to(weights.dtype)
        # In a table's logits this is the natural gradient, which a step of one takes to the Gibbs posterior.
        natural = ((weights - weights.mean()) * log_q).sum()
        return _with_gradient_of(natural, elbo) if isinstance(distribution, Discrete) else elbo


def _mirror(site: Any) -> bool:
    """Make the later half of a normal site's particles the mirror images of the earlier, which cancels much noise."""
    normal = getattr(site["fn"], "base_dist", site["fn"])
    if isinstance(normal, Gaussian):
        half = site["value"][: len(site["value"]) // 2]
        site["value"] = torch.cat([half, 2 * normal.loc.detach() - half])
    return isinstance(normal, Gaussian)


def _values(sites: dict[str, Any]) -> dict[str, Tensor]:
    drawn = {name: site for name, site in sites.items() if not site["infer"].get("is_auxiliary")}
    return {name.removeprefix(ALPHA): site["value"] for name, site in drawn.items()}


def _log_density(sites: dict[str, Any]) -> Tensor:
    return torch.stack([site["fn"].log_prob(site["value"]).sum().double() for site in sites.values()]).sum()


def _finite(log_ratio: Tensor) -> Tensor:
    if not log_ratio.isfinite().all():
        raise ValueError("the ELBO is not finite; give the guide's sites the supports of the prior's")
    return log_ratio


def _with_gradient_of(surrogate: Tensor, value: Tensor) -> Tensor:
    return surrogate - surrogate.detach() + value.detach()
