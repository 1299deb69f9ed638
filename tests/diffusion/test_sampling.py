import numpy as np
import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler

from oodbench.compute.hardware import Hardware
from oodbench.compute.snapshots import Snapshots
from oodbench.diffusion.ddpm import new_ddpm
from oodbench.diffusion.denoiser import Denoiser
from oodbench.diffusion.exact import ExactDenoiser
from oodbench.diffusion.fitting import Fitter
from oodbench.diffusion.loading import load_denoisers
from oodbench.diffusion.sampling import Translator, image_noise, invert
from oodbench.diffusion.settings import DDPMSettings, Sampler

CPU = Hardware(torch.device("cpu"), bf16=False)
ALPHAS = DDPMScheduler().alphas_cumprod.double()
REFERENCE = Sampler(solver="ddim", steps=250)


def small_ddpm(hardware=CPU, **settings):
    torch.manual_seed(0)
    parsed = DDPMSettings.parse({"kind": "ddpm", "widths": [8, 16], **settings})
    return new_ddpm(parsed, 3, 8, hardware), parsed


def test_the_exact_denoiser_is_the_posterior_mean():
    torch.manual_seed(0)
    pixels = torch.randint(256, (50, 3, 4, 4), dtype=torch.uint8)
    timesteps, noisy = torch.tensor([30, 300, 600, 999]), torch.randn(4, 3, 4, 4)
    points = pixels.double().flatten(1) / 127.5 - 1
    for x, alpha, actual in zip(
        noisy, ALPHAS[timesteps], ExactDenoiser(pixels, CPU).predict(noisy, timesteps), strict=True
    ):
        weights = (-(x.flatten() - alpha.sqrt() * points).square().sum(dim=1) / (2 * (1 - alpha))).softmax(dim=0)
        np.testing.assert_allclose(actual.flatten(), weights @ points, atol=1e-4)


class NarrowNormal(Denoiser):
    """The optimal denoiser of N(0, 0.25), whose ODE has a closed form."""

    def __init__(self):
        super().__init__({"prediction_type": "sample"}, 1, CPU)
        self.calls = 0

    def predict(self, noisy, timesteps):
        self.calls += 1
        alpha = ALPHAS[timesteps].float()[:, None]
        return noisy * 0.25 * alpha.sqrt() / (0.25 * alpha + 1 - alpha)


@pytest.mark.parametrize(
    ("sampler", "calls", "tolerance"), [(REFERENCE, 100, 0.02), (Sampler(steps=40), 40, 0.01), (Sampler(), 4, 0.2)]
)
def test_the_solvers_follow_the_probability_flow(sampler, calls, tolerance):
    denoiser, clean, noise = NarrowNormal(), torch.tensor([[2.0], [-1.0]]), torch.tensor([[0.5], [-0.3]])
    alpha = ALPHAS[399].item()
    expected = (alpha**0.5 * clean + (1 - alpha) ** 0.5 * noise) * 0.5 / (0.25 * alpha + 1 - alpha) ** 0.5
    torch.testing.assert_close(invert(denoiser, clean, noise, 0.4, sampler), expected, rtol=tolerance, atol=0)
    assert denoiser.calls == sampler.calls(0.4) == calls


@pytest.mark.parametrize("sampler", [Sampler(), REFERENCE], ids=["default", "reference"])
def test_figure_2_samples_move_into_the_source_distribution_and_mostly_keep_their_labels(sampler):
    torch.manual_seed(0)
    signs = torch.tensor([-1.0, 1.0]).repeat(250)[:, None]
    source, shifted = signs + 0.1 * torch.randn(500, 1), 2.5 * signs + 0.1 * torch.randn(500, 1)
    denoiser, noise = ExactDenoiser(source, CPU), torch.randn(500, 1)
    assert (shifted.abs() - 1).abs().min() > 1
    moved = invert(denoiser, shifted, noise, 0.36, sampler)
    assert ((moved.abs() - 1).abs() < 0.4).float().mean() > 0.97
    assert 0.85 < (moved.sign() == signs).float().mean() < 1
    # Figure 9a: from pure noise the labels are lost.
    assert (invert(denoiser, shifted, noise, 1.0, sampler).sign() == signs).float().mean() == pytest.approx(
        0.5, abs=0.07
    )


