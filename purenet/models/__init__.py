"""Published architectures and their weights, low-rank adapters, and generation."""

from purenet.models._bert import Bert
from purenet.models._cache import init_cache, seek
from purenet.models._generate import generate
from purenet.models._language import GPT2, Llama
from purenet.models._lora import lora, merge_lora
from purenet.models._published import load, save, save_adapter
from purenet.models._resnet import ResNet
from purenet.models._vit import ViT

__all__ = [
    "GPT2",
    "Bert",
    "Llama",
    "ResNet",
    "ViT",
    "generate",
    "init_cache",
    "load",
    "lora",
    "merge_lora",
    "save",
    "save_adapter",
    "seek",
]
