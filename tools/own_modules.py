"""Hub models as a user's own modules: with no configuration, nothing says what their outputs are for."""

from typing import Any

from torch import Tensor, nn


def pretrained(hub: str) -> Any:
    import transformers

    transformers.utils.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(hub)
    config.use_cache = False
    return getattr(transformers, config.architectures[0]).from_pretrained(hub, config=config).eval()


class _Wrapper(nn.Module):
    def __init__(self, hub: str) -> None:
        super().__init__()
        self.net = pretrained(hub)


class PictureModel(_Wrapper):
    def forward(self, x: Tensor) -> Tensor:
        return self.net(x).logits


class TextModel(_Wrapper):
    def forward(self, input_ids: Tensor) -> Tensor:
        return self.net(input_ids).logits