@pytest.mark.parametrize("kind", ["exact", "ddpm"])
def test_batch_size_and_order_do_not_change_a_transfer(kind):
    torch.manual_seed(0)
    denoiser = (
        ExactDenoiser(torch.randint(256, (40, 3, 8, 8), dtype=torch.uint8), CPU) if kind == "exact" else small_ddpm()[0]
    )
    images = torch.rand(11, 3, 12, 12)
    whole = Translator(denoiser, batch_size=11).transfer(images, 0.5).int()
    assert whole.float().std() > 20
    for batch_size in (1, 4):
        difference = Translator(denoiser, batch_size=batch_size).transfer(images.flip(0), 0.5).flip(0) - whole
        # Float rounding may tip a pixel over to the next of its 256 values.
        assert difference.abs().max() <= 1
        assert difference.count_nonzero() <= 2


def test_noise_is_standard_and_differs_by_image_level_and_seed():
    pixels, shape = torch.arange(2, dtype=torch.uint8)[:, None], torch.Size([5000])
    noise = torch.cat([image_noise(pixels, shape, time, seed) for time, seed in [(0.2, 0), (0.4, 0), (0.2, 1)]])
    np.testing.assert_allclose(noise.cov(), np.eye(6), atol=0.06)


@pytest.mark.parametrize(("prediction", "snr_gamma"), [("epsilon", None), ("v_prediction", 5.0), ("sample", None)])
def test_a_fitted_ddpm_removes_the_noise_and_reloads_in_diffusers(prediction, snr_gamma, tmp_path):
    denoiser, settings = small_ddpm(
        prediction=prediction,
        snr_gamma=snr_gamma,
        steps=500 if prediction == "epsilon" else 120,
        lr=1e-2,
        warmup_steps=5,
        batch_size=8,
        max_time=0.4,
    )
    target = torch.tensor([0.8, -0.6, 0.0])[:, None, None].expand(3, 8, 8)
    Fitter(denoiser, settings, lambda numbers: target.repeat(len(numbers), 1, 1, 1), 1).run(0, Snapshots(tmp_path, 1e9))
    denoiser.save(tmp_path / "model")
    assert DDPMPipeline.from_pretrained(tmp_path / "model").scheduler.config.prediction_type == prediction
    (loaded,) = load_denoisers(settings, {"source": str(tmp_path / "model")}, CPU).values()
    colour = torch.tensor([0.9, 0.2, 0.5])[:, None, None].expand(4, 3, 20, 20)
    # The noise at this level has a spread of 0.8, on the images' range of 1.
    assert (Translator(loaded)(colour, 0.35) - colour).abs().mean() < 0.1


def test_accumulation_and_checkpointing_do_not_change_a_fit(tmp_path):
    losses = []
    for options in ({}, {"accumulation": 4, "gradient_checkpointing": True}):
        denoiser, settings = small_ddpm(steps=5, lr=1e-2, warmup_steps=0, batch_size=8, **options)
        data = torch.randn(20, 3, 8, 8)
        fitter = Fitter(denoiser, settings, data.__getitem__, 20)
        fitter.run(0, Snapshots(tmp_path, 1e9))
        losses.append(fitter.losses)
    np.testing.assert_allclose(*losses, rtol=1e-3)


def test_the_paper_preset_is_ho_et_al_s_network_on_4000_steps():
    with torch.device("meta"):
        denoiser = new_ddpm(
            DDPMSettings.parse({"kind": "ddpm", "preset": "paper"}), 3, 32, Hardware(torch.device("meta"), False)
        )
    assert sum(parameter.numel() for parameter in denoiser.unet.parameters()) == pytest.approx(35.7e6, rel=0.005)
    alphas = DDPMScheduler(**denoiser.schedule).alphas_cumprod
    assert len(alphas) == 4000
    assert alphas[1599].item() == pytest.approx(ALPHAS[399].item(), rel=0.01)
