"""A complete new family: the Gumbel distribution of block maxima."""

from typing import ClassVar

import pymc as pm

import bayeshmm as bh


class Gumbel(bh.Family):
    domains: ClassVar = {"mu": "real", "beta": "positive"}
    support = "real"

    def dist(self, mu, beta):
        return pm.Gumbel.dist(mu, beta)

    def default_priors(self, y):
        return {"mu": pm.Normal.dist(y.mean(), 2 * y.std()), "beta": pm.HalfNormal.dist(y.std())}
