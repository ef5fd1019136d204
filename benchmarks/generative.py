"""Models that make audio and images, with random weights."""

import torch.nn.functional as F
from torch import Tensor, nn

_SLOPE = 0.1


class _Residuals(nn.Module):
    def __init__(self, width: int, taps: int) -> None:
        super().__init__()

        def conv(dilation: int) -> nn.Conv1d:
            return nn.Conv1d(width, width, taps, dilation=dilation, padding=dilation * (taps // 2))

        self.dilated = nn.ModuleList(map(conv, (1, 3, 5)))
        self.dense = nn.ModuleList(map(conv, (1, 1, 1)))

    def forward(self, x: Tensor) -> Tensor:
        for dilated, dense in zip(self.dilated, self.dense, strict=True):
            x = x + dense(F.leaky_relu(dilated(F.leaky_relu(x, _SLOPE)), _SLOPE))
        return x


class Vocoder(nn.Module):
    """HiFi-GAN's generator: 256 samples for each frame of 80 mel bins."""

    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.first = nn.Conv1d(80, width, 7, padding=3)
        self.up, self.blocks = nn.ModuleList(), nn.ModuleList()
        for rate in (8, 8, 2, 2):
            self.up.append(nn.ConvTranspose1d(width, width // 2, 2 * rate, rate, rate // 2))
            width //= 2
            self.blocks.extend(_Residuals(width, taps) for taps in (3, 7, 11))
        self.last = nn.Conv1d(width, 1, 7, padding=3)

    def forward(self, mel: Tensor) -> Tensor:
        x = self.first(mel)
        for index, up in enumerate(self.up):
            x = up(F.leaky_relu(x, _SLOPE))
            x = sum(self.blocks[3 * index + i](x) for i in range(3)) / 3  # type: ignore[assignment]
        return self.last(F.leaky_relu(x)).tanh()


class Denoiser(nn.Module):
    """A U-Net of diffusers, with cross-attention on a prompt."""

    def __init__(self) -> None:
        from diffusers import UNet2DConditionModel

        super().__init__()
        self.model = UNet2DConditionModel(
            block_out_channels=(128, 256, 256),
            down_block_types=("CrossAttnDownBlock2D",) * 2 + ("DownBlock2D",),
            up_block_types=("UpBlock2D",) + ("CrossAttnUpBlock2D",) * 2,
            layers_per_block=1,
            cross_attention_dim=256,
            attention_head_dim=4,
        )

    def forward(self, latents: Tensor, time: Tensor, prompt: Tensor) -> Tensor:
        return self.model(latents, time, prompt).sample


def vae_decoder() -> nn.Module:
    from diffusers import AutoencoderKL

    return AutoencoderKL(
        block_out_channels=(64, 128, 256),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
    ).decoder
