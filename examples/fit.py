"""Logistic regression by `scipy.optimize`, over a resident gang: `python fit.py [ROWS]`.

The optimiser runs in the host. Each member keeps a share of the rows in memory, so an evaluation
sends only the weights, and brings back the loss and its gradient.
"""

import sys

import numpy as np
from scipy.optimize import minimize

from granules import Runtime

RIDGE = 1e-3


class Rows:
    def __init__(self, x, y):
        self.x, self.y, self.count = x, y, len(y)

    def setup(self, ctx):
        self.x, self.y = (np.array_split(whole, ctx.size)[ctx.index] for whole in (self.x, self.y))

    def loss(self, ctx, weights):
        z = self.x @ weights
        softplus = np.logaddexp(0, z)
        errors = np.exp(z - softplus) - self.y
        loss, gradient = ctx.allreduce(((softplus - self.y * z).sum(), errors @ self.x))
        return (
            loss / self.count + RIDGE / 2 * weights @ weights,
            gradient / self.count + RIDGE * weights,
        )


def fit(rt, x, y, members=None):
    """The weights that best predict the labels `y`, each 0 or 1, from the rows of `x`."""
    with rt.gang(Rows(rt.share(x), rt.share(y)), size=members) as gang:
        found = minimize(lambda w: gang.call("loss", w)[0], np.zeros(x.shape[1]), jac=True)
    if not found.success:
        raise ArithmeticError(found.message)
    return found.x


def sample(rows, weights):
    """Rows, and labels that are drawn from the model with these weights."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, len(weights)))
    return x, (rng.logistic(size=rows) < x @ weights).astype(float)


if __name__ == "__main__":
    rows = int(sys.argv[1]) if len(sys.argv) > 1 else 200_000
    with Runtime() as rt:
        print("weights", *(f"{weight:.2f}" for weight in fit(rt, *sample(rows, [1, -2, 0.5]))))
