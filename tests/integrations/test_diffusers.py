import pytest
import torch

import mylib

diffusers = pytest.importorskip("diffusers")
pytestmark = pytest.mark.usefixtures("no_codegen")

SIZES = {"block_out_channels": (16,), "norm_num_groups": 4, "layers_per_block": 1}


def test_a_pipeline_with_its_decoder(all_compiled):
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = diffusers.UNet2DModel(8, **SIZES, **blocks, mid_block_type=None).eval()
    vqvae = diffusers.VQModel(**SIZES, num_vq_embeddings=16).eval()
    pipeline = diffusers.LDMSuperResolutionPipeline(vqvae, unet, diffusers.DDIMScheduler())

    def images():
        torch.manual_seed(0)
        return [
            pipeline.vqvae.decode(
                pipeline.unet(torch.randn(n, 3, 8, 8), torch.tensor(t)).sample
            ).sample
            for n, t in ((2, 900), (3, 40), (5, 7))
        ]

    with torch.no_grad():
        expected = images()
        mylib.compile(pipeline)
        with all_compiled(pipeline, 2, ("conv",)):
            torch.testing.assert_close(images(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_an_autoencoder(all_compiled):
    vae, x = diffusers.AutoencoderKL(**SIZES).eval(), torch.randn(2, 3, 8, 8)

    def again():
        return vae.decode(vae.encode(x).latent_dist.mean).sample

    with torch.no_grad():
        expected = again()
        mylib.compile(vae)
        with all_compiled(vae, 2, ("conv",)):
            torch.testing.assert_close(again(), expected, atol=1e-4, rtol=1e-4)
