"""Small versions of common architectures, written in their usual idioms."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class UNet(nn.Module):
    def __init__(self, width=4):
        super().__init__()

        def block(a, b):
            return nn.Sequential(
                nn.Conv2d(a, b, 3, padding=1),
                nn.BatchNorm2d(b),
                nn.ReLU(True),
                nn.Conv2d(b, b, 3, padding=1, padding_mode="reflect"),
                nn.GroupNorm(2, b),
                nn.SiLU(),
            )

        self.down = nn.ModuleList([block(3, width), block(width, 2 * width), block(2 * width, 4 * width)])
        self.grow = nn.ConvTranspose2d(4 * width, 2 * width, 2, 2)
        self.up = nn.ModuleList([block(4 * width, 2 * width), block(3 * width, width)])
        self.head = nn.Conv2d(width, 5, 1)

    def forward(self, images, labels):
        first = self.down[0](images)
        second = self.down[1](F.max_pool2d(first, 2))
        x = self.grow(self.down[2](F.avg_pool2d(second, 2)))
        x = F.pad(x, [0, second.size(3) - x.size(3), 0, second.size(2) - x.size(2)])
        x = F.interpolate(self.up[0](torch.cat([x, second], 1)), size=first.shape[-2:], mode="bilinear")
        logits = self.head(self.up[1](torch.cat([x, first], 1)))
        chance, truth = logits.softmax(1), F.one_hot(labels, 5).permute(0, 3, 1, 2)
        dice = (2 * (chance * truth).sum((0, 2, 3)) / (chance + truth).sum((0, 2, 3))).mean()
        return F.cross_entropy(logits, labels) - dice


class Translator(nn.Module):
    """An LSTM sequence-to-sequence model with attention, time-major."""

    def __init__(self, words=20, width=8):
        super().__init__()
        self.embedding = nn.Embedding(words, width, padding_idx=0)
        self.encoder, self.decoder = nn.LSTM(width, width, 2), nn.LSTMCell(2 * width, width)
        self.attend, self.out = nn.Linear(2 * width, 1), nn.Linear(2 * width, words)

    def forward(self, source, lengths, target):
        packed, (h, c) = self.encoder(pack_padded_sequence(self.embedding(source), lengths, enforce_sorted=False))
        memory = pad_packed_sequence(packed, total_length=len(source))[0].transpose(0, 1)
        state, outputs = (h[-1], c[-1]), torch.zeros(*target.shape, self.out.out_features, device=source.device)
        for t in range(1, len(target)):
            query = state[0].unsqueeze(1).repeat(1, len(source), 1)
            scores = self.attend(torch.cat([query, memory], 2)).squeeze(2).masked_fill(source.t() == 0, -1e9)
            context = torch.bmm(scores.softmax(1).unsqueeze(1), memory).squeeze(1)
            state = self.decoder(torch.cat([self.embedding(target[t - 1]), context], 1), state)
            outputs[t] = self.out(torch.cat([state[0], context], 1))
        return F.cross_entropy(outputs[1:].view(-1, outputs.size(2)), target[1:].reshape(-1), ignore_index=0)


class Transformer(nn.Module):
    def __init__(self, batch_first, words=20, width=8):
        super().__init__()
        self.embedding, self.out = nn.Embedding(words, width), nn.Linear(width, words)
        self.transformer = nn.Transformer(width, 2, 2, 2, 16, dropout=0.0, batch_first=batch_first)
        self.pool = nn.MultiheadAttention(width, 2, batch_first=batch_first)

    def forward(self, source, target):
        first = self.transformer.batch_first
        padding = (source if first else source.t()) == 0
        causal = self.transformer.generate_square_subsequent_mask(target.size(int(first)), source.device)
        x = self.transformer(
            self.embedding(source),
            self.embedding(target),
            tgt_mask=causal,
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
        )
        x, weights = self.pool(x, x, x)
        return F.cross_entropy(self.out(x).flatten(0, 1), target.flatten(), label_smoothing=0.1), weights


class Modulated(nn.Module):
    """StyleGAN2's convolution, with the batch folded into `groups`."""

    def __init__(self, channels, out, styles, up):
        super().__init__()
        self.up, self.style = up, nn.Linear(styles, channels)
        self.weight, self.noise = nn.Parameter(torch.randn(1, out, channels, 3, 3)), nn.Parameter(torch.ones(1))

    def forward(self, x, style, noise):
        batch, channels, height, width = x.shape
        weight = self.weight * self.style(style).view(batch, 1, channels, 1, 1) / math.sqrt(9 * channels)
        weight = weight * torch.rsqrt(weight.pow(2).sum([2, 3, 4]) + 1e-8).view(batch, -1, 1, 1, 1)
        x = x.view(1, batch * channels, height, width)
        if self.up:
            weight = weight.transpose(1, 2).reshape(batch * channels, -1, 3, 3)
            x = F.conv_transpose2d(x, weight, stride=2, padding=1, output_padding=1, groups=batch)
        else:
            x = F.conv2d(x, weight.view(-1, channels, 3, 3), padding=1, groups=batch)
        x = x.view(batch, -1, *x.shape[2:])
        return F.leaky_relu(x + self.noise * noise[:, :, : x.size(2), : x.size(3)], 0.2)


class StylePair(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.mapping, self.constant = nn.Linear(6, 6), nn.Parameter(torch.randn(1, width, 4, 4))
        self.layers = nn.ModuleList([Modulated(width, width, 6, False), Modulated(width, 3, 6, True)])
        self.features, self.judge = nn.Conv2d(3, width, 3, 2, 1), nn.Linear((width + 1) * 16, 1)
        self.register_buffer("mean_length", torch.zeros(()))

    def generate(self, z, noise):
        styles = self.mapping(z * torch.rsqrt(z.pow(2).mean(1, keepdim=True))).unsqueeze(1).repeat(1, 2, 1)
        x = self.constant.repeat(len(z), 1, 1, 1)
        for i, layer in enumerate(self.layers):
            x = layer(x, styles[:, i], noise)
        return x, styles

    def discriminate(self, images):
        x = F.leaky_relu(self.features(images), 0.2)
        spread = torch.sqrt(x.var(0, unbiased=False) + 1e-8).mean().expand(len(x), 1, *x.shape[2:])
        return self.judge(torch.cat([x, spread], 1).flatten(1))

    def forward(self, z, noise, real):
        fake, styles = self.generate(z, noise)
        real.requires_grad = True
        score = self.discriminate(real)
        (by_image,) = torch.autograd.grad(score.sum(), real, create_graph=True)
        (by_style,) = torch.autograd.grad((fake * noise).sum(), styles, create_graph=True)
        lengths = by_style.pow(2).sum(2).mean(1).sqrt()
        self.mean_length.copy_(self.mean_length.lerp(lengths.mean(), 0.01).detach())
        r1 = by_image.pow(2).reshape(len(real), -1).sum(1).mean()
        adversarial = F.softplus(-score).mean() + F.softplus(self.discriminate(fake)).mean()
        return adversarial, r1, (lengths - self.mean_length).pow(2).mean()
