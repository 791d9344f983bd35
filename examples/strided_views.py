"""Three uses of strides. Run with `python -m examples.strided_views`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxstencil


@functools.partial(jax.jit, donate_argnums=0)
def regularised(matrices, ridge):
    """Adds to the diagonals of a batch of 4x4 matrices, in place."""
    return jaxstencil.strided_add(matrices, ridge, shape=(len(matrices), 4), strides=(16, 5))


@jaxstencil.fuse
def matches(signal, template):
    """The correlation of the template with each window. Only the result is ever stored."""
    windows = jaxstencil.sliding_window_view(signal, len(template))
    centred = template - template.mean()
    return windows @ centred / (windows.std(-1) * centred.std() * len(template))


def decoded_frames(height, width, pitch):
    """Stands in for a decoder, which pads each row of RGB pixels and reuses one buffer."""
    buffer = bytearray(b"\xff" * (height * pitch))
    for shade in 10, 20, 30:
        for row in range(height):
            buffer[row * pitch : row * pitch + 3 * width] = bytes([shade]) * (3 * width)
        yield buffer


def main(matrices=1_000_000, samples=4_000_000, height=1080, width=1918):
    batch = regularised(jnp.ones((matrices, 4, 4)), 0.5)
    print("The last matrix:", batch[-1], sep="\n")
    assert (batch[-1] == 1 + 0.5 * np.eye(4)).all()

    signal = np.random.default_rng(0).normal(size=samples)
    template, place = np.sin(np.arange(48) / 3), samples // 3
    signal[place : place + len(template)] += 9 * template
    found = int(matches(signal, template).argmax())
    print(f"The template was hidden at {place}, and found at {found}.")
    assert found == place
    spread = jaxstencil.rolling.std(signal, len(template), center=True)
    print(f"The signal varies most around {jnp.nanargmax(spread)}.")

    pitch = -(-3 * width // 64) * 64
    frames = [
        jaxstencil.from_buffer(buffer, (height, width, 3), (pitch, 3, 1), np.uint8)
        for buffer in decoded_frames(height, width, pitch)
    ]
    brightest = [int(frame.max()) for frame in frames]
    print("The brightest pixel of each frame:", brightest)
    assert brightest == [10, 20, 30]


if __name__ == "__main__":
    main()
