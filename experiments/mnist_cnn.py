"""Train a convolutional network on MNIST, and write its scores and learning curves to a folder."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

import jax
import optax

import purenet as pn
from experiments import _command, _curves, _digits, _record, _text
from experiments.recipes import RECIPES


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    recipe: Literal["pooled", "wide"] = "pooled"
    """pooled: two blocks of convolution, pool and dropout; batch 128, 5 epochs.
    wide: two convolutions, a pool and two dense layers; batch 32, 2 epochs."""
    seed: _command.Number = 0
    """Decides the weights, the order of examples and dropout."""
    epochs: _command.OptionalNumber = None
    """Passes over the training set, in place of the recipe's."""
    batch_size: _command.OptionalNumber = None
    """Examples a step, in place of the recipe's."""
    data: _command.Source = None
    """mnist, sample (10,000 bundled digits) or a folder of IDX files.
    Without it: MNIST, or the sample where MNIST cannot be had."""
    train_examples: _command.OptionalNumber = None
    """Train on only the first N examples."""
    test_examples: _command.OptionalNumber = None
    """Test on only the first N examples."""
    kernels: _command.Kernels = None
    """auto: the device's default.
    xla: the plain reference, slow on a CPU.
    pallas: the GPU kernels, very slow in a CPU's interpreter.
    Without it: $PURENET_KERNELS, or auto."""
    out: _command.Folder = None
    """Where result.json and curves.png go; it must not hold an earlier run.
    Without it: a new folder under runs/."""

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**32:
            raise _command.UsageError(f"--seed must be from 0 to {2**32 - 1}, got {self.seed}")
        for name in ("epochs", "batch_size", "train_examples", "test_examples"):
            if (value := getattr(self, name)) is not None and value < 1:
                flag = "--" + name.replace("_", "-")
                raise _command.UsageError(f"{flag} must be at least 1, got {value}")


def run(options: Options) -> Path:
    """Trains, prints what happens, and returns the folder of the results."""
    recipe = RECIPES[options.recipe]
    model, seed = recipe.model, options.seed
    batch_size, epochs = options.batch_size or recipe.batch_size, options.epochs or recipe.epochs
    default_folder = Path("runs", f"mnist_cnn-{options.recipe}-seed{seed}")

    with (
        _command.kernels(options.kernels) as kernels,
        _record.run_folder(options.out, default_folder) as folder,
    ):
        data, fallback = _digits.load(options.data, options.train_examples, options.test_examples)
        settings = {
            "recipe": options.recipe,
            "seed": seed,
            "epochs": epochs,
            "batch_size": batch_size,
            "learning_rate": recipe.learning_rate,
            "kernels": kernels,
            "device": jax.devices()[0].device_kind,
        }
        print(_text.heading(settings, data), _text.summary(model, data.train[0]), sep="\n\n")
        print("\nThe validation scores are the test set's; nothing is chosen by them.")

        result = pn.fit(
            model,
            pn.losses.cross_entropy,
            optax.adam(recipe.learning_rate),
            data.train,
            batch_size=batch_size,
            epochs=epochs,
            seed=seed,
            validation=data.test,
            metrics={"accuracy": pn.losses.accuracy},
            progress=True,
        )
        images, labels = (part[:5] for part in data.test)
        logits = pn.predict(model, result.params, images, state=result.state)

        record: dict[str, Any] = {
            "experiment": "mnist_cnn",
            **settings,
            "data": data.source,
            "data_fallback": fallback,
            "train_examples": len(data.train[1]),
            "test_examples": len(data.test[1]),
            **_record.outcome(result),
            "predictions": _record.predictions(logits, labels, data.classes),
        }
        saved = _record.save(folder, record, _curves.draw(result, _text.title(record)))
    print("\n" + _text.outcome(record, saved))
    return saved


if __name__ == "__main__":
    _command.main(run, Options, name="experiments.mnist_cnn", description=__doc__)
