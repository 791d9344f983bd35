"""A DQN with priorities and 3-step returns learns CartPole on 64 environments, wholly under `jit`.

Run with `python examples/cartpole_dqn.py [picture.png]`. Needs optax.
"""

import functools
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from matplotlib.figure import Figure

from jaxstencil import PriorityRing, ring_insert, ring_prioritize

ENVIRONMENTS, MEMORY, BATCH = 64, 2000, 256
DISCOUNT, AHEAD, TIME_LIMIT = 0.99, 3, 500
optimizer = optax.adam(1e-3)


def pushed(state, action):
    """The cart and the pole 0.02 s later, and whether they are out of bounds."""
    _, speed, angle, spin = state
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    drive = (20 * action - 10 + 0.05 * spin**2 * sin) / 1.1
    tipping = (9.8 * sin - cos * drive) / (2 / 3 - 0.05 * cos**2 / 1.1)
    state += 0.02 * jnp.stack([speed, drive - 0.05 * tipping * cos / 1.1, spin, tipping])
    return state, (abs(state[0]) > 2.4) | (abs(state[2]) > np.radians(12))


def new_network(key, sizes=(4, 64, 64, 2)):
    return [
        (jax.random.normal(jax.random.fold_in(key, i), (m, n)) / m**0.5, jnp.zeros(n))
        for i, (m, n) in enumerate(itertools.pairwise(sizes))
    ]


def action_values(network, x):
    for weights, bias in network[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    return x @ network[-1][0] + network[-1][1]


def act(network, seen, age, key, curiosity):
    """One step of every environment. Those that end start again."""
    dice = jax.random.uniform(key, (6, ENVIRONMENTS))
    action = jnp.where(dice[0] < curiosity, dice[1] < 0.5, action_values(network, seen).argmax(1))
    following, fell = jax.vmap(pushed)(seen, action)
    done = fell | (age + 1 == TIME_LIMIT)
    item = {"seen": seen, "action": action, "next": following, "fell": fell, "done": done}
    item["reward"] = jnp.ones(ENVIRONMENTS)
    seen = jnp.where(done[:, None], 0.1 * dice[2:].T - 0.05, following)
    return item, seen, jnp.where(done, 0, age + 1)


def learn(network, target, moments, memory, key):
    batch = memory.sample_windows(key, BATCH, after=AHEAD - 1, ends=lambda item: item["done"])
    # A window that is cut short repeats its last valid step, so that is always at its end.
    first, last = (jax.tree.map(lambda x, i=i: x[:, i], batch.items) for i in (0, -1))
    rewards = (batch.valid * batch.items["reward"]) @ DISCOUNT ** jnp.arange(AHEAD)
    rows, chosen = jnp.arange(BATCH), action_values(network, last["next"]).argmax(1)
    future = jnp.where(last["fell"], 0, action_values(target, last["next"])[rows, chosen])
    returns = rewards + DISCOUNT ** batch.valid.sum(1) * future
    weights = (batch.probabilities.min() / batch.probabilities) ** 0.5

    def loss(network):
        errors = action_values(network, first["seen"])[rows, first["action"]] - returns
        return jnp.mean(weights * optax.huber_loss(errors)), errors

    gradient, errors = jax.grad(loss, has_aux=True)(network)
    updates, moments = optimizer.update(gradient, moments)
    network = optax.apply_updates(network, updates)
    memory = ring_prioritize(memory, batch.ids, (abs(errors) + 0.01) ** 0.6)
    return network, optax.incremental_update(network, target, 0.02), moments, memory


@functools.partial(jax.jit, static_argnums=1)
def train(key, steps):
    """For each step and environment, the length of the episode that ended there, or 0."""

    def step(state, t):
        network, target, moments, memory, seen, age = state
        acting, drawing = jax.random.split(jax.random.fold_in(key, t))
        item, seen, next_age = act(network, seen, age, acting, jnp.maximum(0.02, 1 - t / 500))
        learned = learn(network, target, moments, ring_insert(memory, item), drawing)
        return (*learned, seen, next_age), jnp.where(item["done"], age + 1, 0)

    network = new_network(jax.random.fold_in(key, steps))
    seen, age = jnp.zeros((ENVIRONMENTS, 4)), jnp.zeros(ENVIRONMENTS, int)
    memory = PriorityRing.empty(MEMORY, act(network, seen, age, key, 1)[0], streams=True)
    state = network, network, optimizer.init(network), memory, seen, age
    return lax.scan(step, state, jnp.arange(steps))[1]


def mean_lengths(ended, span=500):
    """Of the episodes that ended in each span of steps. Every span has one for each environment."""
    ended = np.reshape(ended, (-1, span * ENVIRONMENTS))
    return ended.sum(1) / np.count_nonzero(ended, axis=1)


def main(path="cartpole_dqn.png", steps=8000, seeds=5):
    """Returns a learning curve for each seed. Random actions last about 22 steps of 500."""
    curves = np.stack([mean_lengths(train(jax.random.key(seed), steps)) for seed in range(seeds)])
    figure = Figure(figsize=(6, 2.7), layout="constrained")
    axes, at = figure.subplots(), np.linspace(0, steps, curves.shape[1] + 1)[1:]
    axes.plot(at, curves.T, color="0.8", linewidth=0.8)
    axes.plot(at, np.median(curves, axis=0), label=f"the median of {seeds} seeds")
    axes.set(xlabel=f"steps of {ENVIRONMENTS} environments", ylabel="length of an episode")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=72)
    return curves


if __name__ == "__main__":
    print(main(*sys.argv[1:2]).round().astype(int))
