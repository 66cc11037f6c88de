#!/bin/bash
# --lr 0.5 in a comment counts for nothing
GLOBAL_BATCH=8
export PEAK=1e-3

OPTIMIZER_ARGS=(
    --lr ${PEAK}
    --min-lr=1.0e-4   # a tenth
    --lr-decay-style WSD
    --lr-wsd-decay-style "minus_sqrt"
    --lr-wsd-decay-iters 10
)
RUN_ARGS="--train-iters 40 \
    --lr-warmup-fraction 0.1 \
    --global-batch-size $GLOBAL_BATCH --bf16"

touch ran-the-script
torchrun pretrain_gpt.py "${OPTIMIZER_ARGS[@]}" $RUN_ARGS --save $(date +%s) 2>&1
