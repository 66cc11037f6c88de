"""The names of the optimizer's items in a `torch_dist` checkpoint, and what those names alone show."""

from __future__ import annotations

import re

from lrshim.formats.dcp_items import Items
from lrshim.optimizer.incomplete import IncompleteError
from lrshim.optimizer.kinds import EXP_AVG, EXP_AVG_SQ, MOMENTUM_BUFFER

OPTIMIZER = re.compile(r"(?:chained_\d+\.)*optimizer\.")
NAMED = re.compile(r"((?:chained_\d+\.)*)optimizer\.state\.(exp_avg|exp_avg_sq|momentum_buffer|param|fp32_param)\.(.+)")
BUCKET = re.compile(rf"(.*optimizer\.distributed\..*bucket_idx_\d+)\.({EXP_AVG}|{EXP_AVG_SQ}|param)")
#: `dp_zero_gather_scatter` saves what the `torch` format has in distrib_optim.pt, as one object for each model rank.
GATHERED = re.compile(r".*optimizer\.distributed\.dp_group_idx_\d+\.param_state/.*")
BUCKET_SIZES = re.compile(r".*optimizer\.distributed\.dp_group_idx_\d+\.per_bucket_numel_unpadded/.*")


def has_moments(items: Items) -> bool:
    return any(GATHERED.fullmatch(name) for name in items.names) or bool(state_tensors(items))


def has_master_weights(items: Items) -> bool:
    return any(found[2].endswith("param") for found in map(NAMED.fullmatch, items.names) if found)


def state_tensors(items: Items) -> list[str]:
    return [name for name in items.names if OPTIMIZER.match(name) and items.is_tensor(name)]


def require_both_moments(items: Items) -> None:
    moments = (name for name in state_tensors(items) if NAMED.fullmatch(name) or BUCKET.fullmatch(name))
    for name in moments:
        if (named := NAMED.fullmatch(name)) and items.is_tensor(
            f"{named[1]}optimizer.state.{MOMENTUM_BUFFER}.{named[3]}"
        ):
            continue  # SGD's or Muon's
        for slot in (EXP_AVG, EXP_AVG_SQ):
            needed = re.sub(rf"(?<=\.)({EXP_AVG}|{EXP_AVG_SQ}|param|fp32_param)(?![^.])", slot, name, count=1)
            if not items.is_tensor(needed):
                raise IncompleteError(
                    f"The index lacks {needed}.", "Copy the checkpoint again.", path=items.index.folder
                )
