"""Algorithms 1 and 2 of the PDFM paper, one task at a time. It shares no code with the package.

A task's rows are a tuple (x, y, s) without padding, and theta is the list w1, b1, w2, b2, ... of an MLP.
"""

from dataclasses import dataclass

import torch


@dataclass
class Settings:
    groups: int = 2
    c: float = 0.05
    k: int = 10
    q: int = 1
    gamma: float = 0.01
    alpha: float = 0.01
    eta: float = 0.001
    beta: float = 0.08
    first_order: bool = False
    probability: bool = False
    target_type: str = "binary"


def outputs(theta, x):
    for layer in range(0, len(theta), 2):
        x = (x.relu() if layer else x) @ theta[layer].T + theta[layer + 1]
    return x


def distance(theta, x):
    return outputs(theta, x)[:, 0]


def f(theta, rows, settings):
    x, y, _ = rows
    if settings.target_type == "continuous":
        return ((distance(theta, x) - y) ** 2).sum() / max(len(y), 1)
    if settings.target_type == "multiclass":
        z = outputs(theta, x).exp()
        return -(z[range(len(y)), y.long()] / z.sum(1)).log().sum() / max(len(y), 1)
    p = torch.sigmoid(distance(theta, x))
    return -(y * p.log() + (1 - y) * (1 - p).log()).sum() / max(len(y), 1)


def scores(theta, x, settings):
    """Give the columns whose covariance with the group is bounded."""
    z = outputs(theta, x)
    if settings.target_type == "multiclass":
        return z.exp() / z.exp().sum(1, keepdim=True) if settings.probability else z - z.mean(1, keepdim=True)
    return torch.sigmoid(z) if settings.probability else z


def g(theta, rows, settings):
    x, _, groups = rows
    values = []
    for d in scores(theta, x, settings).T:
        for group in [1] if settings.groups == 2 else range(settings.groups):
            s = (groups == group).double()
            if s.sum() in (0, len(s)):
                values.append(torch.zeros((), dtype=torch.float64))
            else:
                values.append(((s - s.mean()) * d).mean().abs() - settings.c)
    return torch.stack(values)


def shortfall(group, positives_only, theta, rows, settings):
    x, y, groups = rows
    d = distance(theta, x)[(groups == group) & ((y == 1) | (not positives_only))]
    d = torch.sigmoid(d) if settings.probability else d
    return (1 - d.mean() - settings.c).reshape(1) if len(d) else torch.zeros(1, dtype=torch.float64)


def algorithm_1(theta, mu, support, settings, g=g):
    iterates = []
    for _ in range(settings.k):
        for _ in range(settings.q):
            lagrangian = f(theta, support, settings) + mu @ g(theta, support, settings)
            slopes = torch.autograd.grad(lagrangian, theta, create_graph=not settings.first_order)
            theta = [value - settings.gamma * slope for value, slope in zip(theta, slopes, strict=True)]
        iterates.append([value.detach() for value in theta])
        average = [sum(values) / len(iterates) for values in zip(*iterates, strict=True)]
        mu = (mu + settings.alpha * g(average, support, settings)).clamp(min=0)
    return theta, mu


def meta_gradient(theta, mu, tasks, settings, g=g):
    """Give the gradient of the outer Lagrangian, the mean query violations and the mean query loss."""
    losses, violations = [], []
    for support, query in tasks:
        adapted, _ = algorithm_1(theta, mu, support, settings, g)
        losses.append(f(adapted, query, settings))
        violations.append(g(adapted, query, settings))
    loss, violation = sum(losses) / len(tasks), sum(violations) / len(tasks)
    return torch.autograd.grad(loss + mu @ violation, theta), violation.detach(), loss.detach()


def algorithm_2(theta, mu, batches, settings, g=g):
    theta = [value.detach().clone().requires_grad_() for value in theta]
    first, second = [0] * len(theta), [0] * len(theta)
    for step, tasks in enumerate(batches, 1):
        slopes, violation, _ = meta_gradient(theta, mu, tasks, settings, g)
        for place, slope in enumerate(slopes):
            first[place] = 0.9 * first[place] + 0.1 * slope
            second[place] = 0.999 * second[place] + 0.001 * slope**2
            change = first[place] / (1 - 0.9**step) / ((second[place] / (1 - 0.999**step)).sqrt() + 1e-8)
            theta[place] = (theta[place] - settings.eta * change).detach().requires_grad_()
        mu = (mu + settings.beta * violation).clamp(min=0)
    return theta, mu
