"""Three models that `nn.DataParallel` gets wrong, written as their users wrote them."""

import torch
import torch.nn.functional as F
from torch import nn


class GeneratedWeights(nn.Module):
    """A meta-learner makes a weight and bias for each sample from a reference batch, and `loop` applies them."""

    def __init__(self, loop="index", channels=4):
        super().__init__()
        self.loop, self.channels = loop, channels
        self.encoder = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten())
        self.to_weight = nn.Linear(16, channels * channels * 9)
        self.to_bias = nn.Linear(16, channels)
        self.stem = nn.Conv2d(3, channels, 3, padding=1)
        self.swapped = nn.Conv2d(channels, channels, 3, padding=1)
        self.head = nn.Conv2d(channels, 2, 3, padding=1)
        if loop == "assign":
            del self.swapped.weight

    def forward(self, samples, reference):
        code = self.encoder(reference)
        if len(reference) != len(samples):
            code = code.mean(0, keepdim=True) + self.encoder(samples)
        weight = self.to_weight(code).view(-1, self.channels, self.channels, 3, 3)
        return getattr(self, f"by_{self.loop}")(self.stem(samples), weight, self.to_bias(code))

    def up(self, x, weight, bias):
        return F.conv_transpose2d(x, weight, bias, stride=2, padding=1, output_padding=1)

    def by_index(self, x, weight, bias):
        return self.head(torch.cat([self.up(x[i : i + 1], weight[i], bias[i]) for i in range(x.size(0))]))

    def by_iterating(self, x, weight, bias):
        return torch.stack([self.head(self.up(*row)) for row in zip(x, weight, bias, strict=True)])

    def by_listing(self, x, weight, bias):
        return [self.head(self.up(sample.unsqueeze(0), weight[i], bias[i])) for i, sample in enumerate(x)]

    def by_growing(self, x, weight, bias):
        y = self.up(x[0:1], weight[0], bias[0])
        for i in range(1, len(x)):
            y = torch.cat([y, self.up(x[i : i + 1], weight[i], bias[i])], 0)
        return self.head(y)

    def _swapping(self, x, swap):
        results = []
        for i in range(len(x)):
            swap(i)
            results.append(self.swapped(x[i : i + 1]))
        return self.head(torch.cat(results))

    def by_assign(self, x, weight, bias):
        return self._swapping(x, lambda i: setattr(self.swapped, "weight", weight[i]))

    def by_parameter(self, x, weight, bias):
        return self._swapping(x, lambda i: setattr(self.swapped, "weight", nn.Parameter(weight[i])))

    def by_data(self, x, weight, bias):
        return self._swapping(x, lambda i: setattr(self.swapped.weight, "data", weight[i]))


class Generator(nn.Module):
    """An encoder-decoder whose `forward` takes the batch size as an int."""

    def __init__(self, width=4, text=6):
        super().__init__()
        self.encoder = nn.Sequential(
            *(nn.Conv2d(3, width, 4, 2, 1), nn.BatchNorm2d(width), nn.LeakyReLU(0.2, inplace=True)),
            *(nn.Conv2d(width, width, 4, 2, 1), nn.BatchNorm2d(width), nn.LeakyReLU(0.2, inplace=True)),
        )
        self.text = nn.Linear(text, width)
        self.decoder = nn.Sequential(
            *(nn.ConvTranspose2d(2 * width, width, 4, 2, 1), nn.BatchNorm2d(width), nn.ReLU(True)),
            *(nn.ConvTranspose2d(width, 3, 4, 2, 1), nn.Tanh()),
        )

    def forward(self, batch_size, images, text):
        features = self.encoder(images)
        text = self.text(text).view(batch_size, -1, 1, 1).expand(batch_size, -1, *features.shape[2:])
        return self.decoder(torch.cat([features, text], 1))


class TimeMajor(nn.Module):
    """Sequences are [T, B, C], and there is a second method."""

    def __init__(self):
        super().__init__()
        self.rnn, self.out = nn.GRU(3, 8), nn.Linear(8, 3)

    def forward(self, x, hidden=None):
        steps, batch, _ = x.shape
        y, hidden = self.rnn(x, hidden)
        return self.out(y.view(steps * batch, -1)).view(steps, batch, -1), hidden

    def sample(self, start, steps):
        x, hidden, drawn = start, None, []
        for _ in range(steps):
            x, hidden = self(x, hidden)
            drawn.append(x)
        return torch.cat(drawn)


def small_bert(kind="BertModel", **settings):
    import transformers

    sizes = dict(vocab_size=40, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24)
    config = transformers.BertConfig(**sizes | settings, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    return getattr(transformers, kind)(config)


def small_llama(**settings):
    import transformers

    sizes = dict(vocab_size=40, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | settings))


class PrototypeTagger(nn.Module):
    """A token classifier over BERT that takes class prototypes as an argument, or else as an attribute."""

    def __init__(self):
        super().__init__()
        self.bert, self.prototypes = small_bert(), None

    def forward(self, tokens, mask, targets, prototypes=None):
        prototypes = self.prototypes if prototypes is None else prototypes
        hidden = self.bert(tokens, attention_mask=mask).last_hidden_state
        flat = hidden.squeeze().view(-1, hidden.size(-1))
        distances = (flat.unsqueeze(1) - prototypes.unsqueeze(0)).pow(2).sum(2)
        log_p = F.log_softmax(-distances, dim=1)
        return -log_p.gather(1, targets.view(-1, 1)).mean(), log_p.max(1)[1]


def padded_tokens(batch, length=6, vocabulary=40):
    """Token ids, and a mask that is 1 on the first few of each row."""
    lengths = torch.randint(2, length + 1, (batch, 1))
    mask = (torch.arange(length) < lengths).long()
    return torch.randint(3, vocabulary, (batch, length)) * mask, mask
