"""Trains a small DQN on CartPole from a Python loop, with a `RingBuffer` as its replay memory.

Needs gymnasium and optax.
"""

import itertools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxstencil import RingBuffer

DISCOUNT, BATCH = 0.99, 128
optimizer = optax.adam(1e-3)


def new_network(numbers, sizes=(4, 64, 64, 2)):
    return [
        (numbers.standard_normal((m, n), np.float32) / m**0.5, np.zeros(n, np.float32))
        for m, n in itertools.pairwise(sizes)
    ]


def action_values(network, x):
    for weights, bias in network[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    return x @ network[-1][0] + network[-1][1]


@jax.jit
def best_action(network, seen):
    return action_values(network, seen).argmax()


@jax.jit
def learn(network, target, moments, batch):
    rows = jnp.arange(BATCH)
    chosen = action_values(network, batch["next"]).argmax(axis=1)
    future = jnp.where(batch["fell"], 0, action_values(target, batch["next"])[rows, chosen])

    def loss(network):
        value = action_values(network, batch["seen"])[rows, batch["action"]]
        return optax.huber_loss(value, batch["reward"] + DISCOUNT * future).mean()

    updates, moments = optimizer.update(jax.grad(loss)(network), moments)
    network = optax.apply_updates(network, updates)
    return network, optax.incremental_update(network, target, 0.01), moments


def main(steps=20_000):
    """Returns the length of each episode. Random actions last about 22 steps of 500."""
    numbers, key = np.random.default_rng(0), jax.random.key(0)
    network = target = new_network(numbers)
    moments = jax.jit(optimizer.init)(network)
    memory = RingBuffer(50_000)

    environment = gymnasium.make("CartPole-v1")
    seen, lengths = environment.reset(seed=0)[0], [0]
    for step in range(steps):
        explores = numbers.random() < max(0.05, 1 - 4 * step / steps)
        action = int(numbers.integers(2) if explores else best_action(network, seen))
        following, reward, fell, timed_out, _ = environment.step(action)
        memory.append(
            {"seen": seen, "action": action, "reward": reward, "next": following, "fell": fell}
        )
        seen, lengths[-1] = following, lengths[-1] + 1
        if fell or timed_out:
            seen = environment.reset()[0]
            lengths.append(0)
        if len(memory) >= BATCH:
            batch = memory.sample(jax.random.fold_in(key, step), BATCH).items
            network, target, moments = learn(network, target, moments, batch)
        if (step + 1) % 2000 == 0:
            print(f"step {step + 1}: the last episodes lasted {np.mean(lengths[-6:-1]):.0f} steps")
    return lengths[:-1]


if __name__ == "__main__":
    main()
