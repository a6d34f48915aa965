import pytest
import torch
import torch.nn.functional as F

from fastexp.datasets.translation.decoding import Decoder, MaskPredict
from fastexp.datasets.translation.vocabulary import BLANK, MASK, PAD
from fastexp.models import NATransformer


class Parrot(torch.nn.Linear):
    """Predicts the source's length, then says the source with blanks after it."""

    def __init__(self):
        super().__init__(1, 1)

    def encode(self, sources, lengths):
        return sources, 50.0 * F.one_hot(lengths, 20)

    def decode(self, states, source_lengths, lengths):
        self.lengths = lengths.tolist()
        tokens = F.pad(states, (0, 20))[:, : lengths.max()]
        logits = F.one_hot(tokens.where(tokens != PAD, BLANK), 10).float()
        logits[..., PAD], logits[..., 9] = 9, 0.5
        return logits


def translate(sources, model=None, max_length=12, merge_repeats=False, allow_blanks=True, **search):
    return Decoder(MaskPredict(allow_blanks, **search), max_length, merge_repeats).translate(model or Parrot(), sources)


def test_stretch_blanks_and_repeats():
    model, sources = Parrot(), [[5, 5, 6, 0, 6, 7, 7, 7, 8, 4]]
    outputs, counts = translate(sources, model, length_stretch=1.1)
    assert (model.lengths, outputs) == ([11], [[5, 5, 6, 6, 7, 7, 7, 8, 4]])
    assert counts == {"positions": 11, "blanks": 2, "tokens": 9, "repeats": 4}
    assert translate(sources, merge_repeats=True)[0] == [[5, 6, 7, 8, 4]]
    assert translate([[5, 6]], length_stretch=1.5, allow_blanks=False)[0] == [[5, 6, 9]]


def test_ctc_merges_repeats_before_it_deletes_blanks():
    assert translate([[5, 5, 6, 0, 6, 7, 7]], model := Parrot(), upsample=2)[0] == [[5, 6, 6, 7]]
    assert model.lengths == [14]


def test_empty_and_long_sources_lose_nothing():
    sources = [[], [4, 5, 6, 7, 8] * 5, [6], []]
    assert translate(sources, max_length=4)[0] == sources


def test_the_beam_keeps_the_surest_of_the_likeliest_lengths():
    class SurerWhenLonger(Parrot):
        def encode(self, sources, lengths):
            return sources, -(torch.arange(20) - lengths[:, None] - 0.1).abs()

        def decode(self, states, source_lengths, lengths):
            return F.one_hot(torch.full((len(lengths), lengths.max()), 7), 10) * lengths[:, None, None]

    for beam, longer in [(1, 0), (2, 1), (3, 1), (4, 2)]:
        outputs, _ = translate([[4] * 6, [4] * 9], SurerWhenLonger(), length_beam=beam)
        assert list(map(len, outputs)) == [6 + longer, 9 + longer]


def test_mask_predict_asks_again_for_the_least_sure_and_keeps_the_rest():
    class CountsPasses(Parrot):
        def decode(self, states, source_lengths, lengths, shown=None):
            given.append(shown is not None and shown[0].tolist())
            sureness = torch.tensor([3.0, 1, 5, 1, 4, 2])[:, None]
            return F.one_hot(torch.full((1, 6), 4 + len(given)), 10) * sureness

    given = []
    assert translate([[4] * 6], CountsPasses(), passes=3)[0] == [[6, 7, 5, 7, 5, 6]]
    assert given == [False, [MASK, MASK, 5, MASK, 5, MASK], [6, MASK, 5, MASK, 5, 6]]


@pytest.mark.parametrize("search", [{}, {"length_beam": 3, "passes": 4, "length_stretch": 0.9}, {"upsample": 2}])
def test_a_sentence_translates_the_same_alone_and_in_any_batch(search):
    class RoundsByBatch(NATransformer):
        def decode(self, *arguments, **options):
            logits = super().decode(*arguments, **options)
            logits[..., 5::2] = logits[..., 4::2] + (1e-5 if len(logits) % 2 else -1e-5)
            return logits

    torch.manual_seed(0)
    model, decoder = RoundsByBatch(30, 16, width=16, ffn_width=16).eval(), Decoder(MaskPredict(True, **search), 16)
    sources = [torch.randint(4, 30, (int(n),)).tolist() for n in torch.randint(1, 12, (20,))]
    alone = [decoder.translate(model, [source])[0][0] for source in sources]
    for batch_size in (None, 3, 4):
        assert decoder.translate(model, sources, batch_size, steady=True)[0] == alone
    assert "length_beam" in search or decoder.translate(model, sources, 4)[0] != alone
