"""The figures of ``explain``. A new one is a module here, and a line in ``FIGURES``."""

from capsule_zoo.reports.figures.band_importance import draw_band_importance
from capsule_zoo.reports.figures.couplings import draw_couplings
from capsule_zoo.reports.figures.decoding import draw_perturbations, draw_reconstructions
from capsule_zoo.reports.figures.votes import draw_votes

FIGURES = {
    "reconstructions": draw_reconstructions,
    "perturbations": draw_perturbations,
    "couplings": draw_couplings,
    "votes": draw_votes,
    "band-importance": draw_band_importance,
}
