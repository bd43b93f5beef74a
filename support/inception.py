"""InceptionV3's features: the only ones on which a Fréchet distance is called FID."""

import hashlib
import json
from pathlib import Path

from support.devices import tf32
from support.errors import InputError
from support.files import downloading

import torch
import torch.nn.functional as F
from torch import Tensor, nn

INCEPTION_URL = "https://huggingface.co/timm/inception_v3.tv_in1k/resolve/main/model.safetensors"
INCEPTION_SHA256 = "9c452c63a67fd03a38a78c401ba12d4be0e926df63c93403de3a29f6df20fefb"


def tensors_in(content: bytes) -> dict[str, Tensor]:
    """A safetensors file is the length of a JSON header, that header, and then the numbers."""
    start, weights = 8 + int.from_bytes(content[:8], "little"), {}
    for name, entry in json.loads(content[8:start]).items():
        begin, end = (start + offset for offset in entry["data_offsets"])
        dtype = {"F32": torch.float32, "I64": torch.int64}[entry["dtype"]]
        weights[name] = torch.frombuffer(bytearray(content[begin:end]), dtype=dtype).view(
            entry["shape"]
        )
    return weights


def load_inception(data_dir: Path) -> nn.Module:
    """InceptionV3 with torchvision's ImageNet weights, as far as its 2,048 pooled features."""
    from torchvision.models.inception import BasicConv2d, inception_v3  # it is slow to import

    path = data_dir / f"inception_v3-{INCEPTION_SHA256[:16]}.safetensors"
    try:
        if not path.exists():
            data_dir.mkdir(parents=True, exist_ok=True)
            with downloading():
                torch.hub.download_url_to_file(INCEPTION_URL, str(path), INCEPTION_SHA256)
        if hashlib.sha256(content := path.read_bytes()).hexdigest() != INCEPTION_SHA256:
            raise ValueError("wrong SHA-256")
    except Exception as error:  # offline, or a damaged file
        raise InputError(
            f"the Inception weights could not be downloaded or read. Save {INCEPTION_URL} as "
            f"{path}, or use --features oracle."
        ) from error
    net = inception_v3(aux_logits=False, init_weights=False).eval()
    net.load_state_dict(tensors_in(content))
    net.fc = nn.Identity()
    for block in list(net.modules()):  # folding the batch norms in is faster, and changes nothing
        if isinstance(block, BasicConv2d):
            block.conv, block.bn = nn.utils.fuse_conv_bn_eval(block.conv, block.bn), nn.Identity()
    return net.to(memory_format=torch.channels_last)


@torch.no_grad()
def inception_features(
    net: nn.Module, images: Tensor, device: torch.device, size: int = 299
) -> Tensor:
    print(f"Inception features of {len(images):,} images", flush=True)
    features = []
    # TF32 would make the features depend on the GPU and on the batch size.
    with tf32(False):
        for batch in images.split(4 if device.type == "cpu" else 128):  # four fit a CPU's cache
            y = F.interpolate(batch.to(device) / 127.5 - 1, size, mode="bilinear")
            y = y.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)
            features.append(net(y).cpu())
    return torch.cat(features)  # (N, 2048)
