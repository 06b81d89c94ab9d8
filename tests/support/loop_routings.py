"""Every routing, one number at a time in Python floats, sharing no code with the library.

Each function takes one sample as nested lists: ``votes[i][j][h]``, the children's poses and
activations, and the learned values by name. It returns poses, activations and couplings.
"""

import math

from scipy.special import digamma


def dot(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True))


def norm(a):
    return math.sqrt(dot(a, a))


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def softmax(row):
    powers = [math.exp(x - max(row)) for x in row]
    return [power / sum(powers) for power in powers]


def leaky_softmax(row):
    return [math.exp(x) / (1 + sum(math.exp(y) for y in row)) for x in row]


def with_length(s, wanted):
    return [x * wanted / (norm(s) or 1) for x in s]


def standard(s):
    return with_length(s, dot(s, s) / (1 + dot(s, s)))


def standardised(values):
    mean = sum(values) / len(values)
    variance = sum((x - mean) ** 2 for x in values) / len(values)
    return [(x - mean) / math.sqrt(variance + 1e-5) for x in values]


def axes(votes):
    return range(len(votes)), range(len(votes[0])), range(len(votes[0][0]))


def even(votes):
    return [[1 / len(row)] * len(row) for row in votes]


def weighted(c, votes):
    children, parents, dims = axes(votes)
    return [[sum(c[i][j] * votes[i][j][h] for i in children) for h in dims] for j in parents]


def agreement(votes, v):
    return [[dot(vote, pose) for vote, pose in zip(row, v, strict=True)] for row in votes]


def by_agreement(votes, iterations, couple, bias=None):
    children, parents, dims = axes(votes)
    b = [[0.0 for _ in parents] for _ in children]
    for t in range(iterations):
        c = [couple(row, t) for row in b]
        s = weighted(c, votes)
        v = [standard([s[j][h] + (bias[j][h] if bias else 0) for h in dims]) for j in parents]
        for i in children:
            for j in parents:
                b[i][j] += dot(votes[i][j], v[j])
    return v, [norm(pose) for pose in v], c


def dynamic(votes, u, a, p, iterations=3, leaky=False, bias=False, detach=False):
    couple = leaky_softmax if leaky else softmax
    return by_agreement(votes, iterations, lambda row, t: couple(row), p.get("bias"))


def sigmoid_routing(votes, u, a, p, iterations=3):
    return by_agreement(votes, iterations, lambda row, t: [sigmoid(x) for x in row])


def max_min(votes, u, a, p, iterations=3, lower=0.0, upper=1.0):
    def couple(row, t):
        low, high = min(row), max(row)
        if t == 0 or low == high:
            return [1.0 if t == 0 else upper] * len(row)
        return [lower + (upper - lower) * (x - low) / (high - low) for x in row]

    return by_agreement(votes, iterations, couple)


def once(c, votes, squash=standard):
    v = [squash(s) for s in weighted(c, votes)]
    return v, [norm(pose) for pose in v], c


def uniform(votes, u, a, p):
    return once(even(votes), votes)


def learned(votes, u, a, p):
    return once([softmax(row) for row in p["logits"]], votes)


def k_means(votes, u, a, p, iterations=3):
    c = even(votes)
    for _ in range(iterations):
        directions = [with_length(s, 1) for s in weighted(c, votes)]
        c = [softmax(row) for row in agreement(votes, directions)]
    return once(c, votes)


def self_attention(votes, u, a, p):
    children, parents, dims = axes(votes)
    c = []
    for i in children:
        b = [sum(dot(votes[i][j], votes[k][j]) for k in children) for j in parents]
        shares = softmax([x / math.sqrt(len(dims)) for x in b])
        c.append([shares[j] + p["priors"][i][j] for j in parents])
    return once(c, votes, lambda s: with_length(s, 1 - math.exp(-norm(s))))


def inverted_attention(votes, u, a, p, iterations=2):
    def layer_norm(s):
        terms = zip(p["squash.weight"], standardised(s), p["squash.bias"], strict=True)
        return [gamma * x + beta for gamma, x, beta in terms]

    c = even(votes)
    for _ in range(iterations - 1):
        v = once(c, votes, layer_norm)[0]
        c = [softmax([x / math.sqrt(len(v[0])) for x in row]) for row in agreement(votes, v)]
    return once(c, votes, layer_norm)


def self_routing(votes, u, a, p):
    children, parents, dims = axes(votes)
    c = [
        softmax([dot(p["router"][i][j], u[i]) + p["bias"][i][j] for j in parents]) for i in children
    ]
    mass = [sum(c[i][j] * a[i] for i in children) for j in parents]
    v = [
        [sum(c[i][j] * a[i] * votes[i][j][h] for i in children) / mass[j] for h in dims]
        for j in parents
    ]
    return v, [m / sum(a) for m in mass], c


