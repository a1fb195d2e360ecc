"""Without data, shapes are inferred from the layers and filled with values that make sense."""

import json

import numpy as np
import pytest
import torch
from torch import nn

from nnexport.errors import InputError
from tests.loading.data.test_samples import load, model


def lenet(features):
    body = nn.Sequential(nn.Conv2d(1, 2, 5), nn.MaxPool2d(2), nn.Conv2d(2, 2, 5), nn.MaxPool2d(2))
    return model(
        lambda self, x: self.fc(self.body(x).view(-1, features)), body=body, fc=nn.Linear(features, 3)
    )


def flatten_head(conv, features):
    return nn.Sequential(conv, nn.Flatten(), nn.Linear(features, 3))


def patches():
    def forward(self, x):
        return (self.cut(x).flatten(2).mT + self.positions[:, 1:]).mean(1)

    return model(forward, cut=nn.Conv2d(3, 4, 4, 4), positions=nn.Parameter(torch.randn(1, 82, 4)))


def positions(limit):
    def forward(self, ids, attention_mask):
        states = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        return (states * attention_mask[..., None]).sum(1)

    return model(forward, words=nn.Embedding(300, 4), places=nn.Embedding(limit, 4))


def two_towers():
    def forward(self, features, picture, user):
        return self.fc(features) + self.conv(picture).mean((2, 3)) + self.users(user)

    return model(forward, conv=nn.Conv2d(3, 4, 3), users=nn.Embedding(9, 4), fc=nn.Linear(7, 4))


def packed():
    def forward(self, x, lengths):
        return self.gru(nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False))[1][0]

    return model(forward, gru=nn.GRU(5, 4, batch_first=True))


def stateful():
    return model(lambda self, x, state: self.lstm(x, state), lstm=nn.LSTM(5, 4, 3))


def time_major_loop():
    def forward(self, x):
        state = x.new_zeros(x.shape[1], 4)
        for step in x:
            state = torch.tanh(self.inward(step) + state)
        return state

    return model(forward, inward=nn.Linear(5, 4))


def positions_skip_padding():
    def forward(self, ids):
        return self.words(ids) + self.places((ids > 0).cumsum(1))

    return model(forward, words=nn.Embedding(999, 4), places=nn.Embedding(100, 4))


def denoiser():
    def forward(self, x, t):
        return self.conv(x) + self.fc(t[:, None])[..., None, None]

    return model(forward, conv=nn.Conv2d(4, 4, 3), fc=nn.Linear(1, 4))


def functional():
    return model(lambda self, x: torch.conv2d(x, self.kernel), kernel=nn.Parameter(torch.randn(4, 5, 3, 3)))


def deep():
    return nn.Sequential(nn.Conv2d(3, 2, 3, 4), *(nn.Conv2d(2, 2, 1) for _ in range(8)))


@pytest.mark.parametrize(
    ("build", "flags"),
    [
        (lambda: nn.Linear(7, 2), ["input=batch,7"]),
        (lambda: nn.Conv1d(2, 2, 3), ["input=batch,2,128"]),
        (lambda: nn.Conv2d(3, 2, 3), ["input=batch,3,32,32"]),
        (lambda: nn.Conv3d(1, 2, 3), ["input=batch,1,16,16,16"]),
        (deep, ["input=batch,3,224,224"]),
        (lambda: lenet(2 * 4 * 4), ["x=batch,1,28,28"]),
        (lambda: lenet(2 * 5 * 5), ["x=batch,1,32,32"]),
        (lambda: flatten_head(nn.Conv2d(1, 2, 3), 2 * 73 * 73), ["input=batch,1,75,75"]),
        (lambda: flatten_head(nn.Conv1d(1, 2, 3), 2 * 2998), ["input=batch,1,3000"]),
        (lambda: lenet(2 * 34 * 34), ["x=batch,1,148,148"]),
        (patches, ["x=batch,3,36,36"]),
        (lambda: positions(512), ["ids=batch,128:int64", "attention_mask=batch,128:int64"]),
        (lambda: positions(40), ["ids=batch,40:int64", "attention_mask=batch,40:int64"]),
        (positions_skip_padding, ["ids=batch,64:int64"]),
        (denoiser, ["x=batch,4,32,32", "t=batch"]),
        (functional, ["x=batch,5,32,32"]),
        (two_towers, ["features=batch,7", "picture=batch,3,32,32", "user=batch:int64"]),
        (packed, ["x=batch,128,5", "lengths=batch:int64"]),
        (time_major_loop, ["x=128,batch,5"]),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16), ["src=128,batch,8"]),
        (lambda: model(lambda self, x: self.fc(x.view(1, 6)), fc=nn.Linear(6, 2)), ["x=1,6"]),
    ],
)
def test_shapes_are_inferred_and_the_note_gives_flags_that_work(build, flags):
    samples = load(build(), None)
    assert f"Assumed input={json.dumps(flags if flags[1:] else flags[0])}." in " ".join(samples.notes)
    assert (samples.synthetic, samples.specs, len(samples)) == (True, None, 64)
    again = load(build(), None, *flags)
    assert [str(spec) for spec in again.specs] == flags
    np.testing.assert_equal(again[63], samples[63])


def test_ids_fill_their_own_table_and_masks_are_padding():
    batch = load(positions(40), None).stack(range(64))
    assert (batch["ids"].min(), batch["ids"].max()) == (0, 299)
    mask = batch["attention_mask"]
    assert mask[:, 0].all() and not mask.all() and (np.diff(mask) <= 0).all()


def test_a_padding_mask_marks_what_to_skip():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    batch = load(layer, None, "src=batch,t,8", "src_key_padding_mask=batch,t:bool").stack(range(8))
    assert batch["src_key_padding_mask"].any() and not batch["src_key_padding_mask"][:, 0].any()


def test_inputs_that_are_not_declared_are_inferred():
    samples = load(two_towers(), None, "picture=n,3,20,30")
    assert samples.shapes(0) == {"features": (1, 7), "picture": (1, 3, 20, 30), "user": (1,)}
    assert samples.specs == [("picture", ("n", 3, 20, 30), "float32")]


def test_a_recurrent_state_is_declared_and_not_guessed():
    with pytest.raises(InputError, match=r"Cannot work out the input shapes of forward\(x, state\).*input="):
        load(stateful(), None)
    samples = load(stateful(), None, "x=time,batch,5", "state_0=3,batch,4", "state_1=3,batch,4")
    assert samples.shapes(0) == {"x": (128, 1, 5), "state_0": (3, 1, 4), "state_1": (3, 1, 4)}


def test_asks_for_input_when_nothing_runs():
    module = model(lambda self, x: self.fc(x.unflatten(3, (7, 11))), fc=nn.Linear(11, 2))
    with pytest.raises(InputError, match=r"Cannot work out.*input=.x="):
        load(module, None)
    with pytest.raises(InputError, match=r"does not run on x=batch,4.*Correct `input=`"):
        load(module, None, "x=batch,4")
    with pytest.raises(InputError, match="values"):
        load(module, None, "x=batch,99999,99999,77")
    assert load(module, None, "x=batch,1,1,77").batch_axes == {"x": 0}
