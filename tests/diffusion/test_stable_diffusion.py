"""The Stable Diffusion path through diffusers' real classes, on a tiny pipeline with random weights."""

import json

import numpy as np
import pytest
import torch
from diffusers import (
    AutoencoderKL,
    DDIMScheduler,
    DPMSolverMultistepScheduler,
    PNDMScheduler,
    StableDiffusionImg2ImgPipeline,
    UNet2DConditionModel,
)
from safetensors.torch import load_file

from oodbench.compute import interruption
from oodbench.compute.hardware import Hardware
from oodbench.compute.snapshots import Snapshots
from oodbench.core import layout, progress
from oodbench.core.errors import UserError
from oodbench.datasets.trial import TrialData
from oodbench.diffusion import precision, sampling, stable_diffusion
from oodbench.diffusion.fitting import FitSpec, Fitter, fit
from oodbench.diffusion.loading import load_denoisers
from oodbench.diffusion.settings import Sampler, StableDiffusionSettings
from oodbench.diffusion.weights import denoiser_checksum
from oodbench.dsi.settings import Variant
from oodbench.jobs.planner import plan_sweep
from oodbench.reports import Report
from tests.helpers import dataset, run_here, stamps, tiny_sweep
from tests.hub_cache import cached_repository

transformers = pytest.importorskip("transformers", reason="needs the stable-diffusion extra")
CPU = Hardware(torch.device("cpu"), bf16=False)
FP16 = precision.Float16(torch.device("cpu"), bf16=False)
UNET_FILE = "unet/diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module", params=["epsilon", "v_prediction"])
def base(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    torch.manual_seed(0)
    (folder / "vocab.json").write_text(json.dumps({"<|startoftext|>": 0, "<|endoftext|>": 1}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    widths = {"block_out_channels": (16, 16), "layers_per_block": 1, "norm_num_groups": 4}
    vae = AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        scaling_factor=3.0,
        **widths,
    )
    # With a point-like posterior, the pipeline's sample of it equals our mean.
    vae.quant_conv.bias.data[4:] = -30
    text = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    StableDiffusionImg2ImgPipeline(
        vae=vae,
        text_encoder=transformers.CLIPTextModel(
            transformers.CLIPTextConfig(vocab_size=2, bos_token_id=0, eos_token_id=1, **text)
        ),
        tokenizer=transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=7),
        unet=UNet2DConditionModel(
            sample_size=8,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            cross_attention_dim=8,
            attention_head_dim=2,
            **widths,
        ),
        scheduler=PNDMScheduler(
            beta_start=0.00085,
            beta_end=0.012,
            beta_schedule="scaled_linear",
            skip_prk_steps=True,
            steps_offset=1,
            prediction_type=request.param,
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder / "base")
    return folder / "base"


def settings_for(base, **values):
    return {
        "kind": "stable_diffusion",
        "pretrained": str(base),
        "image_size": 16,
        "batch_size": 8,
        "warmup_steps": 0,
        **values,
    }


def fitted(images, folder, denoiser, env=0):
    data = TrialData(toy := dataset(images, image_size=24), toy.load(0), 0, 0.2)
    fit(
        FitSpec.parse({"denoiser": denoiser, "envs": [env], "seed": env, "precision": "fp32"}),
        data,
        folder,
        Snapshots(folder, 1e9),
    )
    return folder / layout.MODEL


def assert_agrees_with(pipeline, denoiser, monkeypatch):
    images = torch.rand(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(1)
    _, noise = (torch.randn(2, 4, 8, 8, generator=generator) for _ in range(2))
    monkeypatch.setattr(sampling, "image_noise", lambda *_: noise)
    config = pipeline.scheduler.config
    ways = [
        (
            Sampler(solver="ddim", steps=10),
            DDIMScheduler.from_config(config, timestep_spacing="trailing", clip_sample=False, set_alpha_to_one=True),
            {"strength": 0.4, "num_inference_steps": 10},
        ),
        (
            Sampler(),
            DPMSolverMultistepScheduler.from_config(config),
            {"strength": 1.0, "timesteps": [399, 299, 199, 99]},
        ),
    ]
    for sampler, pipeline.scheduler, steps in ways:
        theirs = pipeline(
            [""] * 2, image=images, guidance_scale=1, generator=generator.manual_seed(1), output_type="pt", **steps
        ).images
        assert theirs.std() > 0.05
        torch.testing.assert_close(sampling.Translator(denoiser, sampler)(images, 0.4), theirs, atol=0.6 / 255, rtol=0)


def test_full_fine_tuning(base, images, tmp_path, monkeypatch):
    before = stamps(base, "**/*")
    values = settings_for(base, steps=30, lr=5e-3)
    model = fitted(images, tmp_path, values)
    losses = [loss for _, loss in json.loads((tmp_path / layout.LOSSES).read_text())]
    assert np.mean(losses[-5:]) < 0.8 * np.mean(losses[:5])
    assert [path.name for path in model.iterdir()] == ["unet"]
    assert stamps(base, "**/*") == before
    old, new = load_file(base / UNET_FILE), load_file(model / UNET_FILE)
    assert not any(torch.equal(old[name], new[name]) for name in old)

    pipeline = StableDiffusionImg2ImgPipeline.from_pretrained(
        base, unet=UNet2DConditionModel.from_pretrained(model / "unet")
    )
    (denoiser,) = load_denoisers(StableDiffusionSettings.parse(values), {"a": str(model)}, CPU).values()
    assert_agrees_with(pipeline, denoiser, monkeypatch)
    grey = torch.full((1, 3, 16, 16), 0.25)
    small, large = (
        sampling.Translator(denoiser)(grey[:, :, :1, :1].expand(2, 3, side, side), 0.4) for side in (16, 48)
    )
    assert large.shape == (2, 3, 48, 48)
    torch.testing.assert_close(large[:, :, 1::3, 1::3], small, atol=1e-5, rtol=0)


def test_loras_share_one_base_and_load_in_diffusers(base, images, tmp_path, monkeypatch):
    values = settings_for(base, steps=4, lr=3e-2, lora_rank=2, gradient_checkpointing=True, accumulation=2)
    models = {name: str(fitted(images, tmp_path / name, values, env)) for env, name in enumerate("ab")}
    weights = load_file(f"{models['a']}/pytorch_lora_weights.safetensors")
    assert all("lora" in name and ".attn" in name and tensor.any() for name, tensor in weights.items())
    denoisers = load_denoisers(StableDiffusionSettings.parse(values), models, CPU)
    assert denoisers["a"].unet is denoisers["b"].unet
    sample = torch.rand(1, 3, 16, 16)
    assert not torch.equal(*(sampling.Translator(denoiser)(sample, 0.4) for denoiser in denoisers.values()))
    for name, model in models.items():
        pipeline = StableDiffusionImg2ImgPipeline.from_pretrained(base)
        pipeline.load_lora_weights(model)
        assert_agrees_with(pipeline, denoisers[name], monkeypatch)


def test_lora_fitting_moves_no_other_weight(base, tmp_path):
    settings = StableDiffusionSettings.parse(settings_for(base, steps=2, lr=1e-2, lora_rank=2))
    denoiser = stable_diffusion.new_stable_diffusion(settings, Hardware(torch.device("cpu"), bf16=True))
    before = {name: weight.clone() for name, weight in denoiser.unet.state_dict().items()}
    Fitter(denoiser, settings, torch.randn(4, 4, 8, 8).__getitem__, 4).run(0, Snapshots(tmp_path, 1e9))
    moved = {name for name, weight in denoiser.unet.state_dict().items() if not torch.equal(weight, before[name])}
    assert moved == {name for name in before if "lora" in name}


@pytest.mark.parametrize("base", ["epsilon"], indirect=True)
@pytest.mark.parametrize("lora_rank", [None, 2])
def test_a_resumed_fit_is_the_same_file(base, lora_rank, images, tmp_path, monkeypatch):
    values = settings_for(base, steps=4, lr=1e-2, ema_decay=0.9, lora_rank=lora_rank)
    undisturbed = fitted(images, tmp_path / "undisturbed", values)
    monkeypatch.setattr(progress, "listeners", [lambda done: done == 0.25 and interruption.request()])
    with pytest.raises(interruption.Interrupted):
        fitted(images, tmp_path / "resumed", values)
    interruption._requested.clear()
    latents = stamps(tmp_path, "resumed/latents*")
    resumed = fitted(images, tmp_path / "resumed", values)
    assert stamps(tmp_path, "resumed/latents*") == latents != {}
    torch.testing.assert_close(
        *(load_file(next(model.rglob("*.safetensors"))) for model in (resumed, undisturbed)), atol=0, rtol=0
    )


@pytest.mark.parametrize("base", ["epsilon"], indirect=True)
def test_a_sweep_with_one_fitted_and_one_supplied_model(base, images, tmp_path):
    variant = {"denoiser": settings_for(base, steps=2, lora_rank=2), "models": {"b": str(base)}, "threshold": 1.0}
    plan = run_here(
        tiny_sweep(images, tmp_path, test_envs=["c"], dsi={"sd": variant}, dataset_options={"image_size": 24})
    )
    assert [job.spec["envs"] for job in plan.jobs if job.stage == "diffusion"] == [[0]]
    with_dsi = Report(tmp_path, ["validation"]).cells(with_winners=True)[1]
    assert with_dsi["trials"][0]["dsi"]["test"]["denoiser_calls"] == 2 * 4


@pytest.mark.parametrize("base", ["epsilon"], indirect=True)
@pytest.mark.parametrize("where", ["folder", "hub"])
def test_fp16_weights_alone_load(base, where, tmp_path, monkeypatch):
    folder = cached_repository(monkeypatch, tmp_path, "lab/half") if where == "hub" else tmp_path / "half"
    pipeline = StableDiffusionImg2ImgPipeline.from_pretrained(base)
    for network in (pipeline.unet, pipeline.vae, pipeline.text_encoder):
        network.half()
    pipeline.save_pretrained(folder, variant="fp16")
    assert not (folder / UNET_FILE).exists()
    for network in (pipeline.unet, pipeline.vae, pipeline.text_encoder):
        network.float()
    model = "lab/half" if where == "hub" else str(folder)
    (denoiser,) = load_denoisers(StableDiffusionSettings.parse(settings_for(model)), {"a": model}, CPU).values()
    assert_agrees_with(pipeline, denoiser, monkeypatch)
    before = denoiser_checksum(model)
    (folder / "unet/diffusion_pytorch_model.fp16.safetensors").write_bytes(b"other")
    assert denoiser_checksum(model) != before


@pytest.mark.parametrize("base", ["epsilon"], indirect=True)
def test_slices_batches_and_fp16_leave_a_transfer_as_it_is(base, monkeypatch):
    settings, images = StableDiffusionSettings.parse(settings_for(base)), torch.rand(5, 3, 16, 16)
    denoiser, halved = (load_denoisers(settings, {"a": str(base)}, own)["a"] for own in (CPU, FP16))
    expected = sampling.Translator(denoiser)(images, 0.2)
    assert halved.unet.dtype == torch.float16
    torch.testing.assert_close(sampling.Translator(halved)(images, 0.2), expected, atol=2.1 / 255, rtol=0)

    sizes = {"unet": [], "decoder": []}
    for name, network in (("unet", denoiser.unet), ("decoder", denoiser._base.vae.decoder)):
        network.register_forward_pre_hook(lambda _, inputs, name=name: sizes[name].append(len(inputs[0])))
    monkeypatch.setattr(stable_diffusion, "_AUTOENCODER_PIXELS", 2 * 16**2)
    sliced = sampling.Translator(denoiser, batch_size=3)(images, 0.2)
    assert sizes == {"unet": [3] * 4 + [2] * 4, "decoder": [2, 1, 2]}
    torch.testing.assert_close(sliced, expected, atol=1.1 / 255, rtol=0)


@pytest.mark.parametrize("base", ["epsilon"], indirect=True)
def test_a_fit_in_fp16_follows_one_in_fp32(base, tmp_path):
    settings = StableDiffusionSettings.parse(settings_for(base, steps=3, lr=1e-2, lora_rank=2, batch_size=2))
    samples, gradients = torch.randn(4, 4, 8, 8, generator=torch.Generator().manual_seed(0)), []
    for hardware in (CPU, FP16):
        torch.manual_seed(0)
        denoiser = stable_diffusion.new_stable_diffusion(settings, hardware)
        Fitter(denoiser, settings, samples.__getitem__, 4).run(0, Snapshots(tmp_path, 1e9))
        gradients.append(torch.cat([own.grad.flatten() for own in denoiser.unet.parameters() if own.requires_grad]))
    assert 0 < (gradients[1] - gradients[0]).norm() < 0.1 * gradients[0].norm()


@pytest.mark.parametrize(
    ("kind", "asked", "native", "expected"),
    [
        ("stable_diffusion", "auto", False, "fp16"),
        ("stable_diffusion", "auto", True, "bf16"),
        ("stable_diffusion", "fp32", False, "fp32"),
        ("ddpm", "auto", False, "fp32"),
    ],
)
def test_only_stable_diffusion_on_a_card_without_bf16_takes_fp16(kind, asked, native, expected, monkeypatch):
    monkeypatch.setattr(precision, "choose_hardware", lambda _: Hardware(torch.device("cuda"), bf16=native))
    settings = Variant.parse({"denoiser": {"kind": kind}}).denoiser
    assert precision.denoiser_hardware(settings, asked).precision == expected


@pytest.mark.parametrize("read_data", [True, False])
def test_sdxl_is_refused_at_planning(images, tmp_path, read_data):
    (tmp_path / "xl/unet").mkdir(parents=True)
    (tmp_path / "xl/unet/config.json").write_text(json.dumps({"addition_embed_type": "text_time"}))
    sweep = tiny_sweep(images, tmp_path / "out", dsi={"sd": {"denoiser": settings_for(tmp_path / "xl")}})
    with pytest.raises(UserError, match="is Stable Diffusion XL"):
        plan_sweep(sweep, read_data=read_data)
