OPTS=""
OPTS+=" --lr 1e-3"
OPTS+=" --lr_scheduler warmupstabledrop"
OPTS+=" --train-iters 40 --lr-decay-iters 999"
OPTS+=" --warmup-iters 0.1"
OPTS+=" --drop-iters 10"
torchrun train.py ${OPTS}
