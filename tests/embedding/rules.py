"""Each optimizer in plain float64: `w` and `g` hold the touched rows, `s` their states.

A rule's `sweep` changes a whole table in place before step `t`, and its `read_scale` gives the
factor by which that step's lookup reads each row.
"""

import math
from functools import partial

import torch


def norm(rows):
    return rows.norm(dim=1, keepdim=True)


def sgd(w, g, s, t, lr=0.01, weight_decay=0.0):
    return w - lr * (g + weight_decay * w)


def momentum_sgd(w, g, s, t, lr=0.01, momentum=0.9, weight_decay=0.0, nesterov=False):
    h = g + weight_decay * w
    s["momentum1"] = momentum * s["momentum1"] + h
    return w - lr * (h + momentum * s["momentum1"] if nesterov else s["momentum1"])


def lars(w, g, s, t, lr=0.01, momentum=0.9, eta=0.001, weight_decay=0.0):
    trust = eta * norm(w) / (norm(g) + weight_decay * norm(w))
    trust[(trust == 0) | ~trust.isfinite()] = 1
    s["momentum1"] = momentum * s["momentum1"] + lr * trust * (g + weight_decay * w)
    return w - s["momentum1"]


def adagrad(w, g, s, t, lr=0.01, eps=1e-8, weight_decay=0.0):
    h = g + weight_decay * w
    s["momentum1"] = s["momentum1"] + h**2
    return w - lr * h / (s["momentum1"].sqrt() + eps)


def ftrl(w, g, s, t, lr=0.01, beta=1.0, l1=0.0, l2=0.0):
    """Algorithm 1 of McMahan et al., 2013."""
    n = s["squares"] + g**2
    z = s["linear"] / lr + g - (n.sqrt() - s["squares"].sqrt()) / lr * w
    s["squares"], s["linear"] = n, z * lr
    return -(z - z.sign() * l1) / ((beta + n.sqrt()) / lr + l2) * (z.abs() > l1)


def rowwise_rate(h, s, lr, eps):
    s["momentum1"] = s["momentum1"] + (h**2).mean(1)
    return lr / (s["momentum1"].sqrt()[:, None] + eps)


def rowwise_adagrad(
    w, g, s, t, lr=0.01, eps=1e-8, weight_decay=0.0, weight_decay_mode="l2", max_norm=None, **_
):
    a = rowwise_rate(g + weight_decay * w * (weight_decay_mode == "l2"), s, lr, eps)
    w = (1 - weight_decay * {"none": 0, "l2": a, "decouple": lr}[weight_decay_mode]) * w - a * g
    return w * (max_norm / norm(w)).clamp(max=1) if max_norm else w


def missed_decay(s, t, lr, weight_decay, start_iter=0, lower_bound=0.0, **_):
    owed = ((1 - lr * weight_decay) ** (t - s["prev_iter"] - 1).clamp(min=0)).clamp(min=lower_bound)
    return owed.where((s["prev_iter"] > 0) & (t >= start_iter), 1)


def global_decay(w, g, s, t, **options):
    w = w * missed_decay(s, t, **options)[:, None]
    if t >= options.get("start_iter", 0):
        s["prev_iter"] = torch.full_like(s["prev_iter"], t)
    return rowwise_adagrad(w, g, s, t, weight_decay_mode="decouple", **options)


global_decay.read_scale = missed_decay


def average_halves(w, s, t, step_ema, step_start, step_ema_coef, **_):
    half = w.shape[1] // 2
    if t % step_ema == 0 and t >= step_start:
        w[:, half : 2 * half] *= 1 - step_ema_coef
        w[:, half : 2 * half] += step_ema_coef * w[:, :half]


def average_and_swap(w, s, t, step_ema, step_swap, step_start, step_ema_coef, **options):
    if t % step_ema == 0:
        s["momentum2"] = w.lerp(s["momentum2"], step_ema_coef * (t > step_start))
    if t % step_swap == 0:
        w.copy_(s["momentum2"])
    if t % step_ema == 0 and options.get("reset_average"):
        s["momentum2"].zero_()