def gaussians(votes, w, floor):
    children, parents, dims = axes(votes)
    mean = weighted(w, votes)
    variance = [
        [sum(w[i][j] * (votes[i][j][h] - mean[j][h]) ** 2 for i in children) + floor for h in dims]
        for j in parents
    ]
    return mean, variance


def responsibilities(votes, z, mean, variance):
    children, parents, dims = axes(votes)

    def log_joint(i, j):
        total = math.log(sigmoid(z[j]))
        for h in dims:
            total -= 0.5 * math.log(2 * math.pi * variance[j][h])
            total -= 0.5 * (votes[i][j][h] - mean[j][h]) ** 2 / variance[j][h]
        return total

    return [softmax([log_joint(i, j) for j in parents]) for i in children]


def em(
    votes, u, a, p, iterations=3, inverse_temperature=0.01, variance_floor=5e-4, data_per_parent=100
):
    children, parents, dims = axes(votes)
    rho = 1 if data_per_parent is None else data_per_parent * len(parents) / len(children)
    c = even(votes)
    for t in range(1, iterations + 1):
        m = [sum(c[i][j] * a[i] for i in children) + 1e-7 for j in parents]
        w = [[c[i][j] * a[i] / m[j] for j in parents] for i in children]
        mean, variance = gaussians(votes, w, variance_floor)
        z = []
        for j in parents:
            cost = rho * m[j] * sum(p["beta_u"][j] + 0.5 * math.log(variance[j][h]) for h in dims)
            z.append(inverse_temperature * (1 - 0.95**t) * (p["beta_a"][j] - cost))
        if t < iterations:
            c = responsibilities(votes, z, mean, variance)
    return mean, [sigmoid(x) for x in z], c


def heinsen(votes, u, a, p, iterations=3):
    children, parents, dims = axes(votes)
    bias, use, ignore = p["vote_bias"], p["beta_use"], p["beta_ignore"]
    votes = [[[votes[i][j][h] + bias[i][j][h] for h in dims] for j in parents] for i in children]
    c = even(votes)
    for t in range(1, iterations + 1):
        used = [[a[i] * c[i][j] for j in parents] for i in children]
        z = [
            sum(use[i][j] * used[i][j] - ignore[i][j] * (a[i] - used[i][j]) for i in children)
            for j in parents
        ]
        total = [sum(used[k][j] for k in children) + 1e-5 for j in parents]
        w = [[used[i][j] / total[j] for j in parents] for i in children]
        mean, variance = gaussians(votes, w, 1e-5)
        if t < iterations:
            c = responsibilities(votes, z, mean, variance)
    return mean, [sigmoid(x) for x in z], c


def variational_bayes(votes, u, a, p, iterations=3):
    """Return the poses and the logits before their batch norm, which needs the whole batch."""
    children, parents, dims = axes(votes)
    d = len(dims)
    c = even(votes)
    for t in range(1, iterations + 1):
        r = [[c[i][j] * a[i] for j in parents] for i in children]
        m = [sum(r[i][j] for i in children) for j in parents]
        mean, logits, scores = [], [], []
        for j in parents:
            x = [sum(r[i][j] * votes[i][j][h] for i in children) / (m[j] or 1) for h in dims]
            kappa, nu = 1 + m[j], d + 1 + m[j]
            mu = [m[j] * x[h] / kappa for h in dims]
            scatter = [sum(r[i][j] * (votes[i][j][h] - x[h]) ** 2 for i in children) for h in dims]
            q = [1 + scatter[h] + m[j] / kappa * x[h] ** 2 for h in dims]
            share = float(digamma(kappa) - digamma(sum(1 + mass for mass in m)))
            log_det = sum(float(digamma((nu - h) / 2)) - math.log(q[h]) for h in dims)
            log_det += d * math.log(2)
            entropy = d / 2 * math.log(2 * math.pi * math.e) - log_det / 2
            far = [sum((votes[i][j][h] - mu[h]) ** 2 / q[h] for h in dims) for i in children]
            scores.append([share + log_det / 2 - (d / kappa + nu * far[i]) / 2 for i in children])
            logits.append(p["beta_a"][j] - p["beta_u"][j] - math.exp(share) * entropy)
            mean.append(mu)
        if t < iterations:
            c = [softmax([scores[j][i] for j in parents]) for i in children]
    return mean, logits, c


LOOPS = {
    "dynamic": dynamic,
    "uniform": uniform,
    "learned": learned,
    "sigmoid": sigmoid_routing,
    "max-min": max_min,
    "k-means": k_means,
    "em": em,
    "variational-bayes": variational_bayes,
    "self-routing": self_routing,
    "self-attention": self_attention,
    "inverted-attention": inverted_attention,
    "heinsen": heinsen,
}
