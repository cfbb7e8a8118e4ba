"""Bringing a picture to the form of a training set, such as MNIST's."""

from purenet.data.digits._form import have_mnist_form, to_digit_form
from purenet.data.digits._resizing import fitted

__all__ = ["fitted", "have_mnist_form", "to_digit_form"]