ema, ensemble = partial(rowwise_adagrad), partial(rowwise_adagrad)
ema.sweep, ensemble.sweep = average_halves, average_and_swap


def steps_since(s, t):
    elapsed = (t - s["prev_iter"]).where(s["prev_iter"] > 0, 1)
    s["prev_iter"] = torch.full_like(elapsed, t)
    return elapsed


def count_update(s, t, halflife):
    elapsed = steps_since(s, t)
    s["row_counter"] = s["row_counter"] + 1
    s["faded_counter"] = (
        1 + (2 ** (-elapsed / halflife) if halflife > 0 else 0) * s["faded_counter"]
    )
    return s["row_counter" if halflife < 0 else "faded_counter"][:, None], elapsed[:, None]


def counter(w, g, s, t, lr, weight_decay, counter_halflife, weight_decay_mode, **options):
    mode, rate_mode = weight_decay_mode, options.get("learning_rate_mode", "equal")
    start, bound = options.get("adjustment_iter", -1), options.get("adjustment_ub", 1.0)
    c, elapsed = count_update(s, t, counter_halflife)
    a = rowwise_rate(g + weight_decay * w * (mode == "l2"), s, lr, 1e-8)
    if 0 < start >= t:
        return w - a * g
    most, tail = s["largest_counter"] + 1, options.get("tail_id_threshold", 0)
    b = {
        "equal": a,
        "tail_id_lr_increase": a * ((most / (c + 1)) ** bound).clamp(1, 10),
        "tail_id_lr_decrease": a * (((c + 1) / most) ** bound).clamp(0.1, 1),
        "counter_sgd": lr / ((bound * c).sqrt() + 1e-8),
    }[rate_mode].where(c > (int(tail * most) if options.get("threshold_is_ratio") else tail), a)
    if mode == "adagradw":
        b = {-1: a * c.sqrt(), -2: (lr * c).clamp(max=bound) * a / lr}.get(counter_halflife, b)
        z = (1 - lr * weight_decay) ** (elapsed.clamp(max=t - start) - 1)
        return z * ((1 - lr * weight_decay) * w - b * g)
    f = counter_halflife / c if counter_halflife >= 0 else 1
    return (1 - f * weight_decay * {"none": 0, "l2": a, "decouple": lr}[mode]) * w - b * g


def note_largest_counter(w, s, t, counter_halflife, max_counter_update_freq, **_):
    if t % max_counter_update_freq == 0:
        s["largest_counter"] = s["row_counter" if counter_halflife < 0 else "faded_counter"].max()


counter.sweep = note_largest_counter


def cowclip(w, g, s, t, lr, weight_decay, weight_decay_mode, counter_halflife, **options):
    c, _ = count_update(s, t, counter_halflife)
    h = g + weight_decay * w * (weight_decay_mode == "l2")
    bound = c * (options["weight_norm_coefficient"] * norm(w)).clamp(min=options["lower_bound"])
    b = rowwise_rate(h, s, lr, 1e-8) * (bound / norm(h)).clamp(max=1)
    return (1 - weight_decay * {"l2": b, "decouple": lr}[weight_decay_mode]) * w - b * g


def rmsprop(w, g, s, t, lr, ema_beta, ar_alpha, min_shrinkage, eps=1e-8):
    s["momentum1"] = ema_beta * s["momentum1"] + (1 - ema_beta) * (g**2).mean(1)
    r = (1 - (lr * ar_alpha * steps_since(s, t)).clamp(0, 1)).clamp(min=min_shrinkage)
    return r[:, None] * w - lr * g / (s["momentum1"].sqrt()[:, None] + eps)


