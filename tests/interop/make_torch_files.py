"""Writes the files under tests/interop/files/. It needs PyTorch, which the tests do not.

    python tests/interop/make_torch_files.py

Each holds a module's `state_dict`, with an input and PyTorch's output for it under "example".
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(4, 6, 3, 2, 1, bias=False), nn.BatchNorm2d(6)
        self.conv2, self.bn2 = nn.Conv2d(6, 6, 3, 1, 1, groups=2), nn.BatchNorm2d(6)
        self.downsample = nn.Sequential(nn.Conv2d(4, 6, 1, 2, bias=False), nn.BatchNorm2d(6))

    def forward(self, x):
        return self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.bn = nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4)
        self.block, self.flat_bn, self.fc = Block(), nn.BatchNorm1d(36), nn.Linear(36, 5)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.bn(self.stem(x)).relu(), 3, 2, 1)
        return self.fc(self.flat_bn(self.block(x).relu().flatten(1)))


class Decoder(nn.Module):
    """From an image and a vector: a flatten into a concatenation, and a vector into maps."""

    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(2 + 12, 24), nn.GroupNorm(2, 4)
        self.up = nn.ConvTranspose2d(4, 6, 3, 2, padding=1, output_padding=1, groups=2)
        self.out = nn.ConvTranspose2d(6, 2, 4, 2, padding=1)

    def forward(self, image, vector):
        x = self.fc(torch.cat([vector, image.flatten(1)], 1)).tanh().view(-1, 4, 2, 3)
        return self.out(self.up(self.norm(x)))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.rms = nn.Embedding(7, 3), nn.LayerNorm(4), nn.RMSNorm(4, 1e-6)
        self.lstm = nn.LSTM(3, 2, num_layers=2, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(4, 4, batch_first=True)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.cross = nn.MultiheadAttention(4, 2, kdim=3, vdim=3, batch_first=True)
        self.fc = nn.Linear(20, 2)

    def forward(self, tokens):
        embedded = self.embed(tokens)
        x = self.norm(self.gru(self.lstm(embedded)[0])[0])
        x = x + self.attention(x, x, x)[0]
        x = x + self.cross(x, embedded, embedded)[0]
        return self.fc(self.rms(x).flatten(1))


def write(name, module, *inputs):
    with torch.no_grad():
        for tensor in module.parameters():  # Away from ones and zeros, which would hide mistakes.
            tensor += 0.3 * torch.randn_like(tensor)
        for _ in range(20):  # Training mode moves the running statistics.
            module(*(torch.randn_like(x) if x.is_floating_point() else x for x in inputs))
        example = {f"example.x{place}": x for place, x in enumerate(inputs)}
        example["example.y"] = module.eval()(*inputs).contiguous()
    path = Path(__file__).parent / "files" / f"{name}.safetensors"
    path.parent.mkdir(exist_ok=True)
    save_file(module.state_dict() | example, path, {"torch": str(torch.__version__)})


if __name__ == "__main__":
    torch.manual_seed(0)
    write("resnet", ResNet(), torch.randn(2, 3, 16, 24))
    write("decoder", Decoder(), torch.randn(2, 2, 2, 3), torch.randn(2, 2))
    write("reader", Reader(), torch.randint(7, (2, 5)))
