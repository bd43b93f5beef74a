"""InceptionV3's features: the only ones on which a Fréchet distance is called FID."""

import hashlib
from pathlib import Path

from support.devices import tf32
from support.errors import InputError

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torchvision.models.inception import BasicConv2d

INCEPTION_URL = "https://huggingface.co/timm/inception_v3.tv_in1k/resolve/main/pytorch_model.bin"
INCEPTION_SHA256 = "57b4617f0db3d63c76f6cb62a7e0f3719470b28e5f50a0256f51b3717796ea38"


def load_inception(data_dir: Path) -> nn.Module:
    """InceptionV3 with torchvision's ImageNet weights, as far as its 2,048 pooled features."""
    path = data_dir / f"inception_v3-{INCEPTION_SHA256[:16]}.pth"  # torch checks this on download
    try:
        weights = torch.hub.load_state_dict_from_url(
            INCEPTION_URL, str(data_dir), file_name=path.name, check_hash=True, weights_only=True
        )
        if hashlib.sha256(path.read_bytes()).hexdigest() != INCEPTION_SHA256:
            raise ValueError("wrong SHA-256")
    except Exception as error:  # offline, or a damaged file
        raise InputError(
            f"the Inception weights could not be downloaded or read. Save {INCEPTION_URL} as "
            f"{path}, or use --features oracle."
        ) from error
    net = torchvision.models.inception_v3(aux_logits=False, init_weights=False).eval()
    net.load_state_dict(weights)
    net.fc = nn.Identity()
    for block in list(net.modules()):  # folding the batch norms in is faster, and changes nothing
        if isinstance(block, BasicConv2d):
            block.conv, block.bn = nn.utils.fuse_conv_bn_eval(block.conv, block.bn), nn.Identity()
    return net.to(memory_format=torch.channels_last)


@torch.no_grad()
def inception_features(net: nn.Module, images: Tensor, device: torch.device) -> Tensor:
    print(f"Inception features of {len(images):,} images", flush=True)
    features = []
    # TF32 would make the features depend on the GPU and on the batch size.
    with tf32(False):
        for batch in images.split(4 if device.type == "cpu" else 128):  # four fit a CPU's cache
            y = F.interpolate(batch.to(device) / 127.5 - 1, 299, mode="bilinear")
            y = y.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)
            features.append(net(y).cpu())
    return torch.cat(features)  # (N, 2048)
