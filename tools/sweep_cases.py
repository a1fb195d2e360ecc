"""The sweep's architectures, each with its inputs. All are small, with random weights."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from tools import sweep_networks as networks
from tools.tasks import Batch

_WORDS = 500


@dataclass(frozen=True)
class Draw:
    """A request for samples. Fresh ones are never among those given to nnexport."""

    data: Path
    count: int
    size: int  # the length or the resolution
    fresh: bool

    def rng(self) -> np.random.Generator:
        return np.random.default_rng(int(self.fresh))

    def pick(self, items: list) -> list:
        order = np.random.default_rng(0).permutation(len(items))[int(self.fresh) :: 2]
        return [items[index] for index in order[: self.count]]


@dataclass(frozen=True)
class Case:
    library: str
    build: Callable[[], nn.Module]
    inputs: Callable[[Draw], Batch]
    sizes: tuple[int, int]  # given to the exporter, and checked at
    class_axis: int | None = -1  # of the first output, if that holds scores
    detections: bool = False  # the outputs are ranked lists, whose order may change on a near tie
    read_where: str | None = None  # a mask; its task reads no other positions, and the file leaves them out

    def model(self, given: Batch) -> nn.Module:
        """In eval mode. Weights that start at zero are filled, and BatchNorms get the samples' statistics."""
        torch.manual_seed(0)
        model = self.build().eval()
        norms = [m for m in model.modules() if isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d)]
        with torch.no_grad():
            for weight in model.parameters():
                if (weight.abs() < 1e-4).all():
                    weight.normal_(0, 0.05)
            for norm in norms:
                norm.train().momentum = None
                norm.weight.uniform_(0.5, 1.2)
                norm.bias.normal_(0.5, 0.3)
            if norms:
                model(**{name: torch.from_numpy(x) for name, x in given.items()})
        return model.eval()