def adam(w, g, s, t, lr=0.01, eps=1e-8, beta1=0.9, beta2=0.999, weight_decay=0.0, *, form=()):
    if "counted" in form:
        s["row_counter"] = s["row_counter"] + 1
        t = s["row_counter"][:, None]
    s["momentum1"] = beta1 * s["momentum1"] + (1 - beta1) * g
    squares = (g**2).mean(1) if "partial" in form else g**2
    s["momentum2"] = beta2 * s["momentum2"] + (1 - beta2) * squares
    second = s["momentum2"][:, None] if "partial" in form else s["momentum2"]
    u = (
        s["momentum1"] / (1 - beta1**t) / ((second / (1 - beta2**t)).sqrt() + eps)
        + weight_decay * w
    )
    trust = (norm(w) / norm(u)).where(norm(w) * norm(u) > 0, 1) if "lamb" in form else 1
    return w - lr * trust * u


def lion(w, g, s, t, lr=1e-4, beta1=0.9, beta2=0.99, weight_decay=0.0):
    direction = g.lerp(s["momentum1"], beta1).sign()
    s["momentum1"] = g.lerp(s["momentum1"], beta2)
    return w * (1 - lr * weight_decay) - lr * direction


def centered_rmsprop(w, g, s, t, lr, alpha, eps, weight_decay, momentum, centered):
    assert centered
    h = g + weight_decay * w
    s["momentum2"], s["average"] = (h**2).lerp(s["momentum2"], alpha), h.lerp(s["average"], alpha)
    spread = (s["momentum2"] - s["average"] ** 2).sqrt()
    s["momentum1"] = momentum * s["momentum1"] + h / (spread + eps)
    return w - lr * s["momentum1"]


def two_moments(h, s, t, beta1, beta2):
    """The first, and the root of the corrected second."""
    s["momentum1"], s["momentum2"] = (
        h.lerp(s["momentum1"], beta1),
        (h**2).lerp(s["momentum2"], beta2),
    )
    return s["momentum1"], (s["momentum2"] / (1 - beta2**t)).sqrt()


def nadam(w, g, s, t, lr, beta1, weight_decay, momentum_decay, beta2=0.999, eps=1e-8):
    h = g + weight_decay * w
    mean, size = two_moments(h, s, t, beta1, beta2)
    mu = [beta1 * (1 - 0.96 ** (step * momentum_decay) / 2) for step in range(1, t + 2)]
    ahead = mu[-1] * mean / (1 - math.prod(mu)) + (1 - mu[-2]) * h / (1 - math.prod(mu[:-1]))
    return w - lr * ahead / (size + eps)


def radam(w, g, s, t, lr, beta1, beta2, weight_decay, decoupled_weight_decay, eps=1e-8):
    assert decoupled_weight_decay
    mean, size = two_moments(g, s, t, beta1, beta2)
    limit = 2 / (1 - beta2) - 1
    rho, step = limit - 2 * t * beta2**t / (1 - beta2**t), lr * mean / (1 - beta1**t)
    if rho > 5:
        rectifier = math.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
        step = step * rectifier / (size + eps / math.sqrt(1 - beta2**t))
    return w * (1 - lr * weight_decay) - step


RULES = {
    "SGD": sgd,
    "MomentumSGD": momentum_sgd,
    "LARS": lars,
    "Adagrad": adagrad,
    "FTRL": ftrl,
    "RowwiseAdagrad": rowwise_adagrad,
    "GlobalDecayRowwiseAdagrad": global_decay,
    "EMARowwiseAdagrad": ema,
    "EnsembleRowwiseAdagrad": ensemble,
    "CounterRowwiseAdagrad": counter,
    "CowClipRowwiseAdagrad": cowclip,
    "RowwiseRMSprop": rmsprop,
    "Adam": adam,
    "RowwiseBiasAdam": partial(adam, form={"counted"}),
    "PartialRowwiseAdam": partial(adam, form={"partial"}),
    "LAMB": partial(adam, form={"lamb"}),
    "PartialRowwiseLAMB": partial(adam, form={"partial", "lamb"}),
    "Lion": lion,
    "RMSprop": centered_rmsprop,
    "NAdam": nadam,
    "RAdam": radam,
}
