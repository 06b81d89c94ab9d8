"""Fitting a run's gauge, from the training side alone.

The network has seen every training label, so its own scores on them say nothing. The committee's
held-out answers do: they set its temperature, as a function of novelty. Its probabilities for other
pixels are then what the gauge's head learns to give. Where it taught the network, they are pooled
with two further opinions. An untaught network has learnt its few labels by heart, and gets no say.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from capsule_zoo.kernels.arithmetic import full_float32
from capsule_zoo.models.model import Model
from capsule_zoo.scenes.features.committee import (
    MOST_EVIDENCE,
    SCATTERED,
    HeldOut,
    Pixels,
    UnreadPixels,
    Verdict,
    list_members,
    vote,
)
from capsule_zoo.scenes.features.patches import ScenePatches
from capsule_zoo.scenes.features.preprocessing import Preprocessor
from capsule_zoo.scenes.trust import novelty
from capsule_zoo.scenes.trust.gauge import Gauge, join_inputs, view_scales

# The network scores one pixel for every so many that it trained on, within these bounds.
TRAINED_PER_SCORED = 6
FEWEST_PIXELS, MOST_PIXELS = 512, 8192
# With fewer than this, as under --inductive, pixels are made up from the training pixels.
FEWEST_UNLABELLED = 128
# Before any label is seen, the logarithm of the temperature is 0 to within about this.
TEMPERATURE_SPREAD = 0.5
# No member rules a class out more firmly than this.
LEAST_PROBABILITY = 1e-3
# The committee's weights were fitted to the same few labels as its temperature, and so flatter it.
# Its members' even vote has this share in the pool, and the network's scores add to the logits.
EVEN_SHARE, NETWORK_FORCE = 0.3, 0.5
# The pool's logits shrink by this power of e for each unit of novelty above the usual.
CAUTION, USUAL_NOVELTY = 0.6, 0.5
HIDDEN, PASSES, BATCH, RATE = 64, 12, 256, 0.02
SCORE_WEIGHT = 4.0


@torch.no_grad()
@full_float32()
def fit_gauge(
    patches: ScenePatches, preprocessor: Preprocessor, network: Model, epochs: int, seed: int
) -> Gauge:
    """Return, on the CPU, the gauge of a network that was trained on ``patches``."""
    generator, known = torch.Generator().manual_seed(seed), len(patches)
    trained = epochs * patches.augment.epoch_length(known)
    count = min(max(trained // TRAINED_PER_SCORED, FEWEST_PIXELS), MOST_PIXELS)
    network.eval()

    def cut(indices: Tensor) -> Iterator[Tensor]:
        for part in indices.to(patches.labels.device).split(BATCH):
            yield patches.cut(part, augment=False)

    def view(inputs: Tensor) -> Tensor:
        return view_scales(inputs, preprocessor)[:, 0, 0].cpu()

    def read_views(indices: Tensor) -> Tensor:
        return torch.cat([view(inputs).flatten(1) for inputs in cut(indices)])

    def read(batches: Iterable[Tensor]) -> Iterator[Tensor]:
        parts = [(view(inputs), network(inputs).scores.float().cpu()) for inputs in batches]
        return map(torch.cat, zip(*parts, strict=True))

    unlabelled, verdict = len(patches.places) - known, patches.verdict
    if unlabelled >= FEWEST_UNLABELLED:
        drawn = known + torch.randperm(unlabelled, generator=generator)[:count]
        views, scores = read(cut(drawn))
    else:
        drawn, verdict = torch.randint(known, (count,), generator=generator), None
        views, scores = read(_disturb(inputs, generator) for inputs in cut(drawn))
    if verdict is None:
        members = list(list_members(preprocessor, views.shape[1]))
        trainers = UnreadPixels(read_views, patches.places[:known])
        asked = Pixels(views.flatten(1), patches.places[drawn])
        verdict = vote(members, trainers, patches.labels[:known].cpu(), asked, seed)
        even = None
    else:
        verdict = replace(verdict, probabilities=verdict.probabilities[drawn - known])
        even = verdict.vote_evenly(Pixels(patches.read_centres(drawn).cpu(), patches.places[drawn]))

    own_views, own_scores = read(cut(verdict.held_out.indices))
    views, scores = torch.cat([views, own_views]), torch.cat([scores, own_scores])
    return _fit_to_verdict(verdict, even, views, scores, preprocessor, generator)


def _fit_to_verdict(
    verdict: Verdict,
    even: Tensor | None,
    views: Tensor,
    scores: Tensor,
    preprocessor: Preprocessor,
    generator: torch.Generator,
) -> Gauge:
    """``views`` and ``scores`` are those of the verdict's pixels, and then of the held-out ones.

    Without ``even``, the members' even vote on the verdict's pixels, nothing is pooled.
    """
    gauge, held, asked = Gauge(), verdict.held_out, len(verdict.probabilities)
    noise = F.pad(preprocessor.noise.cpu(), (0, preprocessor.texture), value=1)
    points, reach = views[asked:, 0], preprocessor.settings.span // 2
    held_distances, limit = novelty.hold_out_distances(points, held, noise, reach)
    whitening = novelty.fit_whitening(points, held.labels, noise)
    embedded = novelty.embed(views[:, 0], whitening)
    distances = novelty.measure_distance(embedded, embedded[asked:])
    gauge.adopt(whitening=whitening, references=embedded[asked:].clone(), limit=limit)

    temper = fit_temperature(held, held_distances)
    for_held = temper(held.probabilities, held_distances)
    for_asked = temper(verdict.probabilities, distances[:asked])
    if even is not None:
        fair_scores = scores[:asked, verdict.classes]  # Those of training pixels are not.
        for_held = _pool(for_held, held.even, torch.zeros(()), held_distances / limit)
        for_asked = _pool(for_asked, even, fair_scores, distances[:asked] / limit)
    confidence, answers = for_held.max(dim=-1)
    gauge.adopt(held_out=torch.stack([confidence, answers == held.labels], dim=-1).flatten(0, 1))

    targets = torch.zeros_like(scores)
    targets[:, verdict.classes] = torch.cat([for_asked, for_held[SCATTERED]])
    _fit_head(gauge, join_inputs(views, scores, distances / limit), scores, targets, generator)
    return gauge


def _pool(tempered: Tensor, even: Tensor, scores: Tensor, novelties: Tensor) -> Tensor:
    """Return one set of probabilities from the committee's two votes and the network's scores."""
    first, second = ((each + LEAST_PROBABILITY).log() for each in (tempered, even))
    logits = first.lerp(second, EVEN_SHARE) + NETWORK_FORCE * scores
    sharpness = (CAUTION * (USUAL_NOVELTY - novelties.clamp(0.1, 1.5))).exp()
    return (sharpness[..., None] * logits).softmax(dim=-1)


def _disturb(inputs: Tensor, generator: torch.Generator) -> Tensor:
    """Make up unlabelled patches: move each by a part of the difference between two others."""
    parts = torch.rand(len(inputs), 1, 1, 1, generator=generator).to(inputs.device)
    return inputs + parts * (inputs.roll(1, dims=0) - inputs.roll(2, dims=0))


def fit_temperature(held: HeldOut, distances: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """Return what calibrates the committee's probabilities, given the pixels' distances."""
    seen = distances.log()
    low, high, mean, spread = seen.min(), seen.max(), seen.mean(), seen.std() + 1e-6
    line = torch.zeros(2, requires_grad=True)

    def sharpen(probabilities: Tensor, distance: Tensor) -> Tensor:
        strangeness = (distance.log().clamp(low, high) - mean) / spread
        sharpness = (line[0] + line[1] * strangeness).exp()
        return sharpness[..., None] * (probabilities + LEAST_PROBABILITY).log()

    # The pixels of one region err together. A class of one pixel cannot be held out at all.
    weights = held.regions.bincount()[held.regions] ** -0.5
    weights *= held.labels.bincount()[held.labels] > 1
    count = int((weights > 0).sum())
    weights *= count * MOST_EVIDENCE / (count + MOST_EVIDENCE) / weights.sum().clamp(min=1e-9)
    truth = held.labels.expand(len(distances), -1)
    optimiser = torch.optim.LBFGS([line], tolerance_change=1e-4, line_search_fn="strong_wolfe")

    def measure_loss() -> Tensor:
        optimiser.zero_grad()
        logits = sharpen(held.probabilities, distances).transpose(1, 2)
        surprise = F.cross_entropy(logits, truth, reduction="none").mean(dim=0)
        loss = surprise @ weights + (line / TEMPERATURE_SPREAD).square().sum() / 2
        loss.backward()
        return loss

    optimiser.step(measure_loss)
    line.requires_grad_(False)
    return lambda probabilities, distance: sharpen(probabilities, distance).softmax(dim=-1)


def _fit_head(
    gauge: Gauge, inputs: Tensor, scores: Tensor, targets: Tensor, generator: torch.Generator
) -> None:
    gauge.adopt(centre=inputs.mean(dim=0), spread=inputs.std(dim=0, correction=0) + 1e-3)
    inputs, (count, width), classes = gauge.standardise(inputs), inputs.shape, scores.shape[1]
    head = {
        "hidden_weight": torch.randn(HIDDEN, width, generator=generator) / (2 * width**0.5),
        "hidden_bias": torch.zeros(HIDDEN),
        "class_weight": torch.zeros(classes, HIDDEN),
        "class_bias": torch.zeros(classes),
        "score_weight": torch.tensor(SCORE_WEIGHT),
    }
    gauge.adopt(**{name: tensor.requires_grad_() for name, tensor in head.items()})
    optimiser = torch.optim.AdamW(head.values(), RATE, weight_decay=0.05, fused=True)
    steps = PASSES * max(count, 4 * BATCH) // BATCH
    with torch.enable_grad():
        for step, batch in enumerate(torch.randint(count, (steps, BATCH), generator=generator)):
            optimiser.param_groups[0]["lr"] = RATE * (1 - step / steps)
            optimiser.zero_grad()
            F.cross_entropy(gauge.classify(inputs[batch], scores[batch]), targets[batch]).backward()
            optimiser.step()
    gauge.adopt(**{name: tensor.detach() for name, tensor in head.items()})