def _pictures(name: str, draw: Draw, height: int | None = None) -> Batch:
    from PIL import Image

    size = (draw.size, height or draw.size)
    files = draw.pick(sorted((draw.data / "images").glob("*.jpg")))
    pixels = np.stack([np.asarray(Image.open(file).convert("RGB").resize(size)) for file in files])
    scaled = (pixels / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return {name: np.ascontiguousarray(scaled.transpose(0, 3, 1, 2), np.float32)}


_pixel_values, _image, _x = (partial(_pictures, name) for name in ("pixel_values", "image", "x"))


def _clips(draw: Draw) -> Batch:
    """A pan across each photograph."""
    (still,) = _x(draw).values()
    return {"pixel_values": np.stack([np.roll(still, 2 * n, -1) for n in range(4)], 1)}


def _waves(draw: Draw, name: str = "input_values") -> Batch:
    """Harmonics of a wandering pitch, in bursts, over noise: like a voice at 16 kHz, but no speech."""
    rng, time = draw.rng(), np.arange(draw.size) / 16000
    pitch, rate, phase = rng.uniform((90, 2, 0), (250, 6, 6), (draw.count, 1, 3)).transpose(2, 0, 1)
    turns = pitch * (time + 0.01 * np.sin(7 * time + phase))
    voice = sum(rng.uniform(0, 1 / n, (draw.count, 1)) * np.sin(2 * np.pi * n * turns) for n in range(1, 20))
    waves = voice * np.sin(np.pi * rate * time + phase) ** 2 + rng.normal(0, 0.02, turns.shape)
    return {name: (waves / waves.std(1, keepdims=True)).astype(np.float32)}


def _walks(draw: Draw, channels: int, length: int | None = None) -> np.ndarray:
    """Random walks, with time before the channels: series, or a stand-in for spectrograms."""
    steps = draw.rng().normal(0, 0.2, (draw.count, length or draw.size, channels))
    return steps.cumsum(1).astype(np.float32)


def _words(draw: Draw, length: int | None = None) -> np.ndarray:
    return draw.rng().integers(4, _WORDS, (draw.count, length or draw.size))


def _text(draw: Draw, padding: int = 0) -> Batch:
    mask = np.arange(draw.size) < draw.rng().integers(draw.size // 3, draw.size + 1, (draw.count, 1))
    return {"input_ids": np.where(mask, _words(draw), padding), "attention_mask": mask.astype(np.int64)}


def _answer(draw: Draw) -> Batch:
    return {"decoder_input_ids": _words(draw, 2 * draw.size // 3)}


def _text_pair(draw: Draw, padding: int = 0) -> Batch:
    return _text(draw, padding) | _answer(draw)


def _captioned(draw: Draw) -> Batch:
    """These models take one resolution, so the size is that of the text."""
    return _text(draw) | _pixel_values(replace(draw, size=32))


def _prompted(draw: Draw) -> Batch:
    """Token 3 stands for one of the picture's 16 patches."""
    ids = np.concatenate([np.full((draw.count, 16), 3), _words(draw, draw.size - 16)], 1)
    return {"input_ids": ids} | _pixel_values(replace(draw, size=32))


def _noised(draw: Draw, name: str = "sample") -> Batch:
    (clean,), rng = _x(draw).values(), draw.rng()
    noisy = (clean + rng.normal(size=clean.shape)).astype(np.float32) * 0.7
    return {name: noisy, "timestep": rng.integers(0, 1000, draw.count)}


def _translations(draw: Draw) -> Batch:
    source = _text(draw)["input_ids"]
    return {"source": source, "target": source[::-1, : 2 * draw.size // 3].copy()}


def _clicks(draw: Draw) -> Batch:
    rng = draw.rng()
    return {
        "dense": rng.lognormal(size=(draw.count, 13)).astype(np.float32),
        "categories": rng.integers(0, 5000, (draw.count, 6)),
        "history": rng.integers(0, 5000, (draw.count, draw.size)),
    }


def _torchvision(path: str, *args: Any, **settings: Any) -> Case:
    def build() -> nn.Module:
        return getattr(importlib.import_module("torchvision.models"), path)(*args, num_classes=20, **settings)

    return Case("torchvision", build, _x, (32, 48))


def _timm(name: str, sizes: tuple[int, int] = (32, 48), **settings: Any) -> Case:
    def build() -> nn.Module:
        return getattr(importlib.import_module("timm.models"), name)(num_classes=20, **settings)

    return Case("timm", build, _x, sizes)


def _diffusers(name: str, inputs: Callable[[Draw], Batch], **settings: Any) -> Case:
    def build() -> nn.Module:
        return getattr(importlib.import_module("diffusers"), name)(**settings)

    return Case("diffusers", build, inputs, (16, 24), None)


def _transformers(
    name: str,
    inputs: Callable[[Draw], Batch] = _text,
    sizes: tuple[int, int] = (24, 35),
    class_axis: int | None = -1,
    **settings: Any,
) -> Case:
    def build() -> nn.Module:
        model_class = getattr(importlib.import_module("transformers"), name)
        model = model_class(model_class.config_class(**settings))
        for config in (module.config for module in model.modules() if hasattr(module, "config")):
            config.use_cache = False
        return model

    return Case("transformers", build, inputs, sizes, class_axis)


_Settings = dict[str, Any]
_LAYER: _Settings = {
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "intermediate_size": 128,
}
_TEXT: _Settings = _LAYER | {"vocab_size": _WORDS}
_TWO_LAYERS: _Settings = _TEXT | {"num_hidden_layers": 2}
_TOKENS: _Settings = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER: _Settings = _TEXT | _TOKENS | {"num_key_value_heads": 2, "head_dim": 16}
_VISION: _Settings = _LAYER | {"image_size": 32, "patch_size": 8}
_SPEECH: _Settings = _LAYER | {
    "conv_dim": (32, 32),
    "conv_stride": (5, 4),
    "conv_kernel": (10, 8),
    "num_conv_pos_embeddings": 16,
}
_BOTH_HALVES: _Settings = {"d_model": 64} | {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 128}.items()
}
_RESNET: _Settings = {
    "model_type": "resnet",
    "embedding_size": 16,
    "hidden_sizes": [32, 64],
    "depths": [1, 1],
}
_SERIES: _Settings = {
    "num_input_channels": 3,
    "context_length": 32,
    "prediction_length": 8,
    "patch_length": 8,
}
_UNET: _Settings = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 8}
_PICTURE, _WAVE = (32, 48), (800, 1100)
_images = partial(_pictures, "images")

KINDS: dict[str, dict[str, Case]] = {
    "classification": {
        "mobilenet-v3": Case("torchvision", networks.mobilenet_v3, _x, _PICTURE),
        "efficientnet": Case("torchvision", networks.efficientnet, _x, _PICTURE),
        "convnext": Case("torchvision", networks.convnext, _x, _PICTURE),
        "regnet": Case("torchvision", networks.regnet, _x, _PICTURE),
        "shufflenet-v2": _torchvision("ShuffleNetV2", [1, 2, 1], [8, 16, 32, 64, 64]),
        "densenet": _torchvision("DenseNet", 8, (2, 1), 16),
        "vit": _torchvision("VisionTransformer", 32, 8, 1, 4, 64, 128),
        "swin": _torchvision("SwinTransformer", [4, 4], 32, [2], [2], [4, 4]),
        "resnet-d": _timm("resnet10t", channels=(16, 32, 32, 64)),
        "nfnet": _timm("test_nfnet"),
        "eva02": _timm(
            "eva02_tiny_patch14_224", img_size=32, patch_size=8, embed_dim=64, depth=1, num_heads=2
        ),
        "beit": _timm("beit_base_patch16_224", img_size=32, patch_size=8, embed_dim=64, depth=1, num_heads=2),
        "cait": _timm("cait_xxs24_224", img_size=32, patch_size=8, embed_dim=64, depth=1, depth_token_only=1),
        "poolformer": _timm("MetaFormer", depths=(1, 1), dims=(32, 64)),
        "xcit": _timm("xcit_nano_12_p8_224", embed_dim=64, depth=1, cls_attn_layers=1),
        "pvt-v2": _timm(
            "pvt_v2_b0",
            depths=(1, 1),
            embed_dims=(32, 64),
            num_heads=(1, 2),
            sr_ratios=(2, 1),
            mlp_ratios=(2, 2),
        ),
        "levit": _timm(
            "levit_128s", img_size=64, sizes=(64, 96), embed_dim=(32, 64), num_heads=(2, 4), depth=(1, 1)
        ),
        "dinov2": _transformers(
            "Dinov2ForImageClassification", _pixel_values, _PICTURE, num_labels=20, **_VISION
        ),
        "videomae": _transformers(
            "VideoMAEForVideoClassification", _clips, _PICTURE, num_frames=4, num_labels=20, **_VISION
        ),
    },
    "detection": {
        "faster-rcnn": Case("torchvision", networks.faster_rcnn, _images, (64, 80), None, detections=True),
        "retinanet": Case("torchvision", networks.retinanet, _images, (64, 80), None, detections=True),
        "detr": _transformers(
            "DetrForObjectDetection",
            _pixel_values,
            _PICTURE,
            num_queries=10,
            num_labels=5,
            backbone_config=_RESNET,
            **_BOTH_HALVES,
        ),
        "yolos": _transformers(
            "YolosForObjectDetection",
            _pixel_values,
            _PICTURE,
            num_detection_tokens=10,
            num_labels=5,
            image_size=[32, 32],
            patch_size=8,
            **_LAYER,
        ),
    },
    "segmentation and depth": {
        "deeplab-v3": Case("torchvision", networks.deeplab, _x, (32, 50), 1),
        "lraspp": Case("torchvision", networks.lraspp, partial(_pictures, "input"), (32, 50), 1),
        "segformer": _transformers(
            "SegformerForSemanticSegmentation",
            _pixel_values,
            _PICTURE,
            1,
            num_encoder_blocks=2,
            depths=[1, 1],
            sr_ratios=[2, 1],
            hidden_sizes=[32, 64],
            decoder_hidden_size=32,
            num_labels=5,
        ),
        "upernet": _transformers(
            "UperNetForSemanticSegmentation",
            _pixel_values,
            _PICTURE,
            1,
            hidden_size=32,
            backbone_config=_RESNET | {"out_indices": [1, 2]},
            pool_scales=[1, 2],
            use_auxiliary_head=False,
            num_labels=5,
        ),
        "glpn": _transformers(
            "GLPNForDepthEstimation",
            _pixel_values,
            _PICTURE,
            None,
            num_encoder_blocks=2,
            depths=[1, 1],
            sr_ratios=[2, 1],
            hidden_sizes=[32, 64],
            decoder_hidden_size=32,
        ),
        "unet": Case("torch", networks.UNet, _image, (32, 50), 1),
    },
    "speech": {
        "wav2vec2": _transformers("Wav2Vec2ForCTC", _waves, _WAVE, **_SPEECH),
        "wavlm": _transformers("WavLMForSequenceClassification", _waves, _WAVE, num_labels=10, **_SPEECH),
        "whisper": _transformers(
            "WhisperForConditionalGeneration",
            lambda draw: {"input_features": _walks(draw, 16, 60).transpose(0, 2, 1).copy()} | _answer(draw),
            vocab_size=_WORDS,
            num_mel_bins=16,
            max_source_positions=30,
            decoder_start_token_id=1,
            **_BOTH_HALVES,
            **_TOKENS,
        ),
        "speech2text": _transformers(
            "Speech2TextForConditionalGeneration",
            lambda draw: {"input_features": _walks(draw, 16)} | _answer(draw),
            vocab_size=_WORDS,
            input_feat_per_channel=16,
            conv_channels=64,
            **_BOTH_HALVES,
        ),
        "ast": _transformers(
            "ASTForAudioClassification",
            lambda draw: {"input_values": _walks(draw, 36)},
            (46, 56),
            max_length=46,
            num_mel_bins=36,
            num_labels=10,
            **_LAYER,
        ),
    },
    "text encoder": {
        "bert": _transformers("BertForSequenceClassification", num_labels=5, **_TEXT),
        "roberta": _transformers("RobertaForMaskedLM", partial(_text, padding=1), **_TEXT),
        "distilbert": replace(
            _transformers(
                "DistilBertForQuestionAnswering",
                vocab_size=_WORDS,
                dim=64,
                n_layers=1,
                n_heads=4,
                hidden_dim=128,
            ),
            read_where="attention_mask",
        ),
        "albert": _transformers("AlbertModel", class_axis=None, embedding_size=32, **_TWO_LAYERS),
        "deberta-v2": _transformers(
            "DebertaV2ForTokenClassification",
            relative_attention=True,
            position_buckets=16,
            pos_att_type=["p2c", "c2p"],
            num_labels=9,
            **_TEXT,
        ),
        "mpnet": _transformers("MPNetModel", partial(_text, padding=1), class_axis=None, **_TEXT),
        "modernbert": _transformers(
            "ModernBertForTokenClassification",
            num_labels=9,
            local_attention=16,
            cls_token_id=1,
            sep_token_id=2,
            **_TWO_LAYERS,
            **_TOKENS,
        ),
    },
    "text decoder": {
        "gpt2": _transformers(
            "GPT2LMHeadModel", vocab_size=_WORDS, n_embd=64, n_layer=1, n_head=4, **_TOKENS
        ),
        "llama": _transformers("LlamaForCausalLM", **_DECODER),
        "gemma2": _transformers("Gemma2ForCausalLM", sliding_window=16, **_DECODER),
        "gpt-neox": _transformers("GPTNeoXForCausalLM", **_TEXT),
        "bloom": _transformers("BloomForCausalLM", vocab_size=_WORDS, hidden_size=64, n_layer=1, n_head=4),
        "mixtral": _transformers("MixtralForCausalLM", num_local_experts=4, **_DECODER),
        "mamba": _transformers(
            "MambaForCausalLM",
            lambda draw: {"input_ids": _words(draw)},
            (8, 13),
            vocab_size=_WORDS,
            hidden_size=32,
            num_hidden_layers=1,
            state_size=4,
        ),
    },
    "encoder-decoder": {
        "t5": _transformers(
            "T5ForConditionalGeneration",
            _text_pair,
            vocab_size=_WORDS,
            d_model=64,
            d_kv=16,
            d_ff=128,
            num_layers=1,
            num_heads=4,
        ),
        "bart": _transformers(
            "BartForConditionalGeneration", partial(_text_pair, padding=1), vocab_size=_WORDS, **_BOTH_HALVES
        ),
        "m2m-100": _transformers(
            "M2M100ForConditionalGeneration",
            partial(_text_pair, padding=1),
            vocab_size=_WORDS,
            **_BOTH_HALVES,
        ),
        "translator": Case("torch", networks.Translator, _translations, (24, 35)),
    },
    "vision-language": {
        "clip": _transformers(
            "CLIPModel",
            _captioned,
            class_axis=None,
            text_config=_TEXT | _TOKENS,
            vision_config=_VISION,
            projection_dim=32,
        ),
        "siglip": _transformers(
            "SiglipModel", _captioned, class_axis=None, text_config=_TEXT | _TOKENS, vision_config=_VISION
        ),
        "blip": _transformers(
            "BlipForConditionalGeneration",
            _captioned,
            vision_config=_VISION,
            text_config=_TEXT | _TOKENS | {"encoder_hidden_size": 64, "sep_token_id": 2},
        ),
        "llava": _transformers(
            "LlavaForConditionalGeneration",
            _prompted,
            image_token_index=3,
            vision_feature_layer=-1,
            text_config=_DECODER | {"model_type": "llama"},
            vision_config=_VISION | {"model_type": "clip_vision_model"},
        ),
        "reader": Case("torch", networks.Reader, partial(_image, height=32), (40, 60)),
    },
    "diffusion": {
        "unet-2d": _diffusers(
            "UNet2DModel",
            _noised,
            down_block_types=("DownBlock2D",) * 2,
            up_block_types=("UpBlock2D",) * 2,
            **_UNET,
        ),
        "unet-2d-condition": _diffusers(
            "UNet2DConditionModel",
            lambda draw: _noised(draw) | {"encoder_hidden_states": _walks(draw, 32, 7)},
            in_channels=3,
            out_channels=3,
            cross_attention_dim=32,
            down_block_types=("DownBlock2D",) * 2,
            up_block_types=("UpBlock2D",) * 2,
            **_UNET,
        ),
        "vae": _diffusers(
            "AutoencoderKL", partial(_pictures, "sample"), block_out_channels=(16,), norm_num_groups=8
        ),
        "dit": _diffusers(
            "DiTTransformer2DModel",
            lambda draw: _noised(draw, "hidden_states") | {"class_labels": _words(draw)[:, 0]},
            num_attention_heads=4,
            attention_head_dim=16,
            in_channels=3,
            num_layers=1,
            sample_size=16,
            patch_size=4,
        ),
    },
    "time series": {
        "patchtst": _transformers(
            "PatchTSTForPrediction",
            lambda draw: {"past_values": _walks(draw, 3)},
            (32, 48),
            None,
            patch_stride=8,
            d_model=32,
            num_hidden_layers=1,
            ffn_dim=64,
            **_SERIES,
        ),
        "patchtsmixer": _transformers(
            "PatchTSMixerForPrediction",
            lambda draw: {"past_values": _walks(draw, 3)},
            (32, 48),
            None,
            patch_stride=8,
            d_model=32,
            num_layers=1,
            **_SERIES,
        ),
        "timesfm": _transformers(
            "TimesFmModelForPrediction",
            lambda draw: {"past_values": _walks(draw, 1)[..., 0]},
            (32, 48),
            None,
            patch_length=8,
            context_length=32,
            horizon_length=8,
            head_dim=16,
            **_LAYER,
        ),
    },
    "recommender": {
        "dlrm": Case("torch", networks.Recommender, _clicks, (20, 33), None),
        "ncf": Case(
            "torch",
            networks.MatrixFactorization,
            lambda draw: {"user": _words(draw)[:, -1] + _WORDS, "candidates": _words(draw)},
            (20, 33),
            None,
        ),
    },
}
CASES = {name: case for cases in KINDS.values() for name, case in cases.items()}
