"""Train a small GAN that draws the digit that it is asked for, and keep the run."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import purenet as pn
from experiments._images import Images, ImageSettings
from purenet.program import FREE, UsageError, facts, say

NOISE, SAMPLES, SHOWN_CLASSES = 32, 2000, 20
leaky = functools.partial(jax.nn.leaky_relu, negative_slope=0.2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(ImageSettings):
    steps: int = 3000
    """Each trains the critic and the generator once."""
    batch_size: int = 64
    """Real pictures a step."""
    learning_rate: float = 1e-3
    """Of Adam, for both networks."""
    validate_every: int = 250
    """Steps from one record of the history to the next."""
    devices: int = dataclasses.field(default=1, metadata=FREE)
    """How many devices share each batch."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("steps", "batch_size", "validate_every", "devices")
        if self.devices > jax.device_count() or self.batch_size % self.devices:
            raise UsageError(
                f"--devices must divide --batch-size, and be at most {jax.device_count()}"
            )


class Generator(pn.Layer):
    shape: tuple[int, int, int]
    classes: int

    def forward(self, scope: pn.Scope, x: Any) -> jax.Array:
        (noise, labels), (height, width, channels) = x, self.shape
        small = -(-height // 4), -(-width // 4), 32
        layers = pn.Sequential(
            [
                *(pn.Dense(128), leaky, pn.Dense(int(np.prod(small))), leaky, pn.Reshape(small)),
                *(pn.ConvTranspose(16, (4, 4), strides=2), leaky),
                *(pn.ConvTranspose(channels, (4, 4), strides=2), jax.nn.sigmoid),
            ]
        )
        asked = 3 * jax.nn.one_hot(labels, self.classes)
        return layers.forward(scope, jnp.hstack([noise, asked]))[:, :height, :width]


def convolutional(outputs: int) -> pn.Layer:
    convolutions = pn.Conv(16, (4, 4), strides=2), leaky, pn.Conv(32, (4, 4), strides=2), leaky
    return pn.Sequential([*convolutions, pn.Flatten(), pn.Dense(128), leaky, pn.Dense(outputs)])


def train(settings: Settings, **run: Any) -> pn.Outcome:
    data = Images.load(settings, run["notes"])
    real, classes = data.parts["train"], len(data.profile.classes)
    say(facts({"data": data.details["data"], "examples": f"{len(real[1]):,} to train"}))
    # The critic has a score for each class. Their mean is what all real images share.
    generator, critic = Generator(data.profile.shape, classes), convolutional(classes)
    adam = optax.adam(settings.learning_rate, b1=0.5, b2=0.99)

    def realness(params: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
        scores = critic(params, images)
        return scores.mean(1) + (scores * jax.nn.one_hot(labels, classes)).sum(1)

    def step(carry: Any, batch: Any, key: jax.Array) -> tuple[Any, dict[str, jax.Array]]:
        images, labels = batch
        noise = jax.random.normal(key, (len(labels), NOISE))
        fake, back = jax.vjp(
            lambda params: generator(params, (noise, labels)), carry["generator"][0]
        )

        def critic_loss(params: Any) -> jax.Array:
            losses = jax.nn.softplus(-realness(params, images, labels))
            return (losses + jax.nn.softplus(realness(params, fake, labels))).mean()

        def descend(name: str, gradient: Any) -> tuple[Any, Any]:
            updates, opt_state = adam.update(gradient, carry[name][1])
            return optax.apply_updates(carry[name][0], updates), opt_state

        c, gradient = jax.value_and_grad(critic_loss)(carry["critic"][0])
        new = {"critic": descend("critic", gradient)}
        g, by_fake = jax.value_and_grad(
            lambda fake: jax.nn.softplus(-realness(new["critic"][0], fake, labels)).mean()
        )(fake)
        new["generator"] = descend("generator", back(by_fake)[0])
        new["average"] = optax.incremental_update(new["generator"][0], carry["average"], 0.01)
        return new, {"generator": g, "critic": c}

    keys = jax.random.split(jax.random.key(run["seed"]), 3)
    asked = jax.random.normal(keys[0], (SAMPLES, NOISE)), np.arange(SAMPLES) // 10 % classes
    start = {
        "generator": generator.init(keys[1], asked)[0],
        "critic": critic.init(keys[2], real[0][:1])[0],
    }
    carry = {name: (params, adam.init(params)) for name, params in start.items()}
    mesh = jax.sharding.Mesh(np.array(jax.devices()[: settings.devices]), "batch")
    result = pn.train_loop(
        step,
        carry | {"average": start["generator"]},
        real,
        batch_size=settings.batch_size,
        drop_remainder=len(real[1]) >= settings.batch_size,
        steps=settings.steps,
        validate_every=settings.validate_every,
        mesh=mesh if settings.devices > 1 else None,
        progress=True,
        **run,
    )

    samples = pn.predict(generator, result.carry["average"], asked)
    judge, metrics = convolutional(classes), {"accuracy": pn.losses.accuracy}
    taught = pn.fit(
        judge, pn.losses.cross_entropy, optax.adam(3e-3), real, batch_size=100, steps=1000
    )
    say(
        "\nThe test accuracy is the share of samples in which a classifier of real pictures sees "
        "the class that was asked for."
    )
    return pn.Outcome(
        result,
        test_scores=pn.evaluate(judge, taught.params, (samples, asked[1]), metrics=metrics),
        details=data.details | {"test_examples": None},
        pictures={"Samples, a row for each class": samples[: 10 * min(classes, SHOWN_CLASSES)]},
    )


if __name__ == "__main__":
    pn.experiment(train)
