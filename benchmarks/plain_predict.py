"""The peer of `weather predict`: `python plain_predict.py WEIGHTS ARCH CLASSES FOLDER BATCH WORKERS CHANNELS_LAST`."""

import sys
from pathlib import Path

import torch
import torchvision
from torch.utils.data import DataLoader
from torchvision import transforms


def probabilities(
    weights: Path, arch: str, classes: int, folder: Path, batch: int, workers: int, channels_last: int
) -> torch.Tensor:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = torchvision.models.get_model(arch, num_classes=classes)
    model.load_state_dict(torch.load(weights))
    model.eval().to(device, memory_format=layout)
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    steps = transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor(), normalise])
    loader = DataLoader(torchvision.datasets.ImageFolder(folder, steps), batch, num_workers=workers)
    with torch.inference_mode():
        return torch.cat([model(x.to(device)).softmax(dim=1) for x, _ in loader])


if __name__ == "__main__":
    weights, arch, classes, folder, *settings = sys.argv[1:]
    print(*probabilities(Path(weights), arch, int(classes), Path(folder), *map(int, settings)).amax(dim=1).tolist())
