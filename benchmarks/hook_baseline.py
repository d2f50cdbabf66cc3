"""The speed baseline: batched `generate` with hooks, one arm after another.

Prompts are sorted by length, and SAEs encode generation positions only.
"""

import time
from functools import partial

import torch
from torch.nn.utils.rnn import pad_sequence

from corrsteer.models.hooks import find_decoder, register_residual_hooks

BATCH_SIZES = (4, 8, 16, 32, 64, 128)


class HookBaseline:
    """Needs a newly loaded `model`, not the engine's.

    With frozen weights, PyTorch copies the output layer for each row of a `generate` batch.
    """

    def __init__(self, model, max_new_tokens, end_tokens):
        self.model, self.max_new_tokens, self.end_tokens = model, max_new_tokens, end_tokens
        self.blocks = find_decoder(model)[1]
        self.batch_size = BATCH_SIZES[0]

    def find_best_batch_size(self, prompts, sizes=BATCH_SIZES):
        self.generate_completions(prompts[:1], {})
        seconds = {}
        for self.batch_size in sizes:
            start = time.perf_counter()
            self.generate_completions(prompts, {})
            seconds[self.batch_size] = time.perf_counter() - start
        self.batch_size = min(seconds, key=seconds.get)

    def generate_completions(self, prompts, arm):
        vectors = {site: v.to(self.model.device, self.model.dtype) for site, v in arm.items()}

        def add_vector(site, hidden_states):
            hidden_states[:, -1] += vectors[site]
            return hidden_states

        completions = {}
        for rows in self._plan_batches(prompts):
            with register_residual_hooks(self.blocks, arm, add_vector):
                completions |= dict(zip(rows, self._generate(prompts, rows)[0], strict=True))
        return [completions[row] for row in range(len(prompts))]

    def collect_statistics(self, prompts, grade, saes):
        """Return each site's r and coefficients. `grade` takes completions and row indices."""
        sums, outcomes = dict.fromkeys(saes, 0), []
        for rows in self._plan_batches(prompts):
            recorded = {site: [] for site in saes}
            with register_residual_hooks(
                self.blocks, saes, partial(_record_last_position, recorded)
            ):
                completions, is_valid = self._generate(prompts, rows)
            y = torch.tensor(grade(completions, rows)).double().to(is_valid.device)
            outcomes.append(y)
            for site, sae in saes.items():
                active = sae.encode(torch.stack(recorded[site], dim=1)[is_valid])
                z = torch.stack([a.amax(dim=0) for a in active.split(list(map(len, completions)))])
                z = z.double()
                sums[site] = sums[site] + torch.stack([z.sum(0), z.square().sum(0), y @ z])
        y = torch.cat(outcomes)
        n, results = len(y), {}
        for site, (z, zz, zy) in sums.items():
            r = (n * zy - z * y.sum()) / ((n * zz - z * z) * (n * y @ y - y.sum() ** 2)).sqrt()
            results[site] = r.nan_to_num(0), zy / y.sum()
        return results

    def _plan_batches(self, prompts):
        order = sorted(range(len(prompts)), key=lambda row: len(prompts[row]))
        return [order[i : i + self.batch_size] for i in range(0, len(order), self.batch_size)]

    def _generate(self, prompts, rows):
        """Return the completions, and a mask [rows, steps] of the generation positions."""
        tensors = [torch.tensor(prompts[row]) for row in rows]
        padded = pad_sequence(tensors, True, -1, "left").to(self.model.device)
        output = self.model.generate(
            padded.clamp(min=0),
            attention_mask=(padded >= 0).long(),
            max_new_tokens=self.max_new_tokens,
            do_sample=False,
            eos_token_id=self.end_tokens,
            pad_token_id=self.end_tokens[0],
        )[:, padded.shape[1] :]
        is_end = torch.isin(output, output.new_tensor(self.end_tokens)).long()
        is_valid = is_end.cumsum(dim=1) == is_end
        lengths = is_valid.sum(dim=1).tolist()
        return [row[:n] for row, n in zip(output.tolist(), lengths, strict=True)], is_valid


def _record_last_position(recorded, site, hidden_states):
    recorded[site].append(hidden_states[:, -1].clone())
    return hidden_states
